import numpy as np

from ampify.core.formats.programs import read_program

from support.splitting import split, train_here
from support.training import Run, convert_fixture, size


def test_a_reader_a_sparse_embedding_and_a_windowless_auc_train(tmp_path):
    report = convert_fixture("data_loader", "desc", tmp_path).report
    assert [feed["name"] for feed in report["feeds"]] == ["ids", "dense", "label"]
    assert "feed ids, dense, label by name" in report["notes"][0]
    assert "read" not in {op.type for op in read_program(tmp_path / "main.pdmodel").walk()}
    run = Run(tmp_path, "data_loader")
    run.steps(3)
    assert size({"table": run.moved()["embedding.weight"]}) > 0
    counts = [array for _, array in run.trainer.state() if array.shape == (1, 16)]
    assert sum(array.sum() for array in counts) == 2 * 3 * 64


def test_they_train_in_a_split_too(tmp_path):
    split("data_loader", "desc", tmp_path / "split", level="O1")
    result, _ = train_here(tmp_path / "split", steps=60)
    assert np.mean(result.losses[-10:]) < np.mean(result.losses[:10])
