import pytest

from ampify.core import convert, verify
from ampify.core.verification.inference import graph_passes

from support.in_process import in_process  # noqa: F401
from support.paths import FORMATS, SAMPLES


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_program_has_only_its_start_put_through_the_passes(tmp_path, format, monkeypatch):
    monkeypatch.setitem(graph_passes._MOST_OPS, format, 25)
    convert(SAMPLES / "transformer" / format, tmp_path)
    report = verify(SAMPLES / "transformer" / format, tmp_path).report
    assert report["passed"]
    assert report["gpu_passes"]["applied"]
    assert any("only to the first 25 ops" in warning for warning in report["warnings"])
