"""One trainer's batches from files of any size, parsed a block ahead of the steps."""

import pickle
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import IO, TypeVar

import numpy as np

from ..errors import InputError, RunError
from ..formats.tensors import Array
from .epoch_schedule import EpochSchedule
from .epochs import Epoch, Shuffle
from .position import Cursor, Tracked
from .ranges import Ranges
from .readers import Block, DataFile, is_text_among_ids
from .samples import Samples, offsets_of

_T = TypeVar("_T")


def too_many_bad_lines(last: str, allowed: int) -> InputError:
    if not allowed and is_text_among_ids(last):
        remedy = "Only if the ids are numbers, mend the line or skip it with --max-bad-lines N."
        return InputError(f"{last}.", remedy)
    if not allowed:
        return InputError(f"{last}.", "Mend it, or skip such lines with --max-bad-lines N.")
    remedy = f"More than {allowed:,} lines are bad. Mend them, or raise --max-bad-lines."
    return InputError(f"{last}.", remedy)


@dataclass(frozen=True)
class _Chunk:
    """Good samples, in the order of their use. `counts` has the cursor's samples after each."""

    samples: Samples | None = None
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # The same count for each bad line, with its place and cause.
    bad: Sequence[tuple[int, str]] = ()
    ends_epoch: bool = False

    @staticmethod
    def of(block: Block, rows: Array, counts: Array) -> "_Chunk":
        """Of those rows of the block, in that order."""
        is_bad = np.isin(rows, list(block.faults)) if block.faults else np.zeros(len(rows), bool)
        causes = map(block.faults.__getitem__, rows[is_bad].tolist())
        bad, good = list(zip(counts[is_bad].tolist(), causes, strict=True)), rows[~is_bad]
        is_whole = np.array_equal(good, np.arange(len(block.numbers)))
        return _Chunk(block.samples if is_whole else block.samples.take(good), counts[~is_bad], bad)


class _Queue:
    """Samples that wait for their batch. Only a batch that spans two chunks is a copy."""

    def __init__(self) -> None:
        self._parts: deque[tuple[Samples, int]] = deque()
        # How many samples of the first part are gone.
        self._start = 0

    def add(self, samples: Samples, count: int) -> None:
        self._parts.append((samples, count))

    def pop(self, count: int) -> Samples:
        taken = []
        while count:
            samples, rows = self._parts[0]
            stop = min(self._start + count, rows)
            taken.append(samples.slice(self._start, stop))
            count -= stop - self._start
            self._start = stop if stop < rows else 0
            if stop == rows:
                self._parts.popleft()
        return Samples.joined(taken)


class Stream:
    """Goes through the epochs of a schedule up to the number `epochs`, or with None without end."""

    def __init__(
        self, schedule: EpochSchedule, rank: int, epochs: int | None, max_bad_lines: int
    ) -> None:
        self._schedule, self._rank, self._epochs = schedule, rank, epochs
        self._max_bad_lines = max_bad_lines
        self._cursor = Cursor()
        # The bad lines that are parsed, but not yet reached.
        self._bad: deque[tuple[int, str]] = deque()

    def batches(self) -> Tracked:
        schedule = self._schedule
        held = _Queue()
        counts = np.empty(0, np.int64)
        last_filled = len(schedule.uneven)
        for chunk in _ahead(self._chunks()):
            if chunk.samples:
                held.add(chunk.samples, len(chunk.counts))
                counts = np.concatenate([counts, chunk.counts])
            # Every epoch meets the same bad lines, so only the first counts them.
            if schedule.number(self._cursor.epochs) == 0:
                self._bad += chunk.bad
            edges = self._batch_edges(len(counts), chunk.ends_epoch)
            if len(edges) > 1:
                last_filled = max(last_filled, self._cursor.epochs)
                for start, stop in pairwise(edges):
                    used = int(counts[stop - 1])
                    self._pass_bad_lines(used)
                    self._cursor = replace(self._cursor, samples=used)
                    yield held.pop(stop - start).batch(), self._cursor
                counts = counts[edges[-1] :]
            if len(self._bad) > self._max_bad_lines or chunk.ends_epoch:
                self._pass_bad_lines(np.inf)
            if chunk.ends_epoch:
                held, counts = _Queue(), counts[:0]
                self._cursor = replace(self._cursor, epochs=self._cursor.epochs + 1, samples=0)
                yield None, self._cursor
                if self._epochs is None and self._cursor.epochs > last_filled + schedule.trainers:
                    return  # no epoch has a batch for this trainer

    def _batch_edges(self, samples: int, is_end: bool) -> list[int]:
        """Where to cut the samples in hand. What follows the last edge waits for more."""
        size, smallest = self._schedule.batching.size, self._schedule.batching.smallest
        if not is_end or self._schedule.batching.is_fixed:
            waiting = smallest if smallest > 1 else 0
            return list(range(0, samples - waiting + 1, size))
        if samples == 1 and smallest > 1:
            return []  # batch norm cannot take it, and there is no batch for it to join
        return [0, *range(size, samples - smallest + 1, size), samples] if samples else []

    def _pass_bad_lines(self, used: float) -> None:
        while self._bad and self._bad[0][0] <= used:
            _, line = self._bad.popleft()
            bad_lines = self._cursor.bad_lines + 1
            self._cursor = replace(self._cursor, bad_lines=bad_lines, last_bad_line=line)
            if self._schedule.start.bad_lines + bad_lines > self._max_bad_lines:
                raise too_many_bad_lines(line, self._max_bad_lines)

    def _chunks(self) -> Iterator[_Chunk]:
        for index in count():
            if self._epochs is not None and self._schedule.number(index) >= self._epochs:
                return
            epoch = self._schedule.epoch(index)
            yield from _EpochReader(epoch, self._schedule.files).chunks(self._rank)
            yield _Chunk(ends_epoch=True)


