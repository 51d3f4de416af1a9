"""The weights after a norm show, without data, which layers can overflow."""

import numpy as np
import pytest

from ampify import core

from support.converting import convert_text
from support.in_process import in_process  # noqa: F401
from support.text_programs import save_model

START = "x = feed([8, 16])\ng = weight([16], 20.0)\n"
MEAN = "q = multiply(x, x)\nm = mean(q, axis=[1], keepdim=True, as_shape=[8, 1])\n"
NORMS = {
    "layer_norm": "n, mu, var = layer_norm(x, g, None, epsilon=1e-5, begin_norm_axis=1)\n",
    "rsqrt": MEAN
    + "e = scale(m, bias=1e-3)\nr = rsqrt(e)\nu = multiply(x, r)\nn = multiply(g, u)\n",
    "gain first": MEAN + "r = pow(m, y=0.5)\nu = multiply(x, g)\nn = divide(u, r)\n",
    "counted": """q = pow(x, y=2.0)
        s = sum(q, axis=[1], keepdim=True, as_shape=[8, 1])
        count = numel(g, as_dtype="int64", as_shape=[])
        n = cast(count, dtype="float32")
        m = divide(s, n)
        r = sqrt(m)
        u = divide(x, r)
        n = multiply(u, g)
    """,
    "sum": """q = square(x)
        s = sum(q, axis=[1], keepdim=True, as_shape=[8, 1])
        m = scale(s, scale=0.0625)
        r = sqrt(m)
        u = divide(x, r)
        n = multiply(u, g)
    """,
}
HIDDEN = "a = weight([16, 16], [1.0, -1.0, 2.0])\nh = matmul(n, a)\nk = relu(h)\n"
GATED = HIDDEN + "c = weight([16, 16])\nl = matmul(n, c)\nk = multiply(k, l)\n"
END = """b = weight([16, 16], [{0}, {0}, -{0}])
    o = matmul(k, b)
    stream = add(x, o)
    last, mu2, var2 = layer_norm(stream, None, None, epsilon=1e-5, begin_norm_axis=1)
    head = weight([16, 16])
    y = matmul(last, head)
"""
LOW, HIGH = "float16", "float32"


def saved(text):
    return "\n".join(map(str.strip, f"{text}\nfetch(y)".split("\n")))


@pytest.mark.parametrize("norm", NORMS)
def test_a_layer_that_can_overflow_stays_float32_with_its_residual_stream(norm, check):
    result = check(START + NORMS[norm] + HIDDEN + END.format(300.0))
    assert result.precisions("matmul") == [LOW, HIGH, LOW]
    assert result.reasons("matmul")[1] == result.reasons("add")[0] == "norm-bound"
    assert result.precisions("layer_norm")[-1] == HIGH


def test_a_gate_multiplies_two_bounds(check):
    plain = check(START + NORMS["rsqrt"] + HIDDEN + END.format(5.0))
    assert plain.report["coverage"] == 1
    gated = check(START + NORMS["rsqrt"] + GATED + END.format(5.0))
    assert gated.precisions("matmul") == [LOW, LOW, HIGH, LOW]


def test_an_attention_gives_no_more_than_its_values(format, tmp_path):
    attention = """v = weight([16, 16], [1.0, -1.0, 2.0])
        values = matmul(n, v)
        keys = transpose(n, perm=[1, 0], as_shape=[16, 8])
        scores = matmul(n, keys)
        shares = softmax(scores)
        k = matmul(shares, values)
    """
    for size, precision in ((5.0, LOW), (300.0, HIGH)):
        text = saved(START + NORMS["layer_norm"] + attention + END.format(size))
        result = convert_text(text, format, tmp_path)
        assert result.precisions("matmul") == [LOW, LOW, LOW, precision, LOW]


def test_a_deep_stack_of_ordinary_layers_after_a_norm_is_lowered(format, tmp_path):
    layers = "".join(f"w{i} = weight([16, 16])\nn = matmul(n, w{i})\n" for i in range(8))
    text = saved(f"{START}{NORMS['layer_norm']}{layers}y = relu(n)")
    assert convert_text(text, format, tmp_path).report["coverage"] == 1


@pytest.mark.parametrize("options", [{"white_list": ["matmul"]}, {"dtype": "bfloat16"}])
def test_the_white_list_or_a_wider_range_lowers_it(options, tmp_path):
    text = saved(START + NORMS["layer_norm"] + HIDDEN + END.format(300.0))
    assert convert_text(text, "pir", tmp_path, **options).report["coverage"] == 1


@pytest.mark.parametrize(("size", "coverage"), [(10.0, 1), (3000.0, 2 / 3)])
def test_data_overrules_the_bound_and_the_config_repeats_that(size, coverage, tmp_path):
    text = saved(START + NORMS["layer_norm"] + HIDDEN + END.format(size))
    model = save_model(text, "desc", tmp_path / "model")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(8, 16)).astype("float32"))
    assert core.convert(model, dry_run=True).report["coverage"] < 1
    found = core.convert(model, tmp_path / "found", inputs=tmp_path / "x.npz").report
    again = core.convert(model, config=tmp_path / "found" / "ampify.toml", dry_run=True).report
    assert found["coverage"] == again["coverage"] == pytest.approx(coverage, abs=1e-3)
    assert not any("white list" in warning for warning in found["warnings"])
