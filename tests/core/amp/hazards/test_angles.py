"""Positions keep their phase on the way to a sine."""

import numpy as np
import pytest

SUM = "axis=0, flatten=False, exclusive=False, reverse=False"
TAIL = "\nc = cos(a)\nv = weight([8, 4])\ny = matmul(c, v)"
BY_FREQUENCIES = "\nf = weight([1, 8], [1.0, 0.31, 0.1])\na = matmul(p, f)"


@pytest.mark.parametrize(
    ("angles", "x"),
    [
        (f"x = feed([3000, 1])\np = cumsum(x, {SUM}){BY_FREQUENCIES}", np.ones(3000)),
        (f"p = feed([3000, 1])\nx = feed([3000]){BY_FREQUENCIES}", np.ones(3000)),
        (
            f"x = feed([3000, 4])\np = cumsum(x, {SUM})\nf = weight([4, 8])\na = matmul(p, f)",
            np.ones(12000),
        ),
        (
            f"x = feed([3000, 4])\nf = weight([4, 8])\no = matmul(x, f)\n"
            f"p = sigmoid(o)\na = cumsum(p, {SUM})",
            1,
        ),
    ],
    ids=["summed", "fed", "mixed", "learned"],
)
def test_an_angle_is_followed_through_a_matmul_and_a_running_sum(angles, x, check):
    result = check(angles + TAIL, x=x, p=np.arange(3000))
    assert result.reasons("matmul") == ["large-angle", "white-list"]


def test_a_sine_as_an_activation_is_lowered(check):
    result = check("x = feed([8, 8])\nw = weight([8, 8])\na = matmul(x, w)" + TAIL)
    assert result.precisions("cos") + result.precisions("matmul") == ["float16"] * 3
