"""Each kind of training job, with its checkpoint, as the second release wrote it."""

import json
import shutil

import numpy as np
import pytest

from ampify import core

from support.hash_tables import converted, one_pass
from support.paths import SAMPLES, STORED, SUFFIX
from support.splitting import load, train_here

JOBS = {"hashed": "pir", "cached": "desc", "stages": "pir", "parties": "desc", "federated": "desc"}
DATA = str(SAMPLES / "ads" / "day1")


@pytest.fixture
def jobs(tmp_path):
    return shutil.copytree(STORED / "2" / "jobs", tmp_path / "jobs")


@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_to_the_same_losses_and_exports(name, jobs, tmp_path):
    run, expected = jobs / f"{name}_checkpoint", json.loads((jobs / "next_losses.json").read_text())
    assert core.export(jobs / name, run, tmp_path / "served").report["passed"]
    result, _ = train_here(jobs / name, data=DATA, checkpoint=run, resume=True, steps=6)
    assert result.losses == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.parametrize("name", JOBS)
def test_its_config_and_its_report_mean_the_same(name, jobs):
    folder, old = jobs / name, json.loads((jobs / name / "report.json").read_text())
    inspected = core.inspect(folder).report
    assert inspected["warnings"] == []
    assert old.get("split", {}).items() <= inspected.get("split", {}).items()
    original = SAMPLES / "ads" / JOBS[name] / f"main{SUFFIX[JOBS[name]]}"
    new = core.convert(original, folder, config=folder / "ampify.toml", force=True).report
    assert old["options"].items() <= json.loads(json.dumps(new["options"])).items()


def test_a_save_and_its_delta_equal_the_checkpoint(jobs, tmp_path):
    given = {"files": [jobs / "base.npz", jobs / "delta.npz"], "run": jobs / "hashed_checkpoint"}
    for name, params in given.items():
        core.export(jobs / "hashed", params, tmp_path / name)
    first, second = ((tmp_path / name / "inference.pdiparams").read_bytes() for name in given)
    assert first == second


def test_a_table_that_was_one_whole_array_goes_on_under_keys(tmp_path):
    stored = shutil.copytree(STORED / "2" / "array_table", tmp_path / "stored")
    folder, data, run = (
        converted("count", tmp_path / "out"),
        stored / "data.npz",
        stored / "checkpoint",
    )
    served = []
    for params in (stored / "saved.npz", run):
        core.export(folder, params, stored / "served", force=True)
        served.append((stored / "served" / "inference.pdiparams").read_bytes())
    assert served[0] == served[1]

    _, got = one_pass(folder, data, checkpoint=run, resume=True)
    whole = np.zeros((64, 3), "float32")
    whole[got["table.keys"]] = got["table"]
    np.testing.assert_allclose(whole, load(stored / "resumed.npz")["table"], rtol=1e-5)


def test_a_saved_file_still_names_its_client(jobs, tmp_path):
    params = STORED / "2" / "client_1.npz"
    assert core.export(jobs / "federated", params, tmp_path / "served").report["client"] == 1
