"""No command writes over, or among, what it reads or what the user made."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.files.output import replacing

from support.command import ampify
from support.daily_jobs import ADS, ads_job, run_day
from support.paths import SAMPLES
from support.snapshots import snapshot


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    shutil.copytree(ADS / "day1", root / "day1")
    run_day(ads_job("hashed", root / "model"), str(root / "day1"), root / "run", steps=1)
    (root / "notes").mkdir()
    (root / "notes" / "mine.txt").write_text("mine")
    np.savez(root / "mine.npz", w=np.ones(2))
    return root


@pytest.fixture
def job(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "job"))
    Path("linked").symlink_to("day1")
    return Path.cwd()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log": "day1/part-1"}, "among the inputs"),
        ({"log": "linked/log.jsonl"}, "among the inputs"),
        ({"data": "day1/part-*", "log": "day1/part-9"}, "among the inputs"),
        ({"data": "day*/**/*.npz", "save": "day1/a/b/w.npz"}, "among the inputs"),
        ({"data": "day1/part-{client}", "log": "day1/part-log"}, "among the inputs"),
        ({"checkpoint": "day1/run"}, "among the inputs"),
        ({"table_dir": "day1/rows"}, "among the inputs"),
        ({"eval_data": "notes", "save": "notes/w.npz"}, "among the inputs"),
        ({"save": "model/main.pdparams"}, "among the inputs"),
        ({"init": "run", "checkpoint": "run/again"}, "among the inputs"),
        ({"init": "model.npz", "save": "model.npz"}, "overwrite the input"),
        (
            {"checkpoint": "run", "resume": True, "log": "run/checkpoint.json"},
            "overwrite the input",
        ),
        ({"save": "w.npz", "log": "w.npz"}, "would overwrite"),
        ({"save": "mine.npz"}, "not a file that it wrote"),
        ({"save_delta": "model.npz"}, "not a file that it wrote"),
        ({"log": "notes/mine.txt"}, "not a file that it wrote"),
        ({"checkpoint": "notes"}, "is not empty"),
    ],
)
def test_train_refuses_before_it_writes(options, message, job):
    before = snapshot(job)
    with pytest.raises(InputError, match=message):
        core.train("model", **{"data": "day1"} | options)
    assert snapshot(job) == before


def test_train_replaces_its_own_files_and_keeps_them_beside_its_checkpoints(job):
    flags = ("--checkpoint", "new", "--log", "new/log.jsonl", "--save", "model.npz", "--steps")
    for more in ((1,), (2, "--resume")):
        assert ampify("train", "model", "--data", "day1/part-*", *flags, *more).code == 0


@pytest.mark.parametrize("output", ["model/served", "run/served", "run"])
def test_export_stays_out_of_its_inputs(output, job):
    with pytest.raises(InputError, match="input"):
        core.export("model", "run", output, force=True)


@pytest.mark.parametrize("theirs", ["desc", "pir"])
def test_export_replaces_its_own_model_and_no_other(theirs, job):
    core.export("model", "run", "served")
    core.export("model", "model.npz", "served", force=True)
    Path("served/.ampify-export").unlink()
    core.export("model", "run", "served", force=True)
    for folder in ("served", "mine"):
        before = snapshot(
            shutil.copytree(SAMPLES / "cnn" / theirs, job / folder, dirs_exist_ok=True)
        )
        with pytest.raises(InputError, match="in the way"):
            core.export("model", "run", folder, force=True)
        assert snapshot(job / folder) == before


def test_a_writer_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    (tmp_path / ".ampify-partial-0123456789ab.npz").write_text("half")
    (tmp_path / ".ampify-lock-0123456789ab").touch()
    with replacing(tmp_path / "first") as running:
        running.write_text("first")
        with replacing(tmp_path / "second") as other:
            other.write_text("second")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        "first": "first",
        "second": "second",
    }
