"""Values that would not survive low precision, found without any data."""

import numpy as np
import pytest

from ampify.core.amp.plan import Context
from ampify.core.amp.planner import make_plan
from ampify.core.options.convert import PrecisionOptions

from support.converting import convert_text
from support.errors import emulation_error
from support.text_programs import program_of

F16, F32 = "float16", "float32"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 4)).astype("float32")
MASK = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]], "float32")


@pytest.fixture(params=["O1", "O2"])
def convert(request, format, tmp_path):
    def run(body, **options):
        lines = ["x = feed([-1, 4])", "w = weight([4, 4])", *map(str.strip, body.split("\n"))]
        text = "\n".join([*lines, "fetch(y)"])
        return convert_text(text, format, tmp_path, level=request.param, **options)

    return run


def test_a_huge_mask_stays_fp32_until_the_softmax(convert):
    result = convert("""
        mask = feed([-1, 4])
        s = matmul(x, w)
        bias = scale(mask, scale=1e9, bias=-1e9)
        masked = add(s, bias)
        p = softmax(masked)
        y = matmul(p, w)
    """)
    assert result.reasons("scale") == result.reasons("add") == ["large-value"]
    assert result.precisions("softmax") == [F32]
    assert result.report["coverage"] == 1
    assert emulation_error(result, {"x": X, "mask": MASK}) < 5e-3


def test_bfloat16_has_room_for_that_mask(convert):
    body = "a = matmul(x, w)\nb = scale(a, bias=-1e9)\nv = weight([4, 4])\ny = matmul(b, v)"
    assert convert(body, dtype="bfloat16").precisions("scale") == ["bfloat16"]


def test_an_intended_infinity_is_fine(convert):
    result = convert("""
        s = matmul(x, w)
        zero = full(shape=[1], value=0.0)
        keep = greater_than(s, zero)
        never = full(shape=[3, 4], value=-inf)
        masked = where(keep, s, never)
        y = relu(masked)
    """)
    assert result.precisions("where") == [F16]


def test_a_long_range_stays_fp32(convert, format):
    result = convert("""
        start = full(shape=[1], value=0.0)
        end = full(shape=[1], value=70000.0)
        step = full(shape=[1], value=17500.0)
        r = arange(start, end, step, dtype="float32", as_shape=[4])
        a = matmul(x, w)
        b = add(a, r)
        y = matmul(b, w)
    """)
    assert result.precisions("matmul") == [F16, F32]
    assert emulation_error(result, {"x": X}) < 5e-3


@pytest.mark.parametrize(
    "guarded",
    [
        "g = scale(z, bias=1e-12)\nq = divide(z, g)",
        "e = full(shape=[1], value=1e-12)\ng = add(z, e)\nq = log(g)",
        "e = weight([1], 1e-12)\ng = maximum(z, e)\nq = divide(z, g)",
        "g = clip(z, min=1e-12, max=10.0)\nq = log(g)",
        "g = scale(z, bias=1e-20)\nr = sqrt(g)\nq = divide(z, r)",
        "g = scale(z, bias=1e-12)\nr = rsqrt(g)\nq = multiply(z, r)",
    ],
)
def test_an_epsilon_survives_until_the_op_that_it_guards(guarded, convert):
    result = convert(f"a = matmul(x, w)\nz = relu(a)\n{guarded}\ny = matmul(q, w)")
    assert result.report["coverage"] == 1
    assert emulation_error(result, {"x": X}) < 5e-3


def test_a_bound_just_below_one_guards_a_log_in_bfloat16_too(convert):
    body = """
        a = matmul(x, w)
        p = clip(a, min=0.0, max=0.9999)
        q = scale(p, scale=-1.0, bias=1.0)
        y = log(q)
    """
    assert convert(body, dtype="bfloat16").reasons("clip") == ["epsilon"]


def test_an_epsilon_that_pir_assigns_in_place_is_seen():
    """paddle.assign and paddle.to_tensor write their numbers over a tensor of zeros."""
    text = "x = feed([4])\nz = full(shape=[1], value=0.0)\ne = assign(z)\ng = add(x, e)"
    program = program_of(f"{text}\ny = divide(x, g)\nfetch(y)", "pir")
    _, fill, add, *_ = program.body.ops
    fill.kind, fill.type, fill.attrs = "assign_value", "assign_value_", {"values": (1e-12,)}
    fill.inputs = {"output": fill.operands()}
    plan = make_plan(program, PrecisionOptions(level="O2").resolved(), Context())
    assert plan.reasons[add].code == "epsilon"


