"""A daily job's history: what is kept, going back, and the gate."""

import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.options.combinations import check_combinations
from ampify.core.options.combinations.train import TRAIN
from ampify.core.options.train import TrainOptions

from support.command import ampify
from support.daily_jobs import (
    DAY1,
    DAY2,
    HELD_OUT,
    JOBS,
    ads_job,
    flipped,
    history,
    run_day,
    served_bytes,
)
from support.hash_tables import assert_same
from support.splitting import distance, laid_out, train_here


@pytest.fixture
def job(tmp_path):
    return ads_job("one process", tmp_path / "model")


@pytest.mark.parametrize("name", JOBS)
def test_going_back_ends_as_if_the_later_days_had_not_happened(name, tmp_path):
    folder, run = ads_job(name, tmp_path / "model"), tmp_path / "run"
    good = len(run_day(folder, DAY1, run)[0].losses)
    _, expected = run_day(folder, DAY2, shutil.copytree(run, tmp_path / "clean"))
    expected_file = folder.with_suffix(".npz").read_bytes()
    run_day(folder, flipped(tmp_path), run, epochs=2, checkpoint_every=2)
    _, got = run_day(folder, DAY2, run, resume_from=good)
    assert_same(got, expected)
    assert folder.with_suffix(".npz").read_bytes() == expected_file
    assert [status for _, status in history(run)] == ["finished", "rolled back", "finished"]
    served = [served_bytes(folder, p, tmp_path / "served") for p in (run, tmp_path / "clean")]
    assert served[0] == served[1]


def test_a_geo_job_goes_back_too(format, tmp_path):
    folder = laid_out("ctr", format, tmp_path / "geo", 2, 1, mode="geo", k_steps=2)
    train_here(folder, steps=3, checkpoint=(run := tmp_path / "run"))
    _, expected = train_here(folder, steps=6, checkpoint=run, resume=True)
    train_here(folder, steps=9, checkpoint=run, resume=True)
    assert_same(train_here(folder, steps=6, checkpoint=run, resume_from=3)[1], expected)


def test_the_ends_of_the_last_runs_are_kept_and_their_number_is_remembered(job, tmp_path):
    run = tmp_path / "run"
    for day in range(1, 7):
        run_day(job, DAY1, run, steps=2 * day, checkpoint_every=1)
    assert [step for step, _ in history(run)] == [4, 6, 8, 10, 12]
    run_day(job, DAY1, run, steps=13, keep_checkpoints=2)
    run_day(job, DAY1, run, steps=14)
    assert [step for step, _ in history(run)] == [13, 14]
    assert len(list(run.glob("step-*"))) == 2


def test_running_a_finished_day_again_pushes_out_no_other(job, tmp_path):
    run = tmp_path / "run"
    for data in (DAY1, DAY2, DAY2, DAY2):
        run_day(job, data, run, keep_checkpoints=2)
    listed = core.inspect(run).report["checkpoints"]
    assert [(entry["data"], entry["samples"]) for entry in listed] == [
        ([DAY1], 1000),
        ([DAY2], 1000),
    ]


def test_steps_that_would_leave_a_new_day_untrained_are_refused(job, tmp_path):
    for _ in range(2):
        run_day(job, DAY1, tmp_path / "run", steps=8)
    for data, steps in ((DAY2, 8), (DAY1, 4)):
        with pytest.raises(InputError, match="nothing would be trained"):
            run_day(job, data, tmp_path / "run", steps=steps)


def test_export_and_init_take_any_checkpoint(job, tmp_path):
    run = tmp_path / "run"
    _, first = run_day(job, DAY1, run)
    expected = served_bytes(job, job.with_suffix(".npz"), tmp_path / "served")
    run_day(job, DAY2, run)
    (folder,) = run.glob("step-8-*")
    for path in (folder, run / "step-8", shutil.copytree(folder, tmp_path / "copied")):
        assert served_bytes(job, path, tmp_path / "served") == expected
        assert_same(train_here(job, data=DAY1, init=path, steps=0)[1], first)
    assert served_bytes(job, run, tmp_path / "served") != expected
    with pytest.raises(
        InputError, match=r"no checkpoint of step 9\.\nIt has those of the steps 8, 16"
    ):
        run_day(job, DAY2, run, resume_from=9)


def test_inspect_lists_each_runs_data_and_metrics(job, tmp_path):
    run = tmp_path / "run"
    result, _ = run_day(job, DAY1, run, eval_data=HELD_OUT)
    (entry,) = ampify("inspect", run, "--json").json["checkpoints"]
    assert (entry["step"], entry["data"], entry["resumed"]) == (8, [DAY1], True)
    assert entry["eval"]["auc"] == result.eval["auc"]
    assert entry["loss"] == pytest.approx(np.mean(result.losses))
    assert f"{result.eval['auc']:.4f}" in ampify("inspect", run).out


