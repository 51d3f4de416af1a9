"""A converted folder of several models, and the recording that it was calibrated on."""

import json
import shutil

import pytest

from ampify import core

from support.paths import SAMPLES, STORED

RECORDING = STORED / "2" / "recording"


@pytest.fixture
def models(tmp_path):
    return shutil.copytree(STORED / "2" / "models", tmp_path / "models")


@pytest.fixture
def originals(tmp_path):
    for name, format in (("det", "desc"), ("rec", "pir")):
        shutil.copytree(SAMPLES / "cnn" / format, tmp_path / "originals" / name)
    return tmp_path / "originals"


def test_each_model_keeps_its_target_and_reasons(models):
    for name, inspected in core.inspect(models).models.items():
        old = json.loads((models / name / "report.json").read_text())
        assert (inspected.report["target"], inspected.report["warnings"]) == ("cpu", [])
        assert [op["reason"] for op in inspected.report["ops"]] == [o["reason"] for o in old["ops"]]


def test_the_recording_still_feeds_the_models(originals, models):
    result = core.verify(originals, models, inputs=RECORDING)
    assert result.passed
    assert sorted(result.models) == ["det", "rec"]


def test_the_top_report_says_what_force_may_replace(originals, models):
    assert core.convert(originals, models, config=models / "det" / "ampify.toml", force=True).passed
    assert not (models / "keys.txt").exists()
