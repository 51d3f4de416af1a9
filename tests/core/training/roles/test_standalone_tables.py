"""The faster form in which one process runs a program, against the program as it was written."""

from itertools import islice

import numpy as np
import pytest

from ampify import core
from ampify.core.data.batches import needed_feeds, open_data
from ampify.core.training.model_files import load_model
from ampify.core.training.roles.standalone import StandaloneTrainer

from support.built_programs import save_training
from support.splitting import DATA, distance, laid_out


def trained_both_ways(folder, batches):
    """The state after the batches, fast and as written, and the fast trainer."""
    fast, plain = (StandaloneTrainer(load_model(folder), keeps_gradients=k) for k in (False, True))
    fast.start({}, seed=1)
    plain.start(start := dict(fast.state()))
    for batch in batches:
        assert fast.step(batch).loss == pytest.approx(plain.step(batch).loss, rel=1e-5)
    found, expected = dict(fast.state()), dict(plain.state())
    assert distance(found, expected) < 1e-5 * distance(start, expected)
    return fast


@pytest.mark.parametrize("name", ["adam_lazy", "sgd_sparse_clip"])
def test_the_fixtures_end_on_the_same_state(name, format, tmp_path):
    folder = laid_out(name, format, tmp_path, 0, 1)
    data = open_data(str(DATA), needed_feeds(load_model(folder).main), 32)
    fast = trained_both_ways(folder, islice(data.batches(), 8))
    # PIR saves a dense gradient for SGD.
    assert ("embedding.weight" in fast.tables) == ((name, format) != ("sgd_sparse_clip", "pir"))


@pytest.mark.parametrize("padding", [None, 3])
def test_slots_of_one_table_become_one_lookup_and_spare_the_rows_they_lack(padding, tmp_path):
    def build(paddle):
        table = paddle.nn.Embedding(12, 4, padding_idx=padding, sparse=True)
        slots = [table(paddle.static.data(name, [-1, 1], "int64")) for name in "abc"]
        features = paddle.concat([rows.reshape([-1, 4]) for rows in slots], 1)
        loss = paddle.square(paddle.nn.Linear(12, 1)(features) - 1).mean()
        paddle.optimizer.Adam(0.1, lazy_mode=True).minimize(loss)

    core.convert(save_training(build, tmp_path / "saved"), tmp_path / "model", level="O0")
    random = np.random.default_rng(0)
    batches = [{name: random.integers(0, 12, (2, 1)) for name in "abc"} for _ in range(12)]
    fast = trained_both_ways(tmp_path / "model", batches)
    if padding is None:
        assert [op.kind for op in fast.model.main.body.ops].count("embedding") == 1
