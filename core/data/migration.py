"""Turns the position in an older checkpoint into today's, once the data is at hand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from .data_files import files_digest
from .epochs import Assignment, Epoch, Shuffle
from .position import FileRecord, GeneratorRecord, OldAssignment, OldCursor, OldPosition, Position
from .ranges import Ranges
from .readers.npz import NpzFile
from .samples import offsets_of

if TYPE_CHECKING:
    from .sources import Files

# Begins a digest that stands for whatever a generator gives first.
ANY_DATA = "any"

_OWN_FILES = "{client}"


def files_position(old: OldPosition, source: "Files") -> Position:
    """Only the very same files were ever known again. Others begin afresh."""
    files = source.files
    rows = tuple(file.rows for file in files.values())
    is_lone_npz = len(files) == 1 and isinstance(next(iter(files.values())), NpzFile)
    cursors = [cursor for deal in old.deals for cursor in deal.marks]
    used = sum(cursor.samples for cursor in cursors)
    if old.identity is None and is_lone_npz:
        old = _after_wrapping(used * source.batch_size, rows[0])
    elif not cursors or old.identity != files_digest(source.paths):
        return Position()
    elif is_lone_npz and used > rows[0] and not any(cursor.epoch for cursor in cursors):
        old = _after_wrapping(used, rows[0])
    finished = min(cursor.epoch for cursor in old.deals[-1].marks)
    begun = max(c.epoch + (c.samples > 0) for deal in old.deals for c in deal.marks)
    unfinished = []
    for number in range(finished, begun):
        left = _places_left(old.deals, number, sum(rows))
        if not len(left):
            continue
        order = None
        if old.shuffle is not None:
            left = _shuffled_samples(left, source, [old.shuffle, number])
            order = Shuffle.of(old.shuffle, source.sample_bytes)
        unused = Assignment(batch_size=1, smallest_batch=1, in_turn=True, used=(0,))
        places = ((0, len(left)),)
        unfinished.append(
            Epoch(number, tuple(files), rows, (left.bounds(),), order, places, unused)
        )
    return Position(
        files=tuple(FileRecord(key, str(f.path), f.rows, begun) for key, f in files.items()),
        unfinished=tuple(unfinished),
        slots=source.options.slots,
        bad_lines=sum(cursor.bad_lines for cursor in cursors),
    )


def _after_wrapping(used: int, rows: int) -> OldPosition:
    """A lone .npz went round without epochs."""
    cursor = OldCursor(epoch=used // rows, samples=used % rows)
    return OldPosition("", None, (OldAssignment(1, (cursor,)),))


def _places_left(deals: Sequence[OldAssignment], epoch: int, samples: int) -> Ranges:
    """Trainers took batches in turn, and each later assignment shared out what was left."""
    left = Ranges.of([(0, samples)])
    for deal in deals:
        used = [samples if c.epoch > epoch else c.samples * (c.epoch == epoch) for c in deal.marks]
        turns = Assignment(deal.batch_size, smallest_batch=1, in_turn=True, used=tuple(used))
        shares = (turns.share(len(left), epoch, rank).after(n) for rank, n in enumerate(used))
        left = left.at(Ranges.union(shares))
    return left


def _shuffled_samples(places: Ranges, source: "Files", seed: list[int]) -> Ranges:
    """The files came in a random order, and were then mixed one window after another."""
    shapes = ((feed.shape or ())[1:] for feed in source.whole_schema.feeds)
    window = max(2**20 // max(sum(abs(math.prod(shape)) for shape in shapes), 32), 256)
    # Files without samples took part in the draw.
    counted = {file.path: file.rows for file in source.files.values()}
    rows = [counted.get(path, 0) for path in source.paths]
    random, firsts = np.random.default_rng(seed), offsets_of(np.array(rows))
    files = random.permutation(len(rows))
    samples, found = Ranges.of(zip(firsts[files], firsts[files + 1], strict=True)), []
    for start in range(0, len(samples), window):
        order = random.permutation(min(window, len(samples) - start))
        own = order[places.within(start, start + window).numbers()]
        found.append(samples.at(Ranges.holding(start + own)))
    return Ranges.union(found)


def generator_position(old: OldPosition, origin: str) -> Position:
    """A generator of the same name was taken to give the same data."""
    if old.identity not in (None, origin) or not old.deals:
        return Position()
    first, *later = (tuple(cursor.samples for cursor in deal.marks) for deal in old.deals)
    used = {f"{ANY_DATA} {rank}": batches for rank, batches in enumerate(first)}
    return Position(generator=GeneratorRecord(used, tuple(used), tuple(later)))


def party_positions(old: OldPosition, parties: Sequence[str]) -> Position:
    """One position served all parties, under the identities of their data in a row."""
    identities = (old.identity or "").split(" ")
    if len(identities) != len(parties):
        return Position()
    own = (Position(old=replace(old, identity=identity)) for identity in identities)
    return Position(parts=dict(zip(parties, own, strict=True)))


def client_positions(old: OldPosition) -> Position:
    """Each client's cursor said of which files it was."""
    parts = {}
    for deal in old.deals[-1:] if old.identity == _OWN_FILES else ():
        for rank, cursor in enumerate(deal.marks):
            own = OldPosition(cursor.identity, old.shuffle, (replace(deal, marks=(cursor,)),))
            parts[str(rank)] = Position(old=own)
    return Position(parts=parts)
