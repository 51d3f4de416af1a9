import shutil
import tarfile

import pytest

from support.command import ampify
from support.paths import SAMPLES
from support.snapshots import snapshot

NAMES = ["cls", "det", "rec/en"]


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "ocr"
    shutil.copytree(SAMPLES / "cnn" / "desc", folder / "det")
    shutil.copytree(SAMPLES / "transformer" / "pir", folder / "rec" / "en")
    with tarfile.open(folder / "cls.tar", "w") as tar:
        tar.add(SAMPLES / "cnn" / "pir", "cls_infer")
    with tarfile.open(folder / "photos.tar", "w") as tar:
        tar.add(SAMPLES / "README.md", "README.md")
    (folder / "keys.txt").write_text("shared")
    (folder / "det" / "inference.yml").write_text("own")
    return folder


def test_a_folder_of_models_becomes_one_of_the_same_layout(models, tmp_path):
    done = ampify("convert", "ocr")
    assert (done.code, done.err) == (0, "")
    assert "Converted 3 models" in done.out
    assert "keys.txt, det/inference.yml" in done.out
    assert done.out.count("Wrote") == 1
    ampify("convert", "ocr/det", "-o", "alone")
    assert snapshot(tmp_path / "ocr_amp" / "det") == snapshot(tmp_path / "alone")
    assert (tmp_path / "ocr_amp" / "keys.txt").read_text() == "shared"

    inspected = ampify("inspect", "ocr_amp", "--json").json
    assert [(m["model"], m["coverage"]) for m in inspected["models"]] == [(n, 1) for n in NAMES]
    gated = ampify("inspect", "ocr", "--min-coverage", "0.5")
    assert gated.code == 1
    assert all(f"error: {name}: " in gated.err for name in NAMES)


def test_force_replaces_the_earlier_models_and_keeps_the_users_files(models, tmp_path):
    assert ampify("convert", "ocr", "-o", "ocr/half").code == 0
    (models / "half" / "det" / "mine.txt").write_text("mine")
    (models / "cls.tar").unlink()
    assert ampify("convert", "ocr", "-o", "ocr/half").code == 2
    done = ampify("convert", "ocr", "-o", "ocr/half", "--force", "--json")
    assert [model["model"] for model in done.json["models"]] == NAMES[1:]
    assert done.json["output"] == "ocr/half"
    assert (models / "half" / "det" / "mine.txt").exists()
    assert not (models / "half" / "cls").exists()


def test_force_replaces_models_whose_reports_are_gone(models):
    assert ampify("convert", "ocr", "-o", "half").code == 0
    for report in list((models.parent / "half").rglob("report.json")):
        report.unlink()
    assert ampify("convert", "ocr", "-o", "half", "--force").code == 0


def test_each_failure_names_its_model_and_nothing_is_written(models, tmp_path):
    (models / "det" / "inference.pdiparams").write_bytes(bytes(20))
    before = snapshot(tmp_path)
    done = ampify("convert", "ocr", "--max-casts", "2", "--json")
    assert done.code == done.json["exit_code"] == 2
    assert [(m["model"], m["exit_code"]) for m in done.json["models"]] == [
        ("cls", 0),
        ("det", 2),
        ("rec/en", 1),
    ]
    assert [failure.split(":")[0] for failure in done.json["failures"]] == ["det", "rec/en"]
    assert "Nothing was written" in ampify("convert", "ocr").out
    assert snapshot(tmp_path) == before
    assert list(tmp_path.iterdir()) == [models]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--params", "ocr/det/inference.pdiparams"], "--params is for one model"),
        (["--level", "O7"], "not a valid level"),
        (["-o", "ocr", "--force"], "would overwrite the input"),
        (["-o", "ocr/det", "--force"], "would overwrite the input"),
    ],
)
def test_bad_usage_is_told_once(flags, message, models):
    done = ampify("convert", "ocr", *flags)
    assert (done.code, done.err.count(message)) == (2, 1)


def test_a_model_behind_a_link_out_of_the_folder_is_left_out(models):
    (models / "linked").symlink_to(SAMPLES / "loop" / "desc")
    report = ampify("convert", "ocr", "--dry-run", "--json").json
    assert [model["model"] for model in report["models"]] == NAMES
    assert "linked was left out" in report["warnings"][0]


def test_verify_pairs_the_models_and_finds_the_feeds_of_each(models, tmp_path):
    ampify("convert", "ocr")
    shutil.rmtree(tmp_path / "ocr_amp" / "det")
    for name, sample in (("cls", "cnn"), ("rec/en", "transformer")):
        (tmp_path / "feeds" / name).mkdir(parents=True)
        shutil.copy(SAMPLES / sample / "inputs.npz", tmp_path / "feeds" / name)
    done = ampify("verify", "ocr", "ocr_amp", "--inputs", "feeds", "--json")
    assert done.code == 2
    assert done.json["failures"][0].startswith("det: ocr_amp lacks this model")
    cls, det, rec = done.json["models"]
    assert (cls["passed"], det["passed"], rec["passed"]) == (True, False, True)
    assert done.json["error"] == max(cls["error"], rec["error"]) > 0