@pytest.mark.parametrize("name", ["one process", "hashed", "sync", "federated"])
def test_a_run_below_the_gate_changes_nothing_that_is_used(name, tmp_path):
    folder, run = ads_job(name, tmp_path / "model"), tmp_path / "run"
    gate = {"eval_data": HELD_OUT, "min_auc": 0.55, "keep_checkpoints": 1}
    result, saved = run_day(folder, DAY1, run, epochs=4, **gate)
    assert result.passed
    before = served_bytes(folder, run, tmp_path / "served")
    _, expected = run_day(folder, DAY2, shutil.copytree(run, tmp_path / "clean"))
    run_day(folder, DAY1, run, steps=0)

    bad, kept = run_day(folder, flipped(tmp_path), run, epochs=8, checkpoint_every=6, **gate)
    assert f"use the checkpoint of step {len(result.losses)}" in bad.failures[0]
    assert_same(kept, saved)
    assert [status for _, status in history(run)] == ["finished", "rejected"]
    assert served_bytes(folder, run, tmp_path / "served") == before
    assert_same(run_day(folder, DAY2, run)[1], expected)


def test_state_that_the_gate_has_not_judged_is_resumed_and_not_exported(job, tmp_path):
    run, gate = tmp_path / "run", {"eval_data": HELD_OUT, "min_auc": 0.55}
    run_day(job, DAY1, run, epochs=4, **gate)
    before = served_bytes(job, run, tmp_path / "served")

    (tmp_path / "failing.py").write_text("def batches(rank, trainers):\n    raise OSError\n")
    unjudged = {"epochs": 8, **gate, "eval_data": f"{tmp_path / 'failing.py'}:batches"}
    with pytest.raises(InputError, match="OSError"):
        run_day(job, flipped(tmp_path), run, **unjudged)
    assert history(run)[-1] == (96, "awaiting --min-auc")
    assert served_bytes(job, run, tmp_path / "served") == before

    result, _ = run_day(job, flipped(tmp_path), run, epochs=8, **gate)
    assert (result.first_step, result.passed) == (96, False)
    assert history(run) == [(32, "finished"), (96, "rejected")]


def test_a_first_run_below_the_gate_exits_1_and_can_start_again(job, tmp_path):
    run, flags = tmp_path / "run", ("--data", DAY1, "--eval-data", HELD_OUT, "--steps", 2)
    outcome = ampify("train", job, *flags, "--checkpoint", run, "--min-auc", 0.99)
    assert (outcome.code, "--min-auc is 0.99" in outcome.err) == (1, True)
    with pytest.raises(InputError, match="no checkpoint that passed --min-auc"):
        core.export(job, run, tmp_path / "served")
    assert run_day(job, DAY1, run, resume=False)[0].first_step == 0


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"servers": 2, "trainers": 1},
        {"servers": 1, "trainers": 1, "mode": "geo"},
        {"servers": 1, "trainers": 1, "cache_rows": 50},
        {"servers": 1, "trainers": 1, "mode": "federated"},
    ],
    ids=["one process", "sync", "geo", "cache", "federated"],
)
def test_a_resumed_job_takes_the_programs_rate_and_schedule(layout, format, tmp_path):
    def folder(name, **rates):
        return laid_out(
            "ctr", format, tmp_path / name, **{"servers": 0, "trainers": 1} | layout, **rates
        )

    run = tmp_path / "run"
    _, start = train_here(folder("first", learning_rate=0.1), steps=2, checkpoint=run)

    def moved(name, **rates):
        own = shutil.copytree(run, tmp_path / f"{name}_run")
        return distance(
            train_here(folder(name, **rates), steps=3, checkpoint=own, resume=True)[1], start
        )

    fast = moved("fast", learning_rate=0.1)
    assert moved("slow", learning_rate=0.001) == pytest.approx(fast / 100, rel=0.01)
    halving = {"learning_rate": 0.1, "lr_schedule": "exponential:gamma=0.5"}
    assert moved("scheduled", **halving) == pytest.approx(fast / 4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "run", "resume": True, "init": "w.npz"}, "--init starts a new job"),
        ({"checkpoint": "run", "resume_from": 0, "init": "w.npz"}, "--init starts a new job"),
        ({"resume_from": 0}, "--resume-from needs --checkpoint"),
        ({"checkpoint_every": 5}, "--checkpoint-every needs --checkpoint"),
        ({"keep_checkpoints": 5}, "--keep-checkpoints needs --checkpoint"),
        ({"min_auc": 0}, "--min-auc needs --eval-data"),
        ({"grow": True}, "--grow needs --init"),
        ({"client": 0}, "nothing is saved"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        check_combinations(TRAIN, TrainOptions.of(**options))
