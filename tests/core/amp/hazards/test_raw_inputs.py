"""Tiny weights for a fed column show that it holds large counts."""

import numpy as np
import pytest

from support.converting import convert_text

COUNTS = np.random.default_rng(0).uniform(0, [1, 10, 1e6, 1], (8, 4))
WEIGHTS = np.random.default_rng(1).normal(0, 1, (4, 4)) / np.array([[1], [10], [1e6], [1]])
STORED = f"x = feed([8, 4])\nw = weight([4, 4], {WEIGHTS.tolist()})\n"
END = "\nv = weight([4, 4])\ny = matmul(h, v)"


@pytest.mark.parametrize(
    "layer",
    [
        STORED + "h = matmul(x, w)",
        STORED.replace("[8, 4]", "[8, 4], 'int64'")
        + "f = cast(x, dtype='float32')\nh = matmul(f, w)",
        f"x = feed([8, 4])\nw = weight([4, 4], {WEIGHTS.T.tolist()})\n"
        "h = matmul(x, w, transpose_y=True)",
        f"""x = feed([8, 4])
        u = weight([4, 4])
        dense = matmul(other, u)
        both = concat([dense, x], axis=1, as_shape=[8, 8])
        w = weight([8, 4], {np.vstack([np.eye(4), WEIGHTS]).tolist()})
        h = matmul(both, w)""",
    ],
    ids=["plain", "integers", "transposed", "concatenated"],
)
def test_the_layer_that_reads_counts_stays_float32(layer, check):
    other = "other = feed([8, 4])\n" if "other" in layer else ""
    result = check(other + layer + END, x=COUNTS)
    assert result.reasons("matmul")[-2:] == ["raw-input", "white-list"]


def test_counts_that_a_vector_scales_stay_float32_until_then(check):
    result = check(
        "x = feed([8, 4])\ns = weight([4], [1, 0.1, 1e-6, 1])\nh = multiply(x, s)" + END, x=COUNTS
    )
    assert result.reasons("multiply") == ["raw-input"]
    assert result.report["coverage"] == 1


def test_the_weights_of_an_unused_column_show_nothing(check):
    unused = np.diag([1, 1, 0, 1e-30]).tolist()
    result = check(f"x = feed([8, 4])\nw = weight([4, 4], {unused})\nh = matmul(x, w)" + END)
    assert result.report["coverage"] == 1


def test_the_tiny_weights_are_not_rounded_for_a_cpu(format, tmp_path):
    result = convert_text(
        f"{STORED}h = matmul(x, w){END}\nfetch(y)", format, tmp_path, target="cpu"
    )
    assert (result.stored("w"), result.stored("v")) == ("float32", "float16")
