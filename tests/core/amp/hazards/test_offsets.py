"""A small quantity survives being added to a large one."""

import numpy as np
import pytest

from support.converting import convert_text
from support.errors import emulation_error

LAYER = "x = feed([8, 4])\nw = weight([4, 4])\nd = matmul(x, w)\n"
LABELS = 'n = feed([8, 4], "int64")\nf = cast(n, dtype="float32")\n'


@pytest.mark.parametrize(
    "anchors",
    [
        "a = weight([8, 4], [3599.5, 2000.25])",
        "a = weight([8, 4], [640.0, 300.0])",
        "a = full(shape=[8, 4], value=3999.0)",
        f"{LABELS}a = scale(f, scale=7680.0)",
        """n = feed([8, 4], "int64")
        scores = weight([8, 4, 80])
        best = argmax(scores, axis=-1, keepdims=False, flatten=False, dtype="int64",
            as_shape=[8, 4])
        f = cast(best, dtype="float32")
        a = scale(f, scale=16.0)""",
    ],
)
def test_a_boxs_width_survives_its_anchor(anchors, check):
    corners = "right = add(a, d)\nleft = subtract(a, d)\ny = subtract(right, left)"
    result = check(f"{LAYER}{anchors}\n{corners}", n=np.arange(32))
    assert result.report["coverage"] == 1
    assert result.precisions("add") + result.precisions("subtract") == ["float32"] * 3


def test_a_constant_that_is_taken_away_again_costs_nothing(check):
    shifts = "up = scale(d, bias=2000.0)\ndown = scale(up, bias=-2000.0)\ny = matmul(down, w)"
    result = check(LAYER + shifts)
    assert result.reasons("scale") == ["offset", "offset"]
    assert result.report["coverage"] == 1


def test_a_matmul_that_turns_centres_into_corners_is_on_the_way(check):
    result = check(f"""
        {LAYER}
        centres = scale(d, bias=3000.0)
        turn = weight([4, 4], [1.0, 0.0, 0.0, 0.0, 0.0])
        corners = matmul(centres, turn)
        others = flip(centres, axis=[0])
        y = subtract(corners, others)
    """)
    assert result.reasons("matmul") == ["white-list", "offset"]


@pytest.mark.parametrize(
    "tail",
    [
        "a = weight([4], [100.0, 0.1])\ns = add(d, a)\np = relu(s)",
        f"{LABELS}a = scale(f, scale=1e4, bias=-1e4)\ns = add(d, a)\np = softmax(s)",
    ],
)
def test_a_large_bias_or_a_mask_is_no_offset(tail, check):
    result = check(f"{LAYER}{tail}\ny = matmul(p, w)", n=np.arange(32) % 2)
    assert result.precisions("add") == ["float16"]


def test_a_mask_made_in_two_steps_cancels_in_bfloat16(format, tmp_path):
    mask = "m = feed([8, 4])\nk = scale(m, scale=1e9)\na = scale(k, bias=-1e9)\n"
    text = f"{LAYER}{mask}s = add(d, a)\ny = softmax(s)\nfetch(y)"
    result = convert_text(text, format, tmp_path, level="O2", dtype="bfloat16")
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    assert emulation_error(result, {"x": x, "m": np.ones_like(x)}) < 2e-2
