import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core.training.hosts.host import LostError
from ampify.core.training.roles.server import Server

from support.paths import training_file
from support.splitting import (
    AWKWARD,
    DATA,
    INIT,
    distance,
    equal,
    laid_out,
    latest_checkpoint,
    load,
    split,
    train_here,
)


@pytest.mark.parametrize(
    ("name", "mode"), [("adam_lazy", "sync"), ("encoder", "sync"), ("ctr", "geo")]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, mode, format, tmp_path):
    folder, run = tmp_path / "split", tmp_path / "run"
    amp = {"level": "O1", "incr_every_n_steps": 4, "lr_schedule": "inverse-time:gamma=0.1"}
    split(name, format, folder, mode=mode, k_steps=1, trainers=2 if mode == "sync" else 1, **amp)
    data = str(training_file(name, "data.npz"))
    whole, unbroken = train_here(folder, data=data, steps=6)
    train_here(folder, data=data, steps=3, checkpoint=run, checkpoint_every=2)
    rest, resumed = train_here(folder, data=data, steps=6, checkpoint=run, resume=True)
    assert equal(resumed, unbroken)
    assert (rest.first_step, rest.losses, rest.loss_scale) == (
        3,
        whole.losses[3:],
        whole.loss_scale,
    )
    assert sorted(path.name[:6] for path in run.glob("step-*")) == ["step-3", "step-6"]


def test_a_server_lost_while_it_saves_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    folder, run, saves, save = tmp_path / "split", tmp_path / "run", [], Server.save
    split("momentum", "desc", folder)
    whole, unbroken = train_here(folder)

    def failing(server, path):
        saves.append(path)
        if len(saves) == 4:
            raise LostError("server-1 was lost.")
        save(server, path)

    monkeypatch.setattr(Server, "save", failing)
    result, restarted = train_here(folder, checkpoint=run, checkpoint_every=5, max_restarts=1)
    assert equal(restarted, unbroken)
    assert (result.losses, result.details["restarts"]) == (whole.losses, 1)


def test_a_checkpoint_is_neither_overwritten_nor_given_to_another_program(tmp_path):
    run = tmp_path / "run"
    split("ctr", "desc", tmp_path / "ctr")
    split("encoder", "desc", tmp_path / "encoder")
    with pytest.raises(core.InputError, match="holds no checkpoint"):
        train_here(tmp_path / "ctr", checkpoint=run, resume=True)
    train_here(tmp_path / "ctr", steps=1, checkpoint=run)
    with pytest.raises(core.InputError, match="holds a checkpoint already"):
        train_here(tmp_path / "ctr", checkpoint=run)
    with pytest.raises(core.InputError, match="another model's"):
        data = training_file("encoder", "data.npz")
        train_here(tmp_path / "encoder", data=data, checkpoint=run, resume=True)
    index = run / "checkpoint.json"
    index.write_text(index.read_text().replace('"step-', '"../step-'))
    with pytest.raises(core.InputError, match="did not write"):
        train_here(tmp_path / "ctr", checkpoint=run, resume=True)


def whole_state(run):
    checkpoint = latest_checkpoint(run)
    names = {piece.name for part in checkpoint.parts.values() for piece in part.pieces}
    return {name: checkpoint.whole(name) for name in names}


