"""What the data must know of a program is still known once that program is split."""

import numpy as np
import pytest

from ampify import core

from support.built_programs import save_training
from support.splitting import train_here

LAYOUTS = {
    "one process": {},
    "sync": {"servers": 2, "trainers": 2},
    "hashed": {"servers": 1, "trainers": 2, "mode": "async", "hash_tables": "*"},
    "federated": {"servers": 1, "trainers": 2, "mode": "federated"},
    "stages": {"servers": 1, "heter": True},
    "parties": {"party": {"a": "items,user", "b": "x,y"}},
}


def build(paddle):
    def looked_up(ids, padding):
        table = paddle.create_parameter([51, 2], "float32")
        return paddle.nn.functional.embedding(ids, table, padding_idx=padding, sparse=True)

    data = paddle.static.data
    items, user = data("items", [-1, -1], "int64"), data("user", [-1, 1], "int64")
    x, y = data("x", [-1, 2]), data("y", [-1, 1])
    rows = looked_up(items, 50).sum(1) + looked_up(user.reshape([-1]), 7)
    logit = paddle.nn.Linear(2, 1)(rows + paddle.nn.BatchNorm1D(2)(x))
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logit, y)
    paddle.optimizer.SGD(0.1).minimize(loss)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_training(build, tmp_path_factory.mktemp("built") / "source")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_labels_and_batch_norm_are_respected(layout, source, tmp_path):
    def trained(line, last_label=1):
        lines = [f"y:{n % 2} x:{n} x:{n % 3} {line(n)}\n" for n in range(16)]
        (tmp_path / "day").write_text("".join([*lines, f"y:{last_label} x:1 x:1 {line(0)}\n"]))
        return train_here(model, data=str(tmp_path / "day"), batch_size=8, steps=None)[0]

    model = tmp_path / "out" / "model"
    core.convert(source, model, level="O0", **LAYOUTS[layout])
    ragged = trained(lambda n: "items:1 items:2 user:3" if n % 2 else "items:0")
    padded = trained(lambda n: "items:1 items:2 user:3" if n % 2 else "items:0 items:50 user:7")
    np.testing.assert_allclose(ragged.losses, padded.losses, rtol=1e-6)
    assert (ragged.samples, sum(ragged.details["trainer_steps"])) == (17, 2)
    with pytest.raises(core.InputError, match="line 17: y has '-1"):
        trained(lambda n: "items:1 user:3", last_label=-1)
