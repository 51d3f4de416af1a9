import numpy as np
import pytest

from ampify.core import CheckError, InputError, RunError, convert, verify
from ampify.core.commands.verify import inference
from ampify.core.execution import child

from support.faulty_runtime import Faulty
from support.in_process import in_process  # noqa: F401
from support.paths import FORMATS
from support.text_programs import save_model

both_formats = pytest.mark.parametrize("format", FORMATS)
REAL_CHILD = child.run_in_child

LAYER = "x = feed([-1, -1])\nw = weight([4, 4])\ny = matmul(x, w, as_shape=[-1, 4])\nfetch(y)"


def verify_in(runtime, tmp_path, monkeypatch, format="desc", columns=4):
    model = save_model(LAYER, format, tmp_path / "model")
    convert(model, tmp_path / "out")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(3, columns)))
    monkeypatch.setattr(inference, "runtime_for", lambda target: runtime)
    monkeypatch.setattr(inference, "GPU", None)
    return verify(model, tmp_path / "out", inputs=tmp_path / "x.npz")


@both_formats
@pytest.mark.parametrize("fault", ["refuses", ValueError, RuntimeError, "miscomputes"])
def test_a_runtime_that_fails_on_the_original_is_blamed(tmp_path, monkeypatch, format, fault):
    on = ["original"] if fault == "miscomputes" else ["original", "conversion"]
    with pytest.raises(RunError, match=r"(?s)the original model .*Faulty.*no fault of the conv"):
        verify_in(Faulty(fault, on), tmp_path, monkeypatch, format)


@pytest.mark.parametrize("fault", [ValueError, RuntimeError])
def test_a_conversion_that_alone_fails_in_its_runtime_is_blamed(tmp_path, monkeypatch, fault):
    with pytest.raises(CheckError, match="the original runs, but not the conversion"):
        verify_in(Faulty(fault, ["conversion"]), tmp_path, monkeypatch)


def test_a_conversion_that_alone_is_miscomputed_fails(tmp_path, monkeypatch):
    assert not verify_in(Faulty("miscomputes", ["conversion"]), tmp_path, monkeypatch).passed


def test_feeds_that_the_executor_refuses_too_are_bad_input(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot run on"):
        verify_in(Faulty(ValueError, ["original"]), tmp_path, monkeypatch, columns=5)


@pytest.mark.slow
@pytest.mark.parametrize(("on", "error"), [("original", RunError), ("conversion", CheckError)])
def test_a_crash_is_laid_to_the_model_that_was_running(tmp_path, monkeypatch, on, error):
    monkeypatch.setattr(inference, "run_in_child", REAL_CHILD)
    with pytest.raises(error, match=f"running the {on}.* died"):
        verify_in(Faulty("aborts", [on]), tmp_path, monkeypatch)


@both_formats
@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_the_weights_whose_rounding_is_the_cause_are_named(tmp_path, format, target):
    """Each column of `fragile` is a small difference of two large numbers."""
    fragile = np.zeros((16, 16))
    fragile[0], fragile[1] = 100.03, -100
    flags = "transpose_x=False, transpose_y=False"
    lines = ["x = feed([-1, 16])", "h = assign(x)"]
    for name in ("fragile", "second", "third", "fourth"):
        values = f", {fragile.ravel().tolist()}" * (name == "fragile")
        lines += [
            f"{name} = weight([16, 16]{values})",
            f"m = matmul(h, {name}, {flags})",
            "h = relu(m)",
        ]
    model = save_model("\n".join([*lines, "fetch(h)"]), format, tmp_path / "model")
    convert(model, tmp_path / "out", target=target)
    np.savez(tmp_path / "x.npz", x=np.ones((2, 16)))
    result = verify(model, tmp_path / "out", inputs=tmp_path / "x.npz")
    assert result.report["culprit"]["weights"] == ["fragile"]
    assert "matmul" in result.report["culprit"]["type"]
    assert "fragile" in result.failures[0]
    assert "relu" not in result.failures[0]


@both_formats
def test_seeded_feeds_are_drawn_until_there_are_enough_answers(tmp_path, format):
    """The weights add one large number to every class, which hides the harm from the error."""
    head = (np.eye(4) + 64).ravel().tolist()
    text = f"x = feed([-1, 4])\nw = weight([4, 4], {head})\ny = matmul(x, w)\nfetch(y)"
    model = save_model(text, format, tmp_path / "model")
    convert(model, tmp_path / "out", dtype="bfloat16")
    result = verify(model, tmp_path / "out")
    assert result.report["outputs"][0]["answers"] == 32
    assert result.error < result.report["tolerance"]
    assert not result.passed
