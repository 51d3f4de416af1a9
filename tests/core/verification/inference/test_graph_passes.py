import pytest

from ampify.core import convert, verify
from ampify.core.commands.verify import inference
from ampify.core.execution import gpu_passes
from ampify.core.execution.failures import CrashError
from ampify.core.formats.programs import read_program
from ampify.core.verification.inference import graph_passes

from support.in_process import called_here, in_process  # noqa: F401
from support.paths import FORMATS, SAMPLES

pytestmark = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize("name", ["transformer", "loop"])
def test_every_op_of_a_long_program_goes_through_the_passes(tmp_path, format, name, monkeypatch):
    monkeypatch.setitem(graph_passes._MOST_WHOLE, format, 0)
    monkeypatch.setitem(graph_passes._PIECE, format, 25 if name == "transformer" else 3)
    monkeypatch.setattr(graph_passes, "_OVERLAP", 0)
    pieces = []

    def spy(path, *rest):
        pieces.append([op.kind for op in read_program(path).walk() if "matmul" in op.kind])
        return gpu_passes.apply_gpu_passes(path, *rest)

    monkeypatch.setattr(graph_passes, "apply_gpu_passes", spy)
    monkeypatch.setattr(graph_passes, "_may_attend", lambda program: False)
    total = convert(SAMPLES / name / format, tmp_path).report["contractions"]["total"]
    report = verify(SAMPLES / name / format, tmp_path).report
    assert report["failures"] == []
    assert len(report["warnings"]) == 1  # of the seeded feeds
    assert len(pieces) > 1
    assert sum(map(len, pieces)) == total


@pytest.mark.parametrize("original_too", [False, True])
def test_a_crash_of_the_passes_fails_unless_the_original_has_it_too(
    tmp_path, format, original_too, monkeypatch
):
    def child(call, *arguments, **options):
        is_applying = call is graph_passes.outcome_of
        if call is graph_passes.compare_and_judge or (
            is_applying and (original_too or tmp_path in arguments[0].path.parents)
        ):
            raise CrashError("a pass died", activity=gpu_passes.APPLYING_PASSES)
        return called_here(call, *arguments, **options)

    convert(SAMPLES / "cnn" / format, tmp_path)
    monkeypatch.setattr(inference, "run_in_child", child)
    report = verify(SAMPLES / "cnn" / format, tmp_path).report
    assert report["passed"] == original_too
    assert "a pass died" in report["warnings" if original_too else "failures"][-1]
    assert 0 < report["error"] < 1e-2
