import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

from ampify.core.data import epoch_schedule, epochs
from ampify.core.data.readers import text
from ampify.core.data.schema import Schema
from ampify.core.data.sources import Files
from ampify.core.errors import InputError
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

from support.data_files import COUNT, FORMATS, ids, opened, uneven_files, write_samples

pytestmark = pytest.mark.usefixtures("small_pieces")


def test_folders_and_globs_leave_out_hidden_files_and_markers(tmp_path):
    uneven_files(tmp_path / "day")
    (tmp_path / "day" / "_temporary").mkdir()
    for name in ("_SUCCESS", ".p-1.crc", "_temporary/p-3", "p-4._COPYING_", "p-5.tmp", "p-6.part"):
        (tmp_path / "day" / name).write_text("junk")
    (tmp_path / "day" / "p-0").touch()
    for pattern in ("", "day", "day/*", "**", "d*/p-*"):
        assert ids(opened(tmp_path / pattern).batches()) == list(range(COUNT))
    from_shell = opened(*sorted((tmp_path / "day").glob("[!.]*")))
    assert sorted(ids(from_shell.batches())) == list(range(COUNT))
    assert "p-4._COPYING_ was left out" in from_shell.warnings[0]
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
    assert len(list(opened(tmp_path, size=100).batches(steps=7))) == 7
    assert len(list(opened(tmp_path, size=100, epochs=2).batches(steps=7))) == 6
    assert ids(opened(tmp_path, size=100).batches(steps=3)) == list(range(COUNT))


def test_a_fixed_batch_size_leaves_out_the_short_batch(tmp_path):
    uneven_files(tmp_path)
    data = opened(tmp_path, size=100, feed=Value(Cell("id"), "int64", (100, 1)))
    assert (ids(data.batches()), len(data.warnings)) == (list(range(200)), 1)
    assert not list(
        opened(tmp_path, size=300, feed=Value(Cell("id"), "int64", (300, 1))).batches(steps=5)
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_on_small_data_a_step_of_all_trainers_is_the_batch_of_one(shuffle, tmp_path, monkeypatch):
    monkeypatch.setattr(epoch_schedule, "_SMALL_BYTES", 10**6)
    uneven_files(tmp_path)
    shares = [opened(tmp_path, size=4, shuffle=shuffle).batches(rank, 3) for rank in range(3)]
    whole = opened(tmp_path, size=12, shuffle=shuffle).batches()
    assert [ids(step) for step in zip(*shares, strict=False)] == [ids([batch]) for batch in whole][
        :19
    ]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("format", "names"),
    [("csv", ["one"]), ("parquet", ["one"]), ("slots", [f"{n}.gz" for n in range(20)])],
)
def test_trainers_read_only_their_own_part(format, names, shuffle, tmp_path, monkeypatch):
    for name, own in zip(names, np.split(np.arange(4000), len(names)), strict=True):
        write_samples(tmp_path / name, [{"id": [n]} for n in own.tolist()], format)
    monkeypatch.setattr(epochs, "_WINDOW_BYTES", 2**14)
    monkeypatch.setattr(epochs, "_MOST_RUNS", 4)
    data, decoded = opened(tmp_path, size=10, shuffle=shuffle), []
    split, batches = text.split_lines, pq.ParquetFile.iter_batches

    def counted_lines(*arguments):
        decoded.append(len((found := split(*arguments))[0].numbers))
        return found

    def counted_rows(*arguments, **options):
        for batch in batches(*arguments, **options):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(text, "split_lines", counted_lines)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counted_rows)
    assert sorted(n for rank in range(4) for n in ids(data.batches(rank, 4))) == list(range(4000))
    assert 4000 <= sum(decoded) < 5000


@pytest.mark.parametrize(("format", "name"), [("csv", "a"), ("csv", "a.gz"), ("parquet", "a")])
@pytest.mark.parametrize("trainers", [1, 3])
def test_shuffling_undoes_the_sorting_of_many_windows(
    format, name, trainers, tmp_path, monkeypatch
):
    monkeypatch.setattr(epochs, "_WINDOW_BYTES", 2**13)
    monkeypatch.setattr(epochs, "_MOST_RUNS", 32)
    write_samples(tmp_path / name, [{"id": [n]} for n in range(3000)], format)
    data = opened(tmp_path, size=100, shuffle=True)
    for batch in (batch for rank in range(trainers) for batch in data.batches(rank, trainers)):
        assert 0.25 < np.mean(batch["id"] < 1500) < 0.75


@pytest.mark.parametrize(
    ("rows", "trainers", "sizes"),
    [(17, 1, [8, 9]), (20, 1, [8, 8, 4]), (9, 2, [9]), (19, 2, [8, 11]), (3, 1, [3]), (1, 1, [])],
)
def test_batch_norm_gets_no_batch_of_a_few_rows(rows, trainers, sizes, tmp_path):
    (tmp_path / "part").write_text("id:1\n" * rows)
    schema = Schema([Value(Cell("id"), "int64", (-1, 1))], normalises_batch=True)
    data = Files([str(tmp_path)], schema, 8, ReadingOptions())
    batches = [batch for rank in range(trainers) for batch in data.batches(rank, trainers)]
    assert [len(batch["id"]) for batch in batches] == sizes
    assert len(ids(data.held_out().batches())) == rows


def test_a_file_that_changes_under_the_job_is_refused(tmp_path):
    data = opened(uneven_files(tmp_path))
    (tmp_path / "p-10").write_text("id:1\n")
    with pytest.raises(InputError, match="p-10 has changed since the job began"):
        list(data.batches())


def test_bad_lines_are_counted_over_all_trainers(tmp_path):
    (tmp_path / "part").write_text("id:1\nid:x\nid:2\nid:y\n")
    data = opened(tmp_path, size=2, max_bad_lines=1)
    readings = [data.batches(rank, 2) for rank in range(2)]
    assert list(map(ids, readings)) == [[1], [2]]
    with pytest.raises(InputError, match=r"line 4: .*\nMore than 1 "):
        data.bad_lines([reading.cursor for reading in readings])


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_times_the_data_takes_no_more_memory(shuffle, tmp_path, monkeypatch):
    def peak(lines):
        (tmp_path / "part").write_text("id:1234567\n" * lines)
        data = opened(tmp_path, size=500, shuffle=shuffle)
        tracemalloc.start()
        try:
            assert sum(len(batch["id"]) for batch in data.batches()) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(text, "_PIECE_BYTES", 2**13)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**15)
    monkeypatch.setattr(epochs, "_WINDOW_BYTES", 5000 * 40)
    assert peak(200_000) < 1.25 * peak(20_000)
