import os
import random
import tracemalloc

import numpy as np
import pytest

from ampify.core import CheckError, InputError
from ampify.core.checkpoint.pieces import KeyedRows, Piece, write_pieces
from ampify.core.checkpoint.records import StepRecord
from ampify.core.checkpoint.run_folder import RunFolder
from ampify.core.data.position import Position

from support.splitting import latest_checkpoint

POSITION = Position(earlier_files={"day": 1})


def written(root, *roles, **options):
    def write(folder):
        for number, pieces in enumerate(roles):
            write_pieces(folder / f"role-{number}.npz", pieces)

    RunFolder(root).write(StepRecord(3, 3, data=POSITION.to_json()), write, **options)
    return latest_checkpoint(root)


def cuts(height, count, is_striped):
    edges = [height * n // count for n in range(count + 1)]
    return [slice(n, None, count) if is_striped else slice(*edges[n : n + 2]) for n in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_of_a_tensor_is_read_from_any_other(seed, tmp_path):
    rng = np.random.default_rng(seed)
    whole = rng.random(rng.integers(1, 20, rng.integers(1, 4)), np.float32)
    old, new = (cuts(len(whole), rng.integers(1, 7), rng.random() < 0.5) for _ in "ab")
    checkpoint = written(tmp_path, *([Piece("w", whole[r], len(whole), r)] for r in old))
    for rows in new:
        checkpoint.fill("w", out := np.empty_like(whole[rows]), rows)
        np.testing.assert_equal(out, whole[rows])
    assert (checkpoint.step, checkpoint.position) == (3, POSITION)


def test_a_shard_is_read_from_a_whole_table_in_little_memory(tmp_path):
    table = np.arange(2**24, dtype=np.float32).reshape(-1, 16)
    checkpoint, shard = written(tmp_path, [Piece("w", table)]), np.empty_like(table[1::4])
    tracemalloc.start()
    checkpoint.fill("w", shard, slice(1, None, 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4
    assert np.array_equal(shard, table[1::4])


def test_a_trainer_gets_its_own_copy_or_the_mean_but_never_anothers_private_one(tmp_path):
    def own(rank):
        values = np.full(2, rank + 1.0)
        return [Piece("mean", values, trainer=rank), Piece("w", values, trainer=rank, private=True)]

    checkpoint = written(tmp_path, own(0), own(1))
    assert [checkpoint.whole("mean", rank)[0] for rank in (0, 1, 2, None)] == [1, 2, 1.5, 1.5]
    assert [checkpoint.has("w", rank) for rank in (0, 1, 2, None)] == [True, True, False, False]
    assert checkpoint.whole("w", 1)[0] == 2


def test_keyed_rows_come_back_as_they_were_written(tmp_path):
    keys = np.array([-(2**63), 5, 2**63 - 1])
    chunks = [KeyedRows("t", keys + n, {"t": np.full((3, 2), n), "show": keys}) for n in range(3)]
    checkpoint = written(tmp_path, chunks[:2], chunks[2:])
    np.testing.assert_equal(list(checkpoint.keyed("t")), chunks)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_state_that_is_not_finite_replaces_nothing(bad, tmp_path):
    mask = Piece("mask", np.array([-np.inf]))
    written(tmp_path, [Piece("w", np.ones(2)), mask], constants={"mask"})
    with pytest.raises(CheckError, match="after step 3, w is not finite"):
        written(tmp_path, [Piece("w", np.array([1, bad])), mask], constants={"mask"})
    assert latest_checkpoint(tmp_path).whole("w").tolist() == [1, 1]
    assert len(list(tmp_path.glob("step-*"))) == 1


def test_a_lacking_piece_is_named(tmp_path):
    checkpoint = written(tmp_path, [Piece("w", np.ones(2), 4, slice(0, None, 2))])
    with pytest.raises(InputError, match="lacks row 1 of w"):
        checkpoint.whole("w")


def test_a_damaged_checkpoint_is_read_or_refused(tmp_path):
    halves = [Piece("w", np.ones((2, 3)), 4, slice(n, None, 2)) for n in range(2)]
    written(tmp_path, halves, [KeyedRows("t", np.arange(2), {"t": np.ones((2, 3))})])
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.*"))}
    rng, refused = random.Random(0), 0
    for _ in range(int(os.environ.get("AMPIFY_FUZZ_EXAMPLES", 200))):
        path = rng.choice(list(files))
        at, junk = (
            rng.randrange(len(files[path])),
            [b"", b"0", b"-", b"9" * 18, b"\xff", b"/", b"["],
        )
        path.write_bytes(files[path][:at] + rng.choice(junk) + files[path][at + 1 :])
        try:
            checkpoint = latest_checkpoint(tmp_path)
            checkpoint.fill("w", np.empty((4, 3)))
            list(checkpoint.keyed("t"))
        except InputError:
            refused += 1
        path.write_bytes(files[path])
    assert refused
