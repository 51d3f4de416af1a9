import numpy as np
import pytest

from ampify.core.errors import RunError
from ampify.core.execution import emulation
from ampify.core.execution.session import Rows, Session
from ampify.core.formats.tensors import numpy_dtype
from ampify.core.ir.build import Builder
from ampify.core.ir.model import Program

from support.paths import FORMATS
from support.running import run_program
from support.text_programs import program_of


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_feeds_weights_and_results_round_as_numpy_does(format, dtype):
    text = f"""
        x = feed([64], "{dtype}")
        w = weight([64], dtype="float32")
        v = cast(w, dtype="{dtype}")
        y = multiply(x, v)
        y = add(y, x)
        fetch(y)
    """
    x, w = np.random.default_rng(0).normal(size=(2, 64)).astype("float32")
    (got,) = run_program(program_of(text, format), {"x": x}, {"w": w})
    x, w = x.astype(numpy_dtype(dtype)), w.astype(numpy_dtype(dtype))
    assert np.array_equal(got, (x * w + x).astype("float32"))


@pytest.mark.parametrize("format", FORMATS)
def test_each_turn_of_a_loop_is_rounded(format):
    text = """
        x = feed([1], "float16")
        i = full(shape=[1], value=0.0)
        n = full(shape=[1], value=4.0)
        go = less_than(i, n)
        while go:
            x = scale(x, bias=1.0)
            i = scale(i, bias=1.0)
            go = less_than(i, n)
        fetch(x)
    """
    (got,) = run_program(program_of(text, format), {"x": np.array([2046], "float32")})
    assert got.item() == 2048


def test_sparse_results_overflow_and_vanish_as_float16_does():
    builder = Builder(Program("desc"))
    gradient = builder.input("g", "float16", [9, 1])
    gradient.form = "rows"
    large, small = builder.scale(gradient, 1e5), builder.scale(gradient, 1e-8)
    fed = Rows(np.array([1, 2]), np.array([[1], [0.5]], "float32"), 9)
    got = run_program(builder.program, {"g": fed}, fetch=[large, small])
    assert [rows.values.ravel().tolist() for rows in got] == [[np.inf, 50000], [0, 0]]


def test_a_paddle_whose_casts_truncate_is_refused(monkeypatch):
    monkeypatch.setattr(Session, "run", lambda *_: [np.ones(1, "float32")])
    with pytest.raises(RunError, match="truncates"):
        emulation.require_rounding_casts.__wrapped__("float16")
