"""Deltas apply only to the state that they follow."""

import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.checkpoint.lineage import ORIGIN

from support.command import ampify
from support.daily_jobs import ADS, DAY1, DAY2, HELD_OUT, JOBS, ads_job, run_day, served_bytes
from support.paths import STORED
from support.splitting import equal, load, train_here


@pytest.fixture(scope="module", params=["hashed", "cache"])
def days(request, tmp_path_factory):
    """A base, a delta for each of two more days, and the base of a job with another seed."""
    root = tmp_path_factory.mktemp("days")
    folder, suffix = ads_job(request.param, root / "model"), {"hashed": ".npz"}.get(request.param)
    files = {name: root / f"{name}{suffix or '.pdparams'}" for name in ("d2", "d3")}
    for name, seed in (("other", 1), ("base", 0)):
        run_day(folder, DAY1, root / f"{name}_run", seed=seed)
        files[name] = shutil.copy(folder.with_suffix(".npz"), root / f"{name}.npz")
    run_day(folder, DAY2, root / "base_run", save_delta=files["d2"])
    files["full2"] = shutil.copy(folder.with_suffix(".npz"), root / "full2.npz")
    run_day(folder, HELD_OUT, root / "base_run", save_delta=files["d3"])
    return folder, files | {"run": root / "base_run", "day1": root / "base_run" / "step-8"}


@pytest.mark.parametrize("chain", ["base d2 d3", "full2 d3", "day1 d2 d3"])
def test_a_whole_chain_gives_the_checkpoints_model(chain, days, tmp_path):
    folder, files = days
    params = [files[name] for name in chain.split()]
    assert served_bytes(folder, params, tmp_path / "a") == served_bytes(
        folder, files["run"], tmp_path / "b"
    )


@pytest.mark.parametrize(
    "chain", ["base d3", "base d3 d2", "base d2 d2", "other d2", "d2", "d2 base"]
)
def test_a_gap_another_order_or_another_base_is_refused(chain, days, tmp_path):
    folder, files = days
    params = [files[name] for name in chain.split()]
    with pytest.raises(InputError, match="every delta that was saved after it"):
        core.export(folder, params, tmp_path / "served")
    with pytest.raises(InputError, match="every delta that was saved after it"):
        train_here(folder, data=DAY1, init=params, steps=0)


def test_a_delta_follows_a_merged_file_and_the_files_that_its_job_started_from(days, tmp_path):
    folder, files = days
    train_here(folder, data=DAY1, init=[files["base"], files["d2"]], steps=0)
    merged = shutil.copy(folder.with_suffix(".npz"), tmp_path / "merged.npz")
    core.export(folder, [merged, files["d3"]], tmp_path / "served")
    train_here(folder, data=DAY1, init=merged, steps=1, save_delta=tmp_path / "next.npz")
    core.export(folder, [files["base"], files["d2"], tmp_path / "next.npz"], tmp_path / "next")


def test_a_new_delta_follows_the_files_of_the_last_release(tmp_path):
    jobs = shutil.copytree(STORED / "2" / "jobs", tmp_path / "jobs")
    folder, run, old = (
        jobs / "hashed",
        jobs / "hashed_checkpoint",
        [jobs / "base.npz", jobs / "delta.npz"],
    )
    run_day(folder, DAY2, run, save_delta=(delta := tmp_path / "new.npz"))
    assert served_bytes(folder, [*old, delta], tmp_path / "a") == served_bytes(
        folder, run, tmp_path / "b"
    )


def test_a_delta_of_the_last_release_needs_its_base(tmp_path):
    jobs = shutil.copytree(STORED / "2" / "jobs", tmp_path / "jobs")
    folder, delta, saved = jobs / "hashed", jobs / "delta.npz", tmp_path / "saved.npz"
    for command in (
        ["train", folder, "--data", DAY1, "--init", delta, "--save", saved],
        ["export", folder, "--params", delta, "-o", tmp_path / "served"],
        ["verify", ADS / "pir", folder, "--init", delta],
    ):
        refused = ampify(*command)
        assert (refused.code, "follows no base" in " ".join(refused.err.split())) == (2, True)
    assert not saved.exists()


def test_a_first_delta_of_the_last_release_loads_on_an_empty_base(tmp_path):
    jobs = shutil.copytree(STORED / "2" / "jobs", tmp_path / "jobs")
    folder, delta = jobs / "hashed", jobs / "delta.npz"
    train_here(folder, data=DAY1, steps=0)
    empty = shutil.copy(folder.with_suffix(".npz"), tmp_path / "empty.npz")
    _, merged = train_here(folder, data=DAY1, init=[empty, delta], steps=0)
    assert equal(merged, {name: load(delta)[name] for name in merged})


def test_every_layout_records_the_same_model(tmp_path):
    records = set()
    for name in JOBS.keys() - {"federated"}:
        train_here(folder := ads_job(name, tmp_path / name), data=DAY1, steps=0)
        with np.load(folder.with_suffix(".npz")) as file:
            records.add(file[ORIGIN].tobytes())
    assert len(records) == 1