class _EpochReader:
    def __init__(self, epoch: Epoch, files: Mapping[str, DataFile]) -> None:
        self._epoch = epoch
        self._files = [files.get(key) for key in epoch.files]
        self._firsts = offsets_of(np.array(epoch.rows))

    def chunks(self, rank: int) -> Iterator[_Chunk]:
        epoch, used = self._epoch, 0
        for number, (shard, places) in enumerate(epoch.by_shard(epoch.places_left(rank))):
            if len(places) and epoch.shuffle:
                yield from self._shuffled(epoch.shuffle, number, shard, places, used)
            elif len(places):
                yield from self._in_order(shard.at(places), used)
            used += len(places)

    def _blocks(self, samples: Ranges) -> Iterator[Block]:
        """Rows that a file no longer has are left out."""
        for place in samples.parts_touched(self._firsts).tolist():
            if file := self._files[place]:
                first, rows = int(self._firsts[place]), min(file.rows, self._epoch.rows[place])
                for block in file.blocks(samples.within(first, first + rows)):
                    yield replace(block, numbers=block.numbers + first)

    def _in_order(self, samples: Ranges, used: int) -> Iterator[_Chunk]:
        for block in self._blocks(samples):
            counts = used + samples.count_below(block.numbers) + 1
            yield _Chunk.of(block, np.arange(len(counts)), counts)

    def _shuffled(
        self, shuffle: Shuffle, number: int, shard: Ranges, places: Ranges, used: int
    ) -> Iterator[_Chunk]:
        def samples_of(window: int) -> Ranges:
            return shard.at(shuffle.runs(windows[window], len(shard)))

        key = self._epoch.number, number
        windows = shuffle.windows(len(shard), *key)
        edges = offsets_of(np.array([len(shuffle.runs(starts, len(shard))) for starts in windows]))
        needed = places.parts_touched(edges).tolist()
        with ExitStack() as stack:
            spill = None
            if len(needed) > 1 and not all(file.is_seekable for file in self._files if file):
                spilled = {n: samples_of(n) for n in needed}
                spill = _Spill(stack.enter_context(tempfile.TemporaryFile()), spilled)
                for block in self._blocks(Ranges.union(spilled.values())):
                    spill.add(block)
                    yield _Chunk()  # lets a job that is told to stop do so
            for n in needed:
                window, own = samples_of(n), places.within(edges[n], edges[n + 1]).numbers()
                wanted = window.numbers()[shuffle.order(len(window), *key, n + 1)[own]]
                blocks = spill.blocks(n) if spill else self._blocks(Ranges.holding(wanted))
                yield _picked(list(blocks), wanted, used)
                used += len(own)


def _picked(blocks: list[Block], wanted: Array, used: int) -> _Chunk:
    """The samples `wanted`, in that order, as far as the blocks hold them."""
    if not blocks:
        return _Chunk()
    block = Block.joined(blocks)
    blocks.clear()
    # Numbers are looked up several times faster in rising order.
    rising, rows = np.argsort(wanted), np.empty_like(wanted)
    rows[rising] = np.searchsorted(block.numbers, wanted[rising]).clip(max=len(block.numbers) - 1)
    found = np.flatnonzero(block.numbers[rows] == wanted)
    return _Chunk.of(block, rows[found], used + found + 1)


class _Spill:
    """Sorts samples into their windows on disk, where their files can only be read through."""

    def __init__(self, file: IO[bytes], windows: Mapping[int, Ranges]) -> None:
        self._file = file
        self._offsets: defaultdict[int, list[int]] = defaultdict(list)
        starts = np.concatenate([window.starts for window in windows.values()])
        owners = np.repeat(list(windows), [len(window.starts) for window in windows.values()])
        self._starts, self._owners = np.sort(starts), owners[np.argsort(starts)]

    def add(self, block: Block) -> None:
        owners = self._owners[np.searchsorted(self._starts, block.numbers, "right") - 1]
        try:
            for window in np.unique(owners).tolist():
                self._offsets[window].append(self._file.tell())
                pickle.dump(block.take(np.flatnonzero(owners == window)), self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"--shuffle cannot write to {tempfile.gettempdir()}: {error.strerror}.",
                "Set TMPDIR to a folder with room for the data, unpacked.",
            ) from error

    def blocks(self, window: int) -> Iterator[Block]:
        for offset in self._offsets[window]:
            self._file.seek(offset)
            yield pickle.load(self._file)  # only this process has ever had the file


def _ahead(items: Iterator[_T]) -> Iterator[_T]:
    """Makes the next item on another thread, while the caller works on this one."""
    with ThreadPoolExecutor(1, "ampify-reader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
