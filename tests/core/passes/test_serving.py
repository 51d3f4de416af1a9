import numpy as np
import pytest

from ampify import core
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.passes.serving import make_servable

from support.built_programs import save_training
from support.serving import served
from support.text_programs import save_model

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def served_on_x(text, folder):
    """What the predictor answers for `X`, once the program has been made servable."""
    path = save_model(text, "pir", folder)
    make_servable(program := read_program(path))
    path.write_bytes(serialise_program(program))
    return served(folder, {"x": X})[0]


def test_the_predictor_overwrites_no_tensor_that_another_op_reads(tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4], 2.0)
        rows = multiply(x, w)
        squares = square(rows)
        out = subtract(rows, squares)
        fetch(out)
    """
    np.testing.assert_array_equal(served_on_x(text, tmp_path), 2 * X - 4 * X * X)


def test_the_predictor_does_not_divide_in_place_what_another_op_reads(tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4], 2.0)
        rows = multiply(x, w)
        more = scale(rows, bias=1.0)
        shares = divide(rows, more)
        out = subtract(rows, shares)
        fetch(out)
    """
    np.testing.assert_allclose(served_on_x(text, tmp_path), 2 * X - 2 * X / (2 * X + 1), 1e-6)


@pytest.mark.parametrize("layout", ["NLC", "NCL"])
def test_a_one_dimensional_convolution_is_served(layout, tmp_path):
    def build(paddle):
        words = paddle.tanh(paddle.static.data("x", [-1, 6, 6]))
        conv = paddle.nn.Conv1D(6, 3, 2, weight_attr="w", bias_attr="b", data_format=layout)
        hidden = conv(words) if layout == "NLC" else conv(words).transpose([0, 2, 1])
        hidden = paddle.tanh(hidden + paddle.static.data("shift", [3]))
        paddle.optimizer.SGD(0.1).minimize(
            (hidden - paddle.static.data("y", [-1, 5, 3])).abs().mean()
        )

    model = core.convert(save_training(build, tmp_path / "model"), tmp_path / "out").output
    random = np.random.default_rng(0)
    x, w, b = (random.normal(size=shape).astype("f") for shape in [(2, 6, 6), (3, 6, 2), 3])
    np.savez(tmp_path / "weights.npz", w=w, b=b)
    core.export(model, tmp_path / "weights.npz", tmp_path / "served")
    words = np.tanh(x if layout == "NLC" else x.transpose(0, 2, 1))
    expected = np.tanh(words[:, :-1] @ w[..., 0].T + words[:, 1:] @ w[..., 1].T + 2 * b)
    (got,) = served(tmp_path / "served", {"x": x, "shift": b})
    np.testing.assert_allclose(got, expected, atol=1e-5)
