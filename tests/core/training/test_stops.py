"""--patience: stopping early, and ending on the best state."""

import numpy as np
import pytest

from ampify.core.checkpoint.job_state import JobState
from ampify.core.errors import InputError
from ampify.core.training.hosts.host import LostError

from support import hash_tables
from support.built_programs import save_training
from support.command import ampify
from support.evaluating import LAYOUTS, held_out, two_tasks
from support.splitting import INIT, equal, laid_out, train_here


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
