import numpy as np
import pytest

from ampify import core
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.formats.weights import find_weights
from ampify.core.ir.build import Builder
from ampify.core.ir.model import Block

from support.converting import convert_text, converted, lines
from support.errors import emulation_error

F16, F32 = "float16", "float32"
X = {"x": np.random.default_rng(0).normal(size=(3, 4)).astype("float32")}


def test_a_rewritten_variable_is_cast_again():
    assert converted("""
        x = feed([4, 4])
        v = exp(x)
        a = matmul(v, v)
        v = log(x)
        b = matmul(v, a)
        fetch(b)
    """) == lines("""
        v = exp(x)
        v.f16 = cast(v)
        a = matmul(v.f16, v.f16)
        v = log(x)
        v.f16.1 = cast(v)
        b.f16 = matmul(v.f16.1, a)
        b = cast(b.f16)
    """)


def test_a_reused_name_is_split_between_its_dtypes():
    assert converted("""
        x = feed([4, 4])
        v = matmul(x, x)
        v = exp(v)
        fetch(v)
    """) == lines("""
        x.f16 = cast(x)
        v.f16 = matmul(x.f16, x.f16)
        v.f16.f32 = cast(v.f16)
        v = exp(v.f16.f32)
    """)


def test_a_fetched_tensor_keeps_its_name_while_low_readers_skip_the_cast():
    assert converted("""
        x = feed([4, 4])
        a = matmul(x, x)
        b = matmul(a, a)
        fetch(a)
        fetch(b)
    """) == lines("""
        x.f16 = cast(x)
        a.f16 = matmul(x.f16, x.f16)
        a = cast(a.f16)
        b.f16 = matmul(a.f16, a.f16)
        b = cast(b.f16)
    """)


