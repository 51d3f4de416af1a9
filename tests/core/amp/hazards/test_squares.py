"""Squares stay fp32 until they are scaled back, however they are spelt."""

import pytest

from support.converting import convert_text

LAYER = "x = feed([8, 4])\nw = weight([4, 4])\nh = matmul(x, w)\n"
MEAN = "\nm = mean(q, axis=[1], keepdim=True, as_shape=[8, 1])"
NORM = """
    floor = full(shape=[1], value=1e-3)
    g = maximum(m, floor)
    r = sqrt(g)
    n = divide(h, r)
    y = matmul(n, w)
"""


@pytest.mark.parametrize(
    "squares",
    [
        "q = multiply(h, h)" + MEAN,
        "q = pow(h, y=2.0)" + MEAN,
        "a = abs(h)\nb = scale(h, scale=0.5)\nc = assign(b)\np = multiply(a, c)\nq = abs(p)" + MEAN,
        "c = tanh(h)\na = subtract(h, c)\nb = subtract(h, c)\nq = multiply(a, b)" + MEAN,
        "q = multiply(h, h)\nones = weight([4, 1], 1.0)\nm = matmul(q, ones)",
        """a = reshape(h, shape=[8, 1, 4])
        b = reshape(h, shape=[8, 4, 1])
        q = matmul(a, b)
        m = reshape(q, shape=[8, 1])""",
    ],
)
def test_a_norm_that_is_written_out_survives_large_inputs(squares, check):
    result = check(LAYER + squares + NORM, x=1000)
    assert result.reasons("sqrt") == result.reasons("divide") == ["square"]
    first, *_, last = result.precisions("matmul")
    assert first == last == "float16"


@pytest.mark.parametrize(
    "product",
    [
        "g = sigmoid(h)\nq = multiply(h, g)",
        "v = weight([4, 4])\ng = matmul(x, v)\nq = multiply(h, g)",
        "g = tanh(h)\nq = multiply(g, g)",
    ],
)
def test_a_gate_or_a_bounded_factor_is_no_square(product, check):
    assert check(f"{LAYER}{product}\ny = matmul(q, w)").precisions("multiply") == ["float16"]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_white_list_lowers_a_square(level, format, tmp_path):
    text = f"{LAYER}y = multiply(h, h)\nfetch(y)"
    assert convert_text(text, format, tmp_path, level=level).reasons("multiply") == ["square"]
    listed = convert_text(text, format, tmp_path, level=level, white_list=["multiply"])
    assert listed.precisions("multiply") == ["float16"]


def test_the_layers_between_two_such_norms_are_lowered(check):
    norm = "q = multiply(h, h)" + MEAN + NORM
    result = check(f"{LAYER}{norm}h = add(n, y)\n{norm}", x=1000)
    assert result.report["coverage"] == 1
