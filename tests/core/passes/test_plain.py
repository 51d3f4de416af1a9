import numpy as np

from ampify import core
from ampify.core.formats.programs import read_program

from support.built_programs import save_training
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


def test_a_pir_program_may_cast_its_auc(tmp_path):
    def build(paddle):
        scores = paddle.nn.functional.softmax(
            paddle.nn.Linear(1, 2)(paddle.static.data("x", [-1, 1]))
        )
        label = paddle.static.data("y", [-1, 1], "int64")
        paddle.static.auc(scores, label)[0].astype("float32")
        paddle.optimizer.SGD(0.1).minimize(scores[:, 0].mean())

    model = core.convert(save_training(build, tmp_path / "model"), tmp_path / "out").output
    np.savez(tmp_path / "data.npz", x=[[0.0], [1.0]], y=[[0], [1]])
    assert train_here(model, data=tmp_path / "data.npz", batch_size=2, steps=1)[0].passed