def test_a_job_that_changes_its_layout_ends_where_one_process_does(format, tmp_path):
    schedule, run, losses = {"lr_schedule": "inverse-time:gamma=0.1"}, tmp_path / "run", []
    whole = laid_out("adam_lazy", format, tmp_path / "whole", 0, 1, **schedule)
    expected, unbroken = train_here(whole, steps=8, batch_size=48, init=INIT)
    for number, (servers, trainers) in enumerate([(2, 2), (3, 1), (0, 1), (1, 3)]):
        folder = laid_out(
            "adam_lazy", format, tmp_path / f"{number}", servers, trainers, **schedule
        )
        options = {"steps": 2 * number + 2, "batch_size": 48 // trainers}
        options |= {"resume": True} if number else {"init": INIT}
        result, resumed = train_here(folder, checkpoint=run, **options)
        losses += result.losses
    assert losses == pytest.approx(expected.losses, rel=1e-5)
    assert distance(resumed, unbroken) < 1e-4 * distance(load(INIT), unbroken)


def test_masters_and_the_loss_scale_pass_through_every_layout_unchanged(format, tmp_path):
    amp, run = {"level": "O2", "incr_every_n_steps": 2, "init_loss_scaling": 8}, tmp_path / "run"
    whole = laid_out("ctr", format, tmp_path / "whole", 0, 1, **amp)
    first, saved = train_here(whole, steps=3, checkpoint=run)
    before = whole_state(run)
    for mode, servers, trainers in [("async", 3, 2), ("geo", 2, 3), ("sync", 0, 1)]:
        folder = laid_out("ctr", format, tmp_path / mode, servers, trainers, mode=mode, **amp)
        result, resumed = train_here(folder, steps=0, checkpoint=run, resume=True)
        assert (result.loss_scale, first.loss_scale, result.warnings) == (16, 16, [])
        assert equal(resumed, saved)
    np.testing.assert_equal(whole_state(run), before)


def test_a_fused_weight_is_rebuilt_from_its_parts_in_one_process(tmp_path):
    options = {"steps": 2}
    parted = laid_out("recurrent", "desc", tmp_path / "split", 2, 1)
    _, saved = train_here(parted, checkpoint=tmp_path / "run", **options)
    whole = laid_out("recurrent", "desc", tmp_path / "whole", 0, 1)
    _, resumed = train_here(whole, checkpoint=tmp_path / "run", resume=True, **options)
    assert distance(saved, resumed) == 0


def test_another_optimizer_starts_its_own_state(tmp_path):
    run = tmp_path / "run"
    train_here(laid_out("ctr", "desc", tmp_path / "sgd", 2, 2), steps=1, checkpoint=run)
    adam = laid_out("adam_lazy", "desc", tmp_path / "adam", 2, 2)
    result, _ = train_here(adam, steps=2, checkpoint=run, resume=True)
    assert "which began as in a new job" in result.warnings[0]


def test_other_data_starts_at_its_beginning_and_the_same_data_goes_on(tmp_path):
    folder, run = laid_out("momentum", "desc", tmp_path / "whole", 0, 1), tmp_path / "run"
    for name, rows in {"day1": slice(96), "day2": slice(96, 224)}.items():
        np.savez(tmp_path / name, **{feed: array[rows] for feed, array in load(DATA).items()})
    expected, unbroken = train_here(folder, steps=7)

    def day(name, **options):
        return train_here(folder, data=tmp_path / f"{name}.npz", checkpoint=run, **options)

    results = [day("day1", steps=None)[0], day("day2", steps=4, resume=True)[0]]
    rest, resumed = day("day2", steps=None, resume=True)
    losses = [result.losses for result in (*results, rest)]
    assert losses == [expected.losses[:3], expected.losses[3:4], expected.losses[4:]]
    assert equal(resumed, unbroken)
    assert "has used this data up" in day("day2", steps=None, resume=True)[0].warnings[0]


@pytest.mark.parametrize("servers", [0, 3])
@pytest.mark.parametrize("kind", ["training", "split"])
def test_the_first_releases_checkpoints_resume_under_another_layout(kind, servers, tmp_path):
    stored = shutil.copytree(AWKWARD.parent / "stored" / "1", tmp_path / "stored")
    run = stored / f"{kind}_checkpoint"
    options = {"resume": True, "steps": 0}
    _, expected = train_here(
        stored / kind, checkpoint=shutil.copytree(run, tmp_path / "r"), **options
    )
    folder = laid_out("momentum_sparse", "desc", tmp_path / "other", servers, 1)
    result, found = train_here(folder, checkpoint=run, **options)
    assert (result.first_step, result.warnings, equal(found, expected)) == (3, [], True)
    before = whole_state(tmp_path / "r")
    assert all(np.array_equal(before[name], array) for name, array in whole_state(run).items())
