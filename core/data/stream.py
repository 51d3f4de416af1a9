"""One trainer's batches from files of any size, parsed a block ahead of the steps."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ..errors import InputError
from ..formats.tensors import Array
from .feeds import Feeds
from .position import Mark, Position, Share
from .readers import Faults, Reader, SampleBlock
from .samples import Samples

_T = TypeVar("_T")

# What a trainer parses at once. It reads that much for each trainer, up to a limit.
_BLOCK_BYTES = 2**21
_MOST_BLOCKS = 4


class _Piece(NamedTuple):
    block: SampleBlock
    start: int
    stop: int


@dataclass(frozen=True)
class _Chunk:
    """Parsed samples. `counts` says how many the trainer has used this epoch once each is."""

    epoch: int
    samples: Samples | None = None
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # The same count for each bad line, with its place and cause.
    bad: Sequence[tuple[int, str]] = ()
    is_last: bool = False


def too_many_bad_lines(last: str, allowed: int) -> InputError:
    if not allowed:
        return InputError(f"{last}.", "Mend it, or skip such lines with --max-bad-lines N.")
    remedy = f"More than {allowed:,} lines are bad. Mend them, or raise --max-bad-lines."
    return InputError(f"{last}.", remedy)


@dataclass(frozen=True)
class Stream:
    reader: Reader
    files: Sequence[Path]
    # Its last deal is the present one.
    position: Position
    rank: int
    # None is without end.
    epochs: int | None
    # How many samples are shuffled among each other.
    buffer: int
    max_bad_lines: int
    # A program whose batch size is fixed cannot take an epoch's last few samples.
    takes_short_batch: bool

    def marked_batches(self) -> Iterator[tuple[Feeds | None, Mark]]:
        """Each batch with the mark behind it, and the mark alone at the end of an epoch."""
        deal = self.position.deals[-1]
        size, mark = deal.batch_size, deal.marks[self.rank]
        others_bad = self.position.bad_lines - mark.bad_lines
        begun = max(mark.epoch for mark in self.position.marks)
        held: list[Samples] = []
        counts, bad = np.empty(0, np.int64), list[tuple[int, str]]()

        def reached(used: float) -> Mark:
            moved = mark
            while bad and bad[-1][0] <= used:
                moved = replace(moved, bad_lines=moved.bad_lines + 1, last_bad_line=bad.pop()[1])
                if others_bad + moved.bad_lines > self.max_bad_lines:
                    raise too_many_bad_lines(moved.last_bad_line, self.max_bad_lines)
            return moved

        for chunk in _ahead(self._chunks(mark)):
            held += [chunk.samples] if chunk.samples else []
            counts = np.concatenate([counts, chunk.counts])
            # Every epoch meets the same bad lines, so only the first counts them.
            bad[:0] = [] if chunk.epoch else chunk.bad[::-1]
            is_all = chunk.is_last and self.takes_short_batch
            if ready := len(counts) if is_all else len(counts) // size * size:
                samples, begun = Samples.joined(held), max(begun, chunk.epoch)
                for start in range(0, ready, size):
                    stop = min(start + size, ready)
                    used = int(counts[stop - 1])
                    mark = replace(reached(used), samples=used)
                    yield samples.slice(start, stop).batch(), mark
                held, counts = [samples.slice(ready, len(counts))], counts[ready:]
            if len(bad) > self.max_bad_lines or chunk.is_last:
                mark = reached(np.inf)
            if chunk.is_last:
                held, counts = [], counts[:0]
                mark = replace(mark, epoch=chunk.epoch + 1, samples=0)
                yield None, mark
                if self.epochs is None and chunk.epoch > begun + len(deal.marks):
                    return  # no epoch has a batch for this trainer

    def _chunks(self, mark: Mark) -> Iterator[_Chunk]:
        for epoch in count(mark.epoch) if self.epochs is None else range(mark.epoch, self.epochs):
            share = Share(self.position, epoch, self.rank)
            used = mark.samples if epoch == mark.epoch else 0
            for pieces, order in self._windows(epoch):
                if len(own := order[share.among_next(len(order))]):
                    yield _parsed(pieces, own, epoch, used)
                    used += len(own)
            yield _Chunk(epoch, is_last=True)

    def _windows(self, epoch: int) -> Iterator[tuple[list[_Piece], Array]]:
        """The epoch's samples, some at a time, with the order in which to use those."""
        size = _BLOCK_BYTES * min(len(self.position.deals[-1].marks), _MOST_BLOCKS)
        if self.position.shuffle is None:
            for block in (b for path in self.files for b in self.reader.blocks(path, size)):
                yield [_Piece(block, 0, len(block.numbers))], np.arange(len(block.numbers))
            return
        random = np.random.default_rng([self.position.shuffle, epoch])
        files = [self.files[place] for place in random.permutation(len(self.files))]
        pieces, room = [], self.buffer
        for block in (block for path in files for block in self.reader.blocks(path, size)):
            start = 0
            while taken := min(room, len(block.numbers) - start):
                pieces.append(_Piece(block, start, start + taken))
                start, room = start + taken, room - taken
                if not room:
                    yield pieces, random.permutation(self.buffer)
                    pieces, room = [], self.buffer
        yield pieces, random.permutation(self.buffer - room)


def _parsed(pieces: Sequence[_Piece], own: Array, epoch: int, used: int) -> _Chunk:
    """Parses the samples `own` in the order of their files, then puts them in their own."""
    turns = np.argsort(own)
    rising, parts, bad = own[turns], [], {}
    passed = done = 0
    for block, start, stop in pieces:
        end = int(np.searchsorted(rising, passed + stop - start))
        if len(rows := rising[done:end] - passed + start):
            parts.append(block.parse(rows, faults := Faults()))
            for row, cause in faults.items():
                where = f"{block.path}, {block.unit} {block.numbers[rows[row]]}"
                bad[int(turns[done + row])] = f"{where}: {cause}"
        passed, done = passed + stop - start, end
    samples, good = Samples.joined(parts), np.delete(np.arange(len(own)), list(bad))
    if bad or (own != rising).any():
        samples = samples.take(np.argsort(turns)[good])
    lines = [(used + turn + 1, bad[turn]) for turn in sorted(bad)]
    return _Chunk(epoch, samples, used + good + 1, lines)


def _ahead(items: Iterator[_T]) -> Iterator[_T]:
    """Makes the next item on another thread, while the caller works on this one."""
    with ThreadPoolExecutor(1, "ampify-reader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
