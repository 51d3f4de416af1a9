"""The checkpoint folder, through kills, lost files and readers."""

import os
import shutil

import numpy as np
import pytest

from ampify.core import InputError
from ampify.core.checkpoint.pieces import Piece, write_pieces
from ampify.core.checkpoint.records import StepRecord
from ampify.core.checkpoint.run_folder import RunFolder, open_checkpoint
from ampify.core.data.position import Position

from support.daily_jobs import DAY2, history, run_day
from support.paths import STORED


def add(root, step, keep=1, **fields):
    def write(folder):
        write_pieces(folder / "trainer.npz", [Piece("w", np.full(2, step, float))])

    record = RunFolder(root).write(StepRecord(3, step, data=Position().to_json(), **fields), write)
    RunFolder(root).prune(keep)
    return root / record.folder


def weight(path):
    return open_checkpoint(path, ())[1].whole("w")[0]


def test_all_of_a_checkpoint_is_synced_before_the_older_one_goes(tmp_path, monkeypatch):
    old, synced = add(tmp_path, 1), set()

    def fsync(descriptor):
        if old.exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    new = add(tmp_path, 2)
    assert not old.exists()
    needed = [tmp_path, tmp_path / "checkpoint.json", new, *new.iterdir()]
    assert {path.stat().st_ino for path in needed} <= synced


@pytest.mark.parametrize(
    "lost", [["checkpoint.json"], ["*/step.json"], ["checkpoint.json", "step-2-*/step.json"]]
)
@pytest.mark.parametrize("how", [os.unlink, lambda path: os.truncate(path, 9)])
def test_a_folder_that_has_lost_its_index_or_its_record_is_recovered(lost, how, tmp_path):
    folders = [add(tmp_path, 1), add(tmp_path, 2, keep=3)]
    for path in (path for pattern in lost for path in list(tmp_path.glob(pattern))):
        how(path)
    assert weight(tmp_path) == 2
    add(tmp_path, 3, keep=3)
    assert list(map(weight, [*folders, tmp_path])) == [1, 2, 3]


def test_a_missing_last_checkpoint_is_not_replaced_by_an_older_one_unasked(tmp_path):
    add(tmp_path, 1)
    shutil.rmtree(add(tmp_path, 2, keep=2))
    with pytest.raises(InputError, match="lacks step-2-"):
        weight(tmp_path)
    assert weight(tmp_path / "step-1") == 1


def test_what_a_killed_job_left_is_never_read_and_is_removed_by_the_next(tmp_path):
    add(tmp_path, 1)
    killed = shutil.copytree(add(tmp_path / "other", 2), tmp_path / "step-2-0123abcd")
    (killed / "step.json").rename(killed / ".incomplete")
    (tmp_path / "checkpoint.json").unlink()
    (tmp_path / ".ampify-partial-0123456789ab").mkdir()
    assert weight(tmp_path) == 1
    new = add(tmp_path, 3)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint.json", new.name, "other"}


def test_a_reader_outlasts_a_job_that_replaces_the_checkpoint(tmp_path, monkeypatch):
    add(tmp_path, 1)
    opened, replaced = RunFolder.open, []

    def open_late(run, record, parameters):
        if not replaced:
            replaced.append(add(tmp_path, 2))
        return opened(run, record, parameters)

    monkeypatch.setattr(RunFolder, "open", open_late)
    _, checkpoint = open_checkpoint(tmp_path, ())
    add(tmp_path, 3)
    assert checkpoint.whole("w")[0] == 2


def test_stopped_runs_do_not_push_out_the_last_finished_one(tmp_path):
    add(tmp_path, 1)
    for step in (2, 3, 4):
        add(tmp_path, step, keep=2, status="unfinished")
    assert [step for step, _ in history(tmp_path)] == [1, 3, 4]


@pytest.mark.parametrize("has_index", [True, False])
def test_an_earlier_releases_checkpoint_stays_in_the_history(has_index, tmp_path):
    jobs = shutil.copytree(STORED / "2" / "jobs", tmp_path / "jobs")
    folder, run = jobs / "hashed", jobs / "hashed_checkpoint"
    if not has_index:
        (run / "checkpoint.json").unlink()
    _, expected = run_day(folder, DAY2, run, steps=5)
    assert history(run) == [(3, "finished"), (5, "finished")]
    np.testing.assert_equal(run_day(folder, DAY2, run, resume_from=3, steps=5)[1], expected)
