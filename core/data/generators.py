"""A user's generator: as the batches of a job, or saved as feeds that can be read many times."""

import hashlib
import inspect
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from ..errors import InputError
from ..formats.arrays import values_of
from ..formats.user_functions import UserFunction
from ..options.train import ReadingOptions
from ..progress import Progress
from ..recording.feed_arrays import npz_of
from .feeds import Feeds
from .migration import ANY_DATA, generator_position
from .position import Cursor, GeneratorRecord, Position, Reading, Tracked
from .readers.npz import checked_batch
from .schema import Schema
from .sources import BatchSource, up_to, without_files, without_parts

MOST_FEEDS = 10_000
MOST_BYTES = 2**32

# A cursor's digest where it counts batches of the rest that other trainers have left.
_REASSIGNED = "reassigned"


class BatchFunction(Protocol):
    """What a `UserFunction` offers."""

    def load(self) -> Callable[..., Iterable[object]]: ...

    def blamed(self) -> AbstractContextManager[None]: ...


class Generator(BatchSource):
    """`function(rank, trainers)` makes the batches, so a cursor's `samples` counts batches."""

    def __init__(
        self, function: BatchFunction, schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self._function = function
        for flag in ("data_format", "slots", "shuffle", "max_bad_lines"):
            if getattr(options, flag):
                cause = f"--{flag.replace('_', '-')} is for files, and {function} is a function."
                raise InputError(cause, "Leave the option out.")

    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        return Reading(Cursor(), _ending_at(self.tracked(rank, trainers, steps is None), steps))

    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        record = self.start.generator
        has_other_layout = record.reassigned or len(record.latest) not in (0, trainers)
        if has_other_layout and self._gives_latest_data():
            layouts = self._layouts(trainers)
            digest, used, checksum = _REASSIGNED, layouts[-1][rank], 0
            batches = self._reassigned(layouts, rank)
        else:
            digest, batches = self._begun(rank, trainers)
            if has_other_layout or (record.latest and _differs(digest, record.latest[rank])):
                self._check_finished()
            used = self._used(digest, rank, trainers)
            checksum = self._skip(batches, used, record.checksums.get(digest))
        for batch in map(self._checked, batches):
            used, checksum = used + 1, _checksum(batch, checksum)
            yield batch, Cursor(samples=used, digest=digest, checksum=checksum)
        yield None, Cursor(samples=used, digest=digest, checksum=checksum, has_ended=True)

    def position(self, cursors: Sequence[Cursor]) -> Position:
        record = self.start.generator
        moved = {rank: cursor for rank, cursor in enumerate(cursors) if cursor.digest}
        if not moved:
            return self.start
        has_ended = all(cursor.has_ended for cursor in cursors)
        if any(cursor.digest == _REASSIGNED for cursor in cursors):
            *layouts, last = self._layouts(len(cursors))
            last = tuple(moved[r].samples if r in moved else n for r, n in enumerate(last))
            record = replace(record, reassigned=(*layouts[1:], last), has_ended=has_ended)
            return replace(self.start, generator=record)
        before = record.latest
        if len(before) != len(cursors) or any(_differs(moved[r].digest, before[r]) for r in moved):
            before = ("",) * len(cursors)
        latest = tuple(cursor.digest or old for cursor, old in zip(cursors, before, strict=True))
        used = {"": 0} | record.used | {c.digest: c.samples for c in moved.values()}
        checksums = record.checksums | {c.digest: c.checksum for c in moved.values()}
        record = GeneratorRecord(used, latest, (), has_ended, checksums)
        return replace(self.start, generator=record)

    def resumed(self, position: Position) -> "Generator":
        source, options = copy(self), self.options
        if position.old:
            position = generator_position(position.old, str(self._function))
        source.start = without_parts(without_files(position, options), options)
        return source

    def following(self, leader: "Generator") -> "Generator":
        """Skips as many batches as `leader` does, whatever its own data is."""
        trainers = len(leader.start.generator.latest)
        digests = (leader._begun(rank, trainers)[0] for rank in range(trainers))
        used = {f"{ANY_DATA} {r}": leader._used(d, r, trainers) for r, d in enumerate(digests)}
        return self.resumed(Position(generator=GeneratorRecord(used, tuple(used))))

    def _check_finished(self) -> None:
        """Before other data takes the place of the last run's."""
        if not (self.start.generator.has_ended or self.options.skip_unfinished):
            raise InputError(
                f"{self._function} begins with another batch than before, and the checkpoint had "
                "not reached the end of the earlier ones.",
                "Have it give those again, with a fixed seed if it shuffles. To go on without "
                "them, from its first batch, give --skip-unfinished.",
            )

    def _skip(self, batches: Iterator[object], used: int, expected: int | None) -> int:
        """Returns the checksum of the used batches. Fewer --epochs may give fewer than those."""
        count = checksum = 0
        for batch in map(self._checked, islice(batches, used)):
            count, checksum = count + 1, _checksum(batch, checksum)
        if expected is None:
            return checksum
        if count == used and checksum != expected:
            raise InputError(
                f"{self._function} begins as before, but its first {used:,} batches are not those "
                "that the checkpoint has used.",
                "Have it give the same batches first, or only new ones. To train on all of these, "
                "give the checkpoint to --init, and name a new --checkpoint.",
            )
        return expected

    def _used(self, digest: str, rank: int, trainers: int) -> int:
        record = self.start.generator
        if len(record.latest) == trainers and record.latest[rank].startswith(ANY_DATA):
            digest = record.latest[rank]
        return record.used.get(digest, 0)

    def _gives_latest_data(self) -> bool:
        latest = self.start.generator.latest
        rank = next((rank for rank, digest in enumerate(latest) if digest), 0)
        return (
            latest[rank].startswith(ANY_DATA) or self._begun(rank, len(latest))[0] == latest[rank]
        )

    def _layouts(self, trainers: int) -> list[tuple[int, ...]]:
        """The batches that each trainer has used, under each layout up to the present one."""
        record = self.start.generator
        layouts = [tuple(record.used[digest] for digest in record.latest), *record.reassigned]
        if len(layouts) == 1 or len(layouts[-1]) != trainers:
            layouts.append((0,) * trainers)
        return layouts

    def _reassigned(self, layouts: Sequence[tuple[int, ...]], rank: int) -> Iterator[object]:
        """Only the function knows how it shares data out, so it keeps its first number of trainers.

        The trainers of each later layout take in turn what those of the one before have left.
        """
        *earlier, used = layouts
        if not earlier:
            return islice(self._yielded(rank, len(used)), used[rank], None)
        left = _interleaved([self._reassigned(earlier, r) for r in range(len(earlier[-1]))])
        return islice(left, rank + used[rank] * len(used), None, len(used))

    def _begun(self, rank: int, trainers: int) -> tuple[str, Iterator[object]]:
        """A digest of the first batch, and all the batches."""
        batches = self._yielded(rank, trainers)
        first = list(islice(batches, 1))
        digest = hashlib.sha256(f"{rank} of {trainers}".encode())
        for batch in map(self._checked, first):
            for name in sorted(batch):
                digest.update(values_of(batch[name]).tobytes())
        return digest.hexdigest()[:32], chain(first, batches)

    def _yielded(self, rank: int, trainers: int) -> Iterator[object]:
        generate = self._function.load()
        for _ in range(self.options.epochs or 1):
            with self._function.blamed():
                yield from generate(rank, trainers)

    def _checked(self, batch: object) -> Feeds:
        if not isinstance(batch, Mapping):
            cause = f"{self._function} yielded a {type(batch).__name__}."
            raise InputError(cause, "Yield a dict with an array for each feed.")
        return checked_batch(str(self._function), batch, self.schema)


def _differs(digest: str, earlier: str) -> bool:
    """A trainer that had not begun, or an earlier release's, has no digest to compare."""
    return bool(earlier) and not earlier.startswith(ANY_DATA) and digest != earlier


def _checksum(batch: Feeds, before: int) -> int:
    for name in sorted(batch):
        before = zlib.crc32(values_of(batch[name]).tobytes(), before)
    return before


def _ending_at(tracked: Tracked, steps: int | None) -> Tracked:
    """--steps is how an endless generator ends, so a later run owes its data nothing."""
    for number, (batch, cursor) in enumerate(up_to(tracked, steps), 1):
        yield batch, replace(cursor, has_ended=True) if number == steps else cursor


def _interleaved(streams: Sequence[Iterator[object]]) -> Iterator[object]:
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        for item in islice(stream, 1):
            yield item
            waiting.append(stream)


def spool(
    function: UserFunction, model: str, names: list[str], folder: Path, progress: Progress
) -> None:
    """Writes one .npz for each item. A function that needs an argument is given `model`."""
    generate, number, size = function.load(), 0, 0
    with function.blamed():
        items = generate(model) if _needs_argument(generate) else generate()
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        cause = f"{function} returns a {type(items).__name__}, not a generator of feeds."
        raise InputError(cause, "Yield one dict of arrays for each run of the model.")
    iterator, end = iter(items), object()
    with progress.task("Making feeds") as advance:
        while True:
            with function.blamed():
                item = next(iterator, end)
            if item is end:
                break
            number += 1
            npz = _saved(item, names, f"feed {number} of {function}")
            size += len(npz)
            if number > MOST_FEEDS or size > MOST_BYTES:
                raise InputError(
                    f"{function} yields more than {MOST_FEEDS:,} feeds or {MOST_BYTES >> 30} GiB, "
                    "which is ampify's limit.",
                    "Make it stop earlier, as itertools.islice does.",
                )
            (folder / f"{number:05}.npz").write_bytes(npz)
            advance()
    if not number:
        raise InputError(f"{function} yields no feeds.", "Check that it finds its files.")


def _needs_argument(function: object) -> bool:
    assert callable(function)
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _saved(item: object, names: list[str], origin: str) -> bytes:
    remedy = f"Yield a dict of arrays, with the keys {', '.join(names)}."
    if not isinstance(item, Mapping):
        tensors = item if isinstance(item, list | tuple) else [item]
        if len(tensors) != len(names):
            raise InputError(f"{origin} has {len(tensors)} items, not {len(names)}.", remedy)
        item = dict(zip(names, tensors, strict=True))
    try:
        return npz_of(item)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} cannot be used: {error}.", remedy) from error
