"""Sums of many terms of order 1, which do not cancel after a ReLU."""

import pytest

from support.converting import convert_text

START = """x = feed([{0}, 8])
    w = weight([8, 8], [1.0, 0.5, -0.25])
    h = matmul(x, w)
    k = relu(h)
    t = transpose(k, perm=[1, 0], as_shape=[8, {0}])
    v = sigmoid(x)
"""
LINEAR_ATTENTION = """kv = matmul(t, v)
    top = matmul(k, kv)
    total = sum(t, axis=[1], keepdim=True, as_shape=[8, 1])
    under = matmul(k, total)
    floor = scale(under, bias=1.0)
    mixed = divide(top, floor)
    y = matmul(mixed, w)
"""
LOW, HIGH = "float16", "float32"


def test_linear_attention_over_many_positions_stays_float32_until_it_is_divided(check):
    result = check(START.format(2**14) + LINEAR_ATTENTION)
    first, _, *large, last = result.precisions("matmul")
    assert (first, large, last) == (LOW, [HIGH, HIGH], LOW)
    assert result.reasons("divide") == ["long-sum"]


def test_over_few_positions_it_is_lowered(check):
    assert check(START.format(256) + LINEAR_ATTENTION).report["coverage"] == 1


@pytest.mark.parametrize("ones", ["weight([131072, 1], 1.0)", "full(shape=[131072, 1], value=1.0)"])
def test_a_matmul_by_ones_is_a_sum(ones, check):
    result = check(f"{START.format(2**17)}ones = {ones}\ny = matmul(t, ones)")
    assert result.reasons("matmul")[1] == "long-sum"


@pytest.mark.parametrize("shares", ["softmax(t)", "scale(t, scale=2.0**-13)"])
def test_a_weighted_mean_over_as_many_is_lowered(shares, format, tmp_path):
    lines = f"{START.format(2**16)}p = {shares}\ny = matmul(p, v)\nfetch(y)".replace("    ", "")
    assert convert_text(lines, format, tmp_path).report["coverage"] == 1