def test_a_bound_just_below_one_guards_atanh(convert):
    result = convert("a = matmul(x, w)\np = clip(a, min=-0.9999, max=0.9999)\ny = atanh(p)")
    assert result.reasons("clip") == ["epsilon"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_probability_is_not_rounded_before_its_guarded_complement(dtype, convert):
    body = """
        a = matmul(x, w)
        p = sigmoid(a)
        q = scale(p, scale=-1.0, bias=1.0)
        g = scale(q, bias=1e-7)
        y = log(g)
    """
    result = convert(body, dtype=dtype)
    assert result.precisions("matmul") + result.precisions("sigmoid") == [dtype, F32]


def test_a_weight_that_overflows_stays_fp32_with_what_comes_of_it(convert):
    result = convert("""
        big = weight([4, 4], [1e5, 1.0, -2.0])
        a = matmul(x, big)
        b = relu(a)
        c = scale(b, scale=1e-5)
        y = matmul(c, w)
    """)
    assert [result.stored("big"), result.stored("w")] == [F32, F16]
    assert result.precisions("relu") + result.precisions("scale") == [F32, F32]
    assert emulation_error(result, {"x": X}) < 5e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("factor", [31416.0, 100.0])
@pytest.mark.parametrize(
    "product", ["t = scale(x, scale={})", "k = weight([4], {})\nt = multiply(x, k)"]
)
def test_a_large_angle_is_not_rounded(product, factor, dtype, convert):
    result = convert(f"{product.format(factor)}\nc = cos(t)\ny = matmul(c, w)", dtype=dtype)
    assert result.precisions("cos") + result.precisions("matmul") == [F32, dtype]
    assert emulation_error(result, {"x": X}) < 2e-2


def test_a_few_tiny_weights_are_harmless(convert):
    result = convert("v = weight([4, 4], [1e-12, 0.5, -0.25])\ny = matmul(x, v)")
    assert result.stored("v") == F16


def test_a_tiny_bias_is_harmless(convert):
    result = convert("b = weight([4], 1e-12)\na = matmul(x, w)\nc = add(a, b)\ny = matmul(c, w)")
    assert len(result.ops("cast")) == 2


@pytest.mark.parametrize("tail", ["y = relu(a)", "b = scale(a, scale=1e9)\ny = tanh(b)"])
def test_a_weight_that_is_tiny_throughout_stays_fp32_where_it_counts(tail, convert):
    result = convert(f"v = weight([4, 4], [1e-9, 2e-9, -1e-9])\na = matmul(x, v)\n{tail}")
    assert result.stored("v") == F32
    assert emulation_error(result, {"x": X}) < 5e-3


def test_everything_before_a_quantiser_stays_fp32(convert):
    result = convert("""
        a = matmul(x, w)
        b = relu(a)
        q, peak = fake_quantize_dequantize_abs_max(b, bit_length=8, round_type=1)
        v = weight([4, 4])
        y = matmul(q, v)
    """)
    assert result.reasons("matmul") == ["quantised", "white-list"]
    assert result.reasons("relu") == ["quantised"]


def test_arithmetic_on_integers_stays_exact(convert):
    result = convert("""
        n = feed([-1, 4], "int64")
        f = cast(n, dtype="float32")
        centred = scale(f, bias=-5000.0)
        y = matmul(centred, w)
    """)
    assert result.precisions("scale") == [F32]
    feeds = {"x": X, "n": np.arange(4995, 5007).reshape(3, 4)}
    assert emulation_error(result, feeds) < 5e-3


def test_labels_that_leave_beside_scores_stay_exact(convert):
    result = convert("""
        n = feed([-1, 4], "int64")
        labels = cast(n, dtype="float32")
        scores = matmul(x, w)
        y = concat([labels, scores])
    """)
    assert result.precisions("matmul") + result.precisions("concat") == [F16, F32]
