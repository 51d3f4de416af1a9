"""--group, --patience, --tensorboard, and evaluating without --data."""

import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from ampify.core.checkpoint.job_state import JobState
from ampify.core.commands import train
from ampify.core.errors import InputError
from ampify.core.training.hosts.host import LostError
from ampify.core.training.metrics.task_metrics import group_auc

from support import hash_tables
from support.built_programs import save_training
from support.command import ampify
from support.cutting import PARTIES, STAGES, cut
from support.in_process import called_here
from support.splitting import DATA, INIT, equal, laid_out, load, train_here

LAYOUTS = {"one process": (0, 1), "sync": (2, 2), "geo": (1, 1, "geo")}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(train, "run_in_child", called_here)


def held_out(path, flips=False, **more):
    arrays = {name: array[-200:] for name, array in load(DATA).items()}
    if flips:
        arrays["label"] = 1 - arrays["label"]
    np.savez(path, **arrays, **more)
    return str(path)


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


def two_tasks(paddle):
    x = paddle.static.data("x", [-1, 1])
    click, rating = (paddle.static.data(name, [-1, 1]) for name in ("click", "rating"))
    chance = paddle.nn.functional.sigmoid(x * paddle.static.create_parameter([1], "float32", "a"))
    stars = x * paddle.static.create_parameter([1], "float32", "b")
    losses = paddle.nn.functional.log_loss(chance, click) + paddle.square(stars - rating)
    paddle.optimizer.SGD(0.1).minimize(losses.mean())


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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_patience_ends_on_the_best_weights_and_the_next_day_goes_on(layout, format, tmp_path):
    """Against flipped labels, the AUC falls as the model learns."""
    folder = laid_out("ctr", format, tmp_path / "model", *LAYOUTS[layout])
    flipped, run = held_out(tmp_path / "test.npz", flips=True), tmp_path / "run"
    job = {"init": INIT, "batch_size": 8, "eval_data": flipped, "eval_every": 3}
    result, saved = train_here(folder, steps=None, patience=2, checkpoint=run, **job)
    best = max(result.evals, key=lambda found: found["auc"])
    assert (result.eval, result.details["best_step"]) == (best, best["step"])
    assert (len(result.losses), result.details["stopped_early"]) == (best["step"] + 6, True)
    # A geo trainer merges at each checkpoint, as it does for each of these evaluations.
    plain = {"checkpoint": tmp_path / "plain", "checkpoint_every": 3}
    assert equal(saved, train_here(folder, steps=best["step"], **job, **plain)[1])
    assert [path.name for path in run.glob(".*") if path.is_dir()] == []
    next_day = held_out(tmp_path / "day2.npz")
    resumed, _ = train_here(folder, data=next_day, steps=None, checkpoint=run, resume=True)
    assert (resumed.first_step, resumed.samples) == (best["step"], 200)


@pytest.mark.parametrize("layout", hash_tables.LAYOUTS.values(), ids=hash_tables.LAYOUTS)
def test_patience_keeps_hash_tables_without_a_checkpoint(layout, tmp_path):
    folder = hash_tables.converted("plain", tmp_path / "model", **layout)
    keys, clicks = np.arange(64) % 8, np.arange(64) % 2
    data = hash_tables.clicks(tmp_path / "train.npz", keys, clicks)
    flipped = hash_tables.clicks(tmp_path / "test.npz", keys, 1 - clicks)
    result, saved = hash_tables.one_pass(folder, data, eval_data=flipped, eval_every=2, patience=2)
    assert result.details["stopped_early"]
    expected = hash_tables.one_pass(folder, data, steps=result.details["best_step"])[1]
    hash_tables.assert_same(saved, expected)


def test_patience_cuts_no_federated_round_short(tmp_path):
    folder = laid_out("ctr", "desc", tmp_path / "model", 1, 2, "federated", k_steps=4)
    job = {"eval_data": held_out(tmp_path / "test.npz"), "eval_every": 3, "steps": 8}
    result, _ = train_here(folder, patience=5, **job)
    assert ([found["step"] for found in result.evals], result.details["rounds"]) == ([4, 8], 2)


def test_patience_refuses_a_held_out_loss_that_is_not_finite(tmp_path):
    save_training(two_tasks, tmp_path / "saved")
    assert ampify("convert", tmp_path / "saved", "--level", "O0", "-o", tmp_path / "m").code == 0
    x = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    labels = {"click": np.float32(x > 0), "rating": 2 * x}
    np.savez(data := tmp_path / "train.npz", x=x, **labels)
    np.savez(damaged := tmp_path / "test.npz", x=np.where(x == 1, np.nan, x), **labels)
    with pytest.raises(InputError, match="--patience cannot tell a gain"):
        train_here(tmp_path / "m", data=data, eval_data=damaged, eval_every=2, patience=2)


def test_a_role_lost_while_the_best_weights_are_saved_costs_only_a_restart(tmp_path, monkeypatch):
    folder, losses = laid_out("ctr", "desc", tmp_path / "model", 1, 1), [LostError("lost.")]
    flipped = held_out(tmp_path / "test.npz", flips=True)
    job = {"init": INIT, "batch_size": 8, "eval_data": flipped, "eval_every": 3, "patience": 2}
    whole, unbroken = train_here(folder, **job)
    save_files = JobState.save_files

    def failing_once(*args):
        if losses:
            raise losses.pop()
        save_files(*args)

    monkeypatch.setattr(JobState, "save_files", failing_once)
    result, saved = train_here(folder, checkpoint=tmp_path / "run", max_restarts=1, **job)
    assert equal(saved, unbroken)
    assert (result.losses, result.eval, result.details["restarts"]) == (whole.losses, whole.eval, 1)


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
