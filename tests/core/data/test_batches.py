import sys

import numpy as np
import pytest

from ampify.core.data.batches import open_data
from ampify.core.errors import InputError
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

IDS = Value(Cell("ids"), "int64", (-1, 1))
X = Value(Cell("x"), "float32", (-1, 2))


def table(folder, feeds, batch_size=2, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return open_data(str(folder / "data.npz"), feeds, batch_size, {"ids": 10})


def test_trainers_take_the_rows_of_one_npz_in_turn_and_once(tmp_path):
    data = table(tmp_path, [IDS], ids=np.arange(5, dtype=np.int32))
    shares = [[batch["ids"] for batch in data.batches(rank, trainers=2)] for rank in range(2)]
    assert [[ids.tolist() for ids in own] for own in shares] == [[[[0], [1]], [[4]]], [[[2], [3]]]]
    assert shares[0][0].dtype == np.int64
    assert data.steps_left(trainers=1) == 3


def test_whole_floats_are_integers_and_several_arrays_fill_one_feed(tmp_path):
    np.savez(tmp_path / "data.npz", ids=[0.0, 1.0], b=[3, 4], a=[1, 2])
    options = ReadingOptions(slots="a=x,b=x")
    [batch] = open_data(str(tmp_path / "data.npz"), [IDS, X], 2, options=options).batches()
    assert (batch["ids"].tolist(), batch["x"].tolist()) == ([[0], [1]], [[1, 3], [2, 4]])


def test_a_row_of_a_lod_feed_is_a_sequence(tmp_path):
    data = table(tmp_path, [IDS], **{"ids": np.arange(6), "ids.lod": [0, 1, 3, 6]})
    ids = list(data.batches())[1]["ids"]
    assert (ids.values.ravel().tolist(), ids.offsets) == ([3, 4, 5], ((0, 3),))


def test_a_row_of_a_nested_feed_is_a_sequence_of_sequences(tmp_path):
    offsets = {"ids.lod": [0, 1, 2, 4], "ids.lod.1": [0, 1, 3, 3, 6]}
    ids = list(table(tmp_path, [IDS], ids=np.arange(6), **offsets).batches())[1]["ids"]
    assert (ids.values.ravel().tolist(), ids.offsets) == ([3, 4, 5], ((0, 2), (0, 0, 3)))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"id": [1], "x": [[1, 2]]}, "lacks the feed ids.\nDid you mean id"),
        ({"ids": [1.5], "x": [[1, 2]]}, "holds ids as float64.\nThe model expects ids: int64"),
        ({"ids": [1], "x": [[1, 2, 3]]}, r"shape \[1, 3\].\n.* x: float32 \[-1, 2\]"),
        ({"ids": [1, 2], "x": [[1, 2]]}, "ids has 2, x has 1"),
        ({"ids": [10], "x": [[1, 2]]}, "a table of 10 rows"),
        ({"ids": [1], "ids.lod": [0, 2], "x": [[1, 2]]}, "rise from 0 to 1"),
    ],
)
def test_data_that_does_not_fit_is_refused(arrays, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        table(tmp_path, [IDS, X], **arrays)


def test_integers_too_large_for_their_feed_are_refused(tmp_path):
    with pytest.raises(InputError, match="that int32 cannot"):
        table(tmp_path, [Value(Cell("n"), "int32", (-1,))], n=[1, 2**32 + 1])


def test_a_generator_is_given_its_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    source = "def rows(rank, trainers):\n    yield {'x': [[rank, trainers]]}\n    1 / 0"
    (tmp_path / "ranked_rows.py").write_text(source)
    batches = open_data("ranked_rows:rows", [X], 64).batches(rank=2, trainers=3)
    assert next(batches)["x"].tolist() == [[2, 3]]
    with pytest.raises(InputError, match="ranked_rows:rows raised ZeroDivisionError at line 3"):
        next(batches)
