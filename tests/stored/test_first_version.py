"""What the first release wrote still opens, whole."""

import json
import shutil

import pytest

from ampify import core

from support.paths import SAMPLES, STORED, training_programs
from support.splitting import DATA, train_here

ORIGINALS = {
    "inference": SAMPLES / "cnn" / "desc",
    "training": training_programs("momentum_sparse", "desc")[0],
    "split": training_programs("momentum_sparse", "desc")[0],
    "fleet": training_programs("ctr", "desc")[0],
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "1", tmp_path / "stored")


def read(path):
    return json.loads(path.read_text())


def keys(node, prefix=""):
    """The path of every key in a JSON document."""
    if isinstance(node, list):
        return set().union(*(keys(item, prefix) for item in node))
    if not isinstance(node, dict):
        return set()
    return set().union(*({prefix + k} | keys(v, f"{prefix}{k}.") for k, v in node.items()))


@pytest.mark.parametrize("kind", ORIGINALS)
def test_a_report_gives_inspect_its_reasons(kind, stored):
    old, inspected = read(stored / kind / "report.json"), core.inspect(stored / kind)
    assert inspected.passed
    assert inspected.report["warnings"] == []
    assert [op["reason"] for op in inspected.report["ops"]] == [op["reason"] for op in old["ops"]]
    assert old.get("split", {}).items() <= inspected.report.get("split", {}).items()


@pytest.mark.parametrize("kind", ORIGINALS)
def test_a_config_means_the_same_and_no_key_of_the_report_is_gone(kind, stored):
    folder, old = stored / kind, read(stored / kind / "report.json")
    core.convert(ORIGINALS[kind], folder, config=folder / "ampify.toml", force=True)
    new = read(folder / "report.json")
    assert {name: new["options"][name] for name in old["options"]} == old["options"]
    assert keys(old) <= keys(new)


def test_a_checkpoint_of_one_process_resumes(stored):
    settings = {"checkpoint": stored / "training_checkpoint", "resume": True, "steps": 6}
    result = core.train(stored / "training", data=str(DATA), **settings)
    assert result.losses == pytest.approx(read(stored / "next_losses.json")["training"], rel=1e-3)


def test_a_cluster_resumes_from_its_checkpoint(stored):
    settings = {"checkpoint": stored / "split_checkpoint", "resume": True, "steps": 6}
    result, _ = train_here(stored / "split", **settings)
    assert result.losses == pytest.approx(read(stored / "next_losses.json")["split"], rel=1e-3)
