import pickle
import random
import shutil
import tracemalloc
from itertools import islice

import msgspec
import numpy as np
import pytest

from ampify.core.data import sources, stream
from ampify.core.data.batches import open_data
from ampify.core.data.position import Position
from ampify.core.data.reading_options import ReadingOptions
from ampify.core.errors import InputError
from ampify.core.ir.model import Cell, Value

from support.data_files import FORMATS, write_samples

ID = Value(Cell("id"), "int64", (-1, 1))
COUNT = 230


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(sources, "_BUFFER_VALUES", 1)
    monkeypatch.setattr(sources, "_LEAST_BUFFER", 50)


def uneven_files(folder, format="slots"):
    for name, ids in {"p-1": range(3), "p-2.gz": range(3, 200), "p-10": range(200, COUNT)}.items():
        if format == "npz":
            np.savez(folder / f"{name}.npz", id=np.array(ids))
        else:
            write_samples(folder / name, [{"id": [n]} for n in ids], format)
    return folder


def opened(data, batch_size=8, feed=ID, **options):
    source = open_data(str(data), [feed], batch_size, options=ReadingOptions(**options))
    return pickle.loads(pickle.dumps(source))


def ids(batches):
    return [n for batch in batches for n in batch["id"].ravel().tolist()]


def test_folders_and_globs_leave_out_hidden_files_and_markers(tmp_path):
    uneven_files(tmp_path / "day")
    (tmp_path / "day" / "_temporary").mkdir()
    for name in ("_SUCCESS", ".p-1.crc", "_temporary/p-3"):
        (tmp_path / "day" / name).write_text("junk")
    (tmp_path / "day" / "p-0").touch()
    for pattern in ("", "day", "day/*", "**", "d*/p-*"):
        assert ids(opened(tmp_path / pattern).batches()) == list(range(COUNT))
    with pytest.raises(InputError, match="holds no data file"):
        opened(tmp_path / "night*")


@pytest.mark.parametrize("format", [*FORMATS, "npz"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_trainers_use_each_sample_once_an_epoch(format, shuffle, tmp_path):
    data = opened(uneven_files(tmp_path, format), epochs=2, shuffle=shuffle)
    shares = [list(data.batches(rank, 5)) for rank in range(5)]
    assert sorted(n for share in shares for n in ids(share)) == sorted([*range(COUNT)] * 2)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_the_order_follows_from_the_seed_and_the_epoch(tmp_path):
    def order(seed):
        return ids(opened(tmp_path, epochs=2, shuffle=True, seed=seed).batches())

    uneven_files(tmp_path)
    assert order(1) == order(1) != order(2)
    assert order(1)[:COUNT] != order(1)[COUNT:]
    assert np.mean(np.diff(order(1)) == 1) < 0.2


def test_steps_go_round_the_data_unless_the_epochs_end_first(tmp_path):
    uneven_files(tmp_path)
    assert len(list(opened(tmp_path, 100).batches(steps=7))) == 7
    assert len(list(opened(tmp_path, 100, epochs=2).batches(steps=7))) == 6
    assert ids(opened(tmp_path, 100).batches(start=2, steps=3)) == list(range(200, COUNT))


def test_a_fixed_batch_size_leaves_out_the_short_batch(tmp_path):
    uneven_files(tmp_path)
    data = opened(tmp_path, 100, Value(Cell("id"), "int64", (100, 1)))
    assert (ids(data.batches()), len(data.warnings)) == (list(range(200)), 1)
    assert not list(opened(tmp_path, 300, Value(Cell("id"), "int64", (300, 1))).batches(steps=5))


@pytest.mark.parametrize("seed", range(12))
def test_uneven_trainers_resume_under_other_layouts_and_miss_nothing(seed, tmp_path):
    uneven_files(tmp_path)
    (tmp_path / "p-5").write_text("id:x\nid:y\n")
    chance, position, used = random.Random(seed), Position(), []
    for is_last in (False, False, False, False, True):
        size, trainers = chance.choice([(8, 2), (8, 2), (5, 3), (16, 1)])
        data = opened(tmp_path, size, epochs=2, shuffle=seed % 2 == 1, max_bad_lines=2)
        data = data.resumed(position)
        readings = [data.batches(rank, trainers) for rank in range(trainers)]
        for reading in readings:
            used += ids(islice(reading, None if is_last else chance.randrange(18)))
        kept = msgspec.json.encode(data.position([reading.mark for reading in readings]))
        position = msgspec.json.decode(kept, type=Position)
    assert sorted(used) == sorted([*range(COUNT)] * 2)
    assert position.bad_lines == 2


@pytest.mark.parametrize("name", ["", "p-2.gz.npz"])
def test_the_same_data_goes_on_wherever_it_lies_and_other_data_starts_afresh(name, tmp_path):
    (tmp_path / "a").mkdir()
    first = opened(uneven_files(tmp_path / "a", "npz") / name)
    whole, reading = ids(first.batches()), first.batches(steps=3)
    begun, position = ids(reading), first.position([reading.mark])
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b") / name
    assert begun + ids(opened(moved).resumed(position).batches()) == whole
    np.savez(tmp_path / "b" / "p-2.gz.npz", id=np.arange(3, 200) + 1)
    assert ids(opened(moved).resumed(position).batches()) == ids(opened(moved).batches())


def test_an_epoch_cannot_go_on_in_another_order(tmp_path):
    data = opened(uneven_files(tmp_path), shuffle=True, seed=3)
    next(reading := data.batches())
    with pytest.raises(InputError, match="Resume with --shuffle --seed 3"):
        opened(tmp_path).resumed(data.position([reading.mark]))
    list(reading)
    second = opened(tmp_path, epochs=2).resumed(data.position([reading.mark]))
    assert ids(second.batches()) == list(range(COUNT))


def test_bad_lines_are_counted_over_all_trainers(tmp_path):
    (tmp_path / "part").write_text("id:1\nid:x\nid:2\nid:y\n")
    data = opened(tmp_path, 2, max_bad_lines=1)
    readings = [data.batches(rank, 2) for rank in range(2)]
    assert list(map(ids, readings)) == [[1], [2]]
    with pytest.raises(InputError, match=r"line 4: .*\nMore than 1 "):
        data.bad_lines([reading.mark for reading in readings])


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_times_the_data_takes_no_more_memory(shuffle, tmp_path, monkeypatch):
    def peak(lines):
        (tmp_path / "part").write_text("id:1234567\n" * lines)
        data = opened(tmp_path, 500, shuffle=shuffle)
        tracemalloc.start()
        try:
            assert sum(len(batch["id"]) for batch in data.batches()) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(stream, "_BLOCK_BYTES", 2**15)
    monkeypatch.setattr(sources, "_LEAST_BUFFER", 5000)
    assert peak(200_000) < 1.25 * peak(20_000)
