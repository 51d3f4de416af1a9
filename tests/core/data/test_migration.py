"""The positions here were written by the release that stored version 2 of checkpoints."""

import sys

import numpy as np
import pytest

from ampify.core.data.batches import open_data
from ampify.core.data.data_files import files_digest
from ampify.core.data.position import Position
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

from support.data_files import ID, ids, opened


def old_position(identity, shuffle=None, **used_by_batch_size):
    deals = [
        {"batch_size": int(size[3:]), "marks": [{"epoch": 0, "samples": n} for n in used]}
        for size, used in used_by_batch_size.items()
    ]
    return Position.from_json({"identity": identity, "shuffle": shuffle, "deals": deals})


@pytest.mark.parametrize(
    ("seed", "sums"), [(None, (338, 179109, 98194669)), (5, (338, 95261, 42100619))]
)
def test_the_samples_that_the_release_had_left_are_read(seed, sums, tmp_path):
    for name, own in {"a": range(300), "b": (), "c": range(300, 700)}.items():
        (tmp_path / name).write_bytes("".join(f"id:{n}\n" for n in own).encode())
    # The wide feed made that release shuffle 256 samples at a time.
    feeds = [ID, Value(Cell("wide"), "int64", (-1, 4095))]
    options = ReadingOptions(shuffle=bool(seed), seed=5, slots="=wide")
    identity = "c1319d6e14b4ac1d86451dcf2e5a273e"
    position = old_position(identity, seed, of_16=[160, 112], of_10=[30, 40, 20])
    left = np.array(
        ids(open_data(str(tmp_path), feeds, 8, {}, options).resumed(position).batches())
    )
    assert (len(left), left.sum(), (left**2).sum()) == sums


def test_a_lone_npz_that_had_wrapped_around_is_in_a_later_epoch(tmp_path):
    np.savez(path := tmp_path / "data.npz", id=np.arange(20))
    for position in (old_position(files_digest([path]), of_8=[24, 24]), Position.after_steps(3, 2)):
        assert ids(opened(path).resumed(position).batches(steps=2)) == list(range(8, 20))
        assert not ids(opened(path).resumed(position).batches())


def test_other_files_begin_afresh(tmp_path):
    (tmp_path / "part").write_text("id:1\nid:2\n")
    assert ids(opened(tmp_path).resumed(old_position("other", of_8=[1])).batches()) == [1, 2]


def test_a_client_and_a_generator_go_on(tmp_path, monkeypatch):
    (path := tmp_path / "0").write_text("id:1\nid:2\nid:3\n")
    marks = [{"epoch": 0, "samples": 2, "identity": files_digest([path])}]
    stored = {"identity": "{client}", "shuffle": None, "deals": [{"batch_size": 2, "marks": marks}]}
    assert ids(opened(tmp_path / "{client}").resumed(Position.from_json(stored)).batches()) == [3]
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "old.py").write_text("def rows(*_): return ({'id': [n]} for n in range(4))")
    name = f"{tmp_path}/old.py:rows"
    assert ids(opened(name).resumed(old_position(name, of_8=[3])).batches()) == [3]
