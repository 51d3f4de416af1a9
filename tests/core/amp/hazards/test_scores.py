"""What a user ranks by is computed in float32."""

import numpy as np
import pytest

from support.converting import convert_text
from support.running import run_model

LOGITS = """
x = feed([200, 16])
w = weight([16, {0}], [0.3, -0.2, 0.1])
b = weight([{0}], [7.0, 0.0])
h = matmul(x, w)
z = add(h, b)
"""


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("width", "ending"),
    [
        (1, "y = sigmoid(z)"),
        (2, "y = softmax(z)"),
        (
            1,
            "p = sigmoid(z)\nq = sigmoid(h)\nc = scale(p, scale=100.0)\ny = concat([c, q], axis=1)",
        ),
        (1, "half = scale(z, scale=0.5)\ny = tanh(half)"),
    ],
)
def test_good_candidates_keep_their_order(width, ending, level, format, tmp_path):
    result = convert_text(
        f"{LOGITS.format(width)}{ending}\nfetch(y)", format, tmp_path, level=level
    )
    feeds = {"x": np.random.default_rng(0).normal(size=(200, 16)).astype("float32")}
    got, expected = (run_model(path, feeds)[0][:, 0] for path in (result.path, result.original))
    assert (got[:, None] > got)[expected[:, None] > expected].mean() > 0.99
    assert result.report["coverage"] == 1


def test_scores_are_ranked_in_float32_inside_the_program_too(format, tmp_path):
    text = LOGITS.format(8) + "p = sigmoid(z)\ny = argmax(p, axis=1, as_dtype='int64')\nfetch(y)"
    result = convert_text(text, format, tmp_path, level="O2")
    assert result.reasons("sigmoid") == result.reasons("argmax") == ["score"]


@pytest.mark.parametrize("ending", ["s = multiply(z, p)\ny = add(s, h)", "y = matmul(p, v)"])
def test_a_gate_or_a_hidden_sigmoid_is_lowered(ending, format, tmp_path):
    text = f"{LOGITS.format(8)}v = weight([8, 8])\np = sigmoid(z)\n{ending}\nfetch(y)"
    assert convert_text(text, format, tmp_path).precisions("sigmoid") == ["float16"]


def test_softmaxes_that_a_residual_stream_collects_are_no_scores(format, tmp_path):
    block = "w{0} = weight([8, 8])\nh = matmul(x, w{0})\np = softmax(h)\nx = add(p, x)\n"
    text = f"x = feed([4, 8])\n{''.join(map(block.format, range(3)))}fetch(x)"
    assert "score" not in convert_text(text, format, tmp_path, level="O2").reasons("softmax")


@pytest.mark.parametrize("options", [{"white_list": ["sigmoid"]}, {"keep_io_types": False}])
def test_a_user_may_ask_for_low_scores(options, format, tmp_path):
    text = LOGITS.format(8) + "y = sigmoid(z)\nfetch(y)"
    assert convert_text(text, format, tmp_path, **options).precisions("sigmoid") == ["float16"]
