"""--group, --tensorboard, and evaluating without --data."""

import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from ampify.core.commands import train
from ampify.core.training.metrics.task_metrics import group_auc

from support.built_programs import save_training
from support.command import ampify
from support.cutting import PARTIES, STAGES, cut
from support.evaluating import LAYOUTS, held_out, two_tasks
from support.in_process import called_here
from support.splitting import INIT, laid_out, train_here


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(train, "run_in_child", called_here)


def test_every_layout_gives_the_same_group_auc(tmp_path):
    data = held_out(tmp_path / "test.npz", user=np.arange(200) % 7)
    one_group = held_out(tmp_path / "one.npz", user=np.zeros(200, int))
    folders = [laid_out("ctr", "desc", tmp_path / name, *how) for name, how in LAYOUTS.items()]
    for name, how in (("stages", STAGES), ("parties", PARTIES)):
        cut("ctr", "desc", tmp_path / name, **how)
        folders.append(tmp_path / name)
    job = {"steps": 0, "init": INIT, "group": "user"}
    first, *others = (train_here(folder, eval_data=data, **job)[0].eval for folder in folders)
    assert first["gauc"] != first["auc"]
    assert [other["gauc"] for other in others] == pytest.approx([first["gauc"]] * 4)
    whole = train_here(folders[0], eval_data=one_group, **job)[0].eval
    assert whole["gauc"] == pytest.approx(whole["auc"])


def test_tasks_go_by_their_labels_and_words_make_groups_without_any_training_data(tmp_path):
    save_training(two_tasks, tmp_path / "saved")
    assert ampify("convert", tmp_path / "saved", "--level", "O0", "-o", tmp_path / "m").code == 0
    random = np.random.default_rng(0)
    x, users = random.normal(size=60).round(3), random.integers(0, 4, 60)
    clicks, ratings = random.random(60) < 0.5, random.integers(1, 6, 60)
    rows = (f"u{u},{a},{c:d},{r}\n" for u, a, c, r in zip(users, x, clicks, ratings, strict=True))
    (tmp_path / "test.csv").write_text("user,x,click,rating\n" + "".join(rows))
    np.savez(tmp_path / "w.npz", a=np.float32([1]), b=np.float32([2]))
    options = ["--eval-data", tmp_path / "test.csv", "--group", "user", "--json"]
    found = ampify("train", tmp_path / "m", "--init", tmp_path / "w.npz", *options).json["eval"]
    assert list(found["tasks"]) == ["click", "rating"]
    assert found["gauc"] == pytest.approx(group_auc(users, x, clicks))
    assert found["calibration"] == pytest.approx(np.mean(1 / (1 + np.exp(-x))) / clicks.mean())
    assert found["mae"] == pytest.approx(np.abs(2 * x - ratings).mean())
    assert found["tasks"]["rating"]["loss"] == pytest.approx(found["rmse"] ** 2)
    forgotten = ampify("train", tmp_path / "m", *options)
    assert (forgotten.code, "there is no --data" in forgotten.err) == (2, True)


def scalars(folder):
    """Each record of an event file is a length, a checksum, an event and a checksum."""
    (file,) = folder.iterdir()
    data, found = file.read_bytes(), {}
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def test_tensorboard_gets_the_curves(tmp_path):
    folder = laid_out("ctr", "pir", tmp_path / "model", 0, 1)
    job = {"eval_data": held_out(tmp_path / "test.npz"), "eval_every": 4, "steps": 8}
    result, _ = train_here(folder, tensorboard=tmp_path / "curves", **job)
    found = scalars(tmp_path / "curves")
    assert found["train/loss"] == pytest.approx(dict(enumerate(result.losses, 1)))
    assert found["eval/auc"] == pytest.approx({e["step"]: e["auc"] for e in result.evals})