def test_a_weight_with_readers_of_both_precisions_is_stored_fp32(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        a = matmul(x, w)
        e = exp(w)
        b = matmul(a, e)
        fetch(b)
    """
    result = convert_text(text, format, tmp_path)
    assert result.stored("w") == find_weights(result.program, result.path).records["w"].dtype == F32
    assert result.precisions("matmul") == [F16, F16]
    assert emulation_error(result, X) < 5e-3


LOOP = """
    x = feed([-1, 4])
    w = weight([4, 4])
    i = full(shape=[1], value=0.0, dtype="int64")
    n = full(shape=[1], value=3.0, dtype="int64")
    one = full(shape=[1], value=1.0, dtype="int64")
    outer = softmax(x)
    h = softmax(x)
    before = matmul(h, w)
    go = less_than(i, n)
    while go:
        a = matmul(h, w)
        b = matmul(outer, w)
        c = add(a, b)
        odd = equal(i, one)
        if odd:
            t = matmul(c, w)
            c = tanh(t)
        h = softmax(c)
        i = scale(i, bias=1.0)
        go = less_than(i, n)
    after = matmul(h, w)
    y = add(before, after)
    fetch(y)
"""


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_branch_inside_a_loop_computes_the_same(level, format, tmp_path):
    result = convert_text(LOOP, format, tmp_path, level=level)
    assert result.report["coverage"] == 1
    assert 0 < emulation_error(result, X) < 5e-3


def test_a_cast_leaves_a_loop_only_if_the_loop_does_not_write_its_tensor(tmp_path):
    casts = convert_text(LOOP, "desc", tmp_path).report["casts"]
    blocks = {
        name: [c["place"]["block"] for c in casts if c["tensor"] == name] for name in ("outer", "h")
    }
    assert blocks == {"outer": [0], "h": [0, 1, 0]}


def test_a_pir_op_in_place_runs_in_the_dtype_of_its_tensor(tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        s = softmax(x)
        first = matmul(s, w)
        a = relu(first)
        b = assign_out(a, s)
        second = matmul(s, w)
        y = add(first, second)
        fetch(y)
    """
    result = convert_text(text, "pir", tmp_path, level="O1", promote=False)
    assert result.reasons("assign_out") == ["shared-storage"]
    first, second = (op.input("x") for op in result.ops("matmul"))
    assert first is not second
    assert emulation_error(result, X) < 5e-3


def test_scalar_operands_are_left_alone(tmp_path):
    text = """
        x = feed([-1, 4])
        a = matmul(x, x)
        b = scale(a, scale=0.5)
        c = clip(b, min=-1.0, max=3.4e38)
        d = matmul(c, c)
        fetch(d)
    """
    result = convert_text(text, "pir", tmp_path)
    assert result.precisions("scale") + result.precisions("clip") == [F16, F16]
    assert result.precisions("full") == [F32] * 3
    assert len(result.ops("cast")) == 2


def test_constants_are_made_in_the_dtype_that_reads_them(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        a = matmul(x, w)
        c = full(shape=[4], value=0.25)
        like = full_like(a, value=2.0, dtype=None, as_dtype="float32")
        b = add(a, c)
        e = exp(like)
        d = matmul(b, w)
        y = add(d, e)
        fetch(y)
    """
    result = convert_text(text, format, tmp_path)
    assert result.ops("add")[0].input("y").producer.attrs["dtype"] == F16
    assert result.ops("full_like")[0].attrs["dtype"] == F32
    assert emulation_error(result, X) < 5e-3


def test_the_models_own_casts_stay_true(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        a = matmul(x, w)
        same = cast(a, dtype="float32")
        b = matmul(same, w)
        wide = cast(b, dtype="float64")
        twice = add(wide, wide)
        fetch(twice)
    """
    result = convert_text(text, format, tmp_path, level="O2")
    pairs = [(cast["from"], cast["to"]) for cast in result.report["casts"]]
    assert pairs == [(F32, F16), (F16, F16), (F16, "float64")]
    assert result.precisions("add") == ["float64"]
    assert emulation_error(result, X) < 5e-3


def test_a_tensor_that_the_model_widened_is_not_cast_back():
    assert converted("""
        x = feed([4, 4], "float16")
        wide = cast(x, dtype="float32")
        a = matmul(wide, wide)
        b = softmax(a)
        fetch(b)
    """) == lines("""
        wide = cast(x)
        a = matmul(x, x)
        a.f32 = cast(a)
        b = softmax(a.f32)
    """)


def test_norm_parameters_stay_fp32_in_a_low_op(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        gain = weight([4], 1.0)
        shift = weight([4], 0.0)
        a = matmul(x, w)
        b, mean, variance = layer_norm(a, gain, shift, epsilon=1e-12, begin_norm_axis=1)
        fetch(b)
    """
    result = convert_text(text, format, tmp_path, level="O2")
    assert result.precisions("layer_norm") == [F16]
    assert [result.stored(name) for name in ("w", "gain", "shift")] == [F16, F32, F32]


@pytest.mark.parametrize("kind", ["conv2d", "conv2d_transpose"])
def test_a_convolution_is_switched_to_cudnn_and_the_report_says_so(kind, tmp_path):
    text = f"""
        x = feed([1, 1, 4, 4])
        w = weight([1, 1, 1, 1])
        y = {kind}(x, w, use_cudnn=False)
        fetch(y)
    """
    result = convert_text(text, "desc", tmp_path)
    assert result.ops(kind)[0].attrs["use_cudnn"] is True
    assert "use_cudnn" in result.report["notes"][0]


def test_an_op_between_fp32_ops_is_not_worth_its_casts(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        a = matmul(x, w)
        b = my_custom_op(a)
        c = tanh(b)
        d = my_custom_op(c)
        fetch(d)
    """
    result = convert_text(text, format, tmp_path, level="O2")
    assert result.reasons("tanh") == ["saves-casts"]
    assert ["my_custom_op" in cast["reason"]["text"] for cast in result.report["casts"]] == [
        False,
        True,
    ]


def test_without_params_a_lookup_is_cast_and_not_its_table(format, tmp_path):
    text = """
        ids = feed([-1], "int64")
        table = weight([100, 4])
        w = weight([4, 4])
        rows = embedding(ids, table, as_shape=[-1, 4])
        y = matmul(rows, w)
        fetch(y)
    """
    result = convert_text(text, format, tmp_path, no_params=True)
    assert result.precisions("embedding") == [F32]
    assert [result.stored("table"), result.stored("w")] == [F32, F32]
    assert not result.path.with_suffix(".pdiparams").exists()
    assert convert_text(text, format, tmp_path).stored("table") == F16


def test_what_an_unknown_ops_block_touches_stays_as_it_is(tmp_path):
    original = convert_text(
        "x = feed([4, 4])\na = matmul(x, x)\nfetch(a)", "desc", tmp_path
    ).original
    program = read_program(original)
    builder, a = Builder(program, scope=""), program.fetches()[0][1]
    with builder.into([]) as inside:
        builder.call("matmul", x=a, y=a)
    builder.op("recurrent", {}, inputs=a).blocks = [Block(inside)]
    original.write_bytes(serialise_program(program))
    report = core.convert(original, dry_run=True).report
    assert [op["precision"] for op in report["ops"] if op["type"] == "matmul_v2"] == [F16, F32]
