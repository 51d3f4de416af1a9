"""What every source of batches offers, and the sources that read files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..options.train import ReadingOptions
from . import migration
from .data_files import CLIENT, file_keys, find_data_files, unfinished_copies
from .epoch_schedule import Batching, EpochSchedule
from .epochs import Shuffle
from .position import Cursor, Position, Reading, Tracked
from .readers.detection import open_files
from .schema import Schema
from .slot_map import SlotMap
from .stream import Stream, too_many_bad_lines
from .unread_files import continued

# What a shuffle holds for each sample beside its values.
_SHUFFLE_BYTES = 32


class BatchSource(ABC):
    """Can be pickled, and so sent to a trainer that sees the same files."""

    def __init__(self, schema: Schema, batch_size: int, options: ReadingOptions) -> None:
        self.schema, self.batch_size, self.options = schema, batch_size, options
        self.start = Position()
        # A resumed source adds to the warnings of the one that it was made from.
        self.warnings: list[str] = []
        self.notes: Sequence[str] = ()

    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        """One trainer's batches, at most `steps` of them, from where the data is.

        With `steps` and no --epochs, files are read again as often as that takes.
        """
        return Reading(Cursor(), up_to(self.tracked(rank, trainers, steps is None), steps))

    def steps_left(self, trainers: int) -> int | None:
        """Until the epochs end, if that is known and no line is bad."""
        return None

    def bad_lines(self, cursors: Sequence[Cursor]) -> int:
        """How many lines the trainers have skipped in all. More than are allowed is an error."""
        count = self.start.bad_lines + sum(cursor.bad_lines for cursor in cursors)
        last = [cursor.last_bad_line for cursor in cursors if cursor.last_bad_line]
        if last and count > self.options.max_bad_lines:
            raise too_many_bad_lines(last[-1], self.options.max_bad_lines)
        return count

    def held_out(self) -> "BatchSource":
        """The same data for scoring, where batch norm takes a batch of any size."""
        return self

    @abstractmethod
    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        """`ends` is false where the caller will stop by itself."""

    @abstractmethod
    def position(self, cursors: Sequence[Cursor]) -> Position:
        """What a checkpoint keeps, given the `cursor` of each trainer's batches."""

    @abstractmethod
    def resumed(self, position: Position) -> "BatchSource":
        """Without the samples that `position` has used, under any layout."""


def up_to(tracked: Tracked, steps: int | None) -> Tracked:
    step = 0
    while (steps is None or step < steps) and (item := next(tracked, None)):
        batch, cursor = item
        yield batch, cursor
        step += batch is not None


def without_files(position: Position, options: ReadingOptions) -> Position:
    """For a run that reads none of the last run's files. It may not drop them unasked."""
    return continued(position, {}, options)


def without_parts(position: Position, options: ReadingOptions) -> Position:
    """Likewise for the files of parties and clients."""
    parts = {name: without_files(part, options) for name, part in position.parts.items()}
    return replace(position, parts=parts)


def without_generator(position: Position, options: ReadingOptions) -> Position:
    """Likewise for a generator's batches."""
    if not (position.generator.has_ended or options.skip_unfinished):
        raise InputError(
            "the checkpoint had not reached the end of a generator's batches, and --data is files.",
            "Finish with that generator first. To go on without it, give --skip-unfinished.",
        )
    return replace(position, generator=replace(position.generator, has_ended=True))


class Files(BatchSource):
    """Each sample is used once an epoch. Every file is counted and checked on construction."""

    def __init__(
        self, names: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self.paths = find_data_files(names)
        opened, warnings = open_files(self.paths, schema, batch_size, options)
        self.files = dict(zip(file_keys([file.path for file in opened]), opened, strict=True))
        self.rows = sum(file.rows for file in opened)
        self.kept_types = opened[0].kept_types
        self.batching = self._batching({name for file in opened for name in file.whole_feeds})
        self.sample_bytes = _SHUFFLE_BYTES + schema.sample_bytes(
            sum(file.size for file in opened) // self.rows
        )
        # The feeds of all parties, where these are one's.
        self.whole_schema = schema
        self.start = continued(Position(), self.files, options)
        self.warnings += [*warnings, *map(_copy_warning, unfinished_copies(names)[:1])]
        if self.batching.is_fixed and (self.rows % batch_size or options.max_bad_lines):
            self.warnings.append("the program's batch size is fixed, so short batches are left out")

    def _batching(self, whole_feeds: set[str]) -> Batching:
        size = self.batch_size
        feeds = (f for f in self.schema.feeds if f.name not in whole_feeds and not f.lod_level)
        fixed = {feed.name: feed.shape[0] for feed in feeds if feed.shape and feed.shape[0] != -1}
        for name, rows in fixed.items():
            if rows != size:
                cause = f"the program takes {name} in batches of {rows}, not {size}."
                raise InputError(cause, f"Give --batch-size {rows}.")
        if self.schema.normalises_batch and size > 1 and not fixed:
            return Batching(size, smallest=max(size // 2, 2))
        return Batching(size, is_fixed=bool(fixed))

    def schedule(self, trainers: int) -> EpochSchedule:
        return EpochSchedule(self.start, self.files, self.batching, self._shuffle(), trainers)

    def _shuffle(self) -> Shuffle | None:
        return Shuffle.of(self.options.seed, self.sample_bytes) if self.options.shuffle else None

    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        epochs = self.options.epochs or (1 if ends else None)
        return Stream(self.schedule(trainers), rank, epochs, self.options.max_bad_lines).batches()

    def steps_left(self, trainers: int) -> int:
        return self.schedule(trainers).steps(self.options.epochs or 1)

    def held_out(self) -> "Files":
        source = copy(self)
        source.batching = replace(self.batching, smallest=1)
        return source

    def position(self, cursors: Sequence[Cursor]) -> Position:
        return self.schedule(len(cursors)).position(cursors)

    def resumed(self, position: Position) -> "Files":
        options, source = self.options, copy(self)
        if position.old:
            position = migration.files_position(position.old, self)
        position = without_generator(without_parts(position, options), options)
        source.start = continued(position, self.files, options, self._shuffle())
        if source.start.unfinished and position.unfinished:
            self._check_slots(position.slots)
        known = sum(record.epochs > 0 for record in source.start.files)
        if not known:
            source.notes = ["the checkpoint is of other data, so this starts at its beginning"]
        elif known < len(self.files):
            source.notes = [
                f"the checkpoint had read {known:,} of these {len(self.files):,} files, and what "
                "it had used of them was not used again"
            ]
        return source

    def _check_slots(self, before: Sequence[str]) -> None:
        try:
            is_same = SlotMap(before, self.schema).reads_like(
                SlotMap(self.options.slots, self.schema)
            )
        except InputError:  # they name feeds that this program lacks
            is_same = False
        if not is_same:
            raise InputError(
                "the checkpoint stopped within an epoch of this data, which had other --slots.",
                f"Resume with --slots {','.join(before)}." if before else "Resume without --slots.",
            )


def _copy_warning(path: Path) -> str:
    return f"{path} was left out, since its name says that it is still being written"


class ClientFiles(BatchSource):
    """`--data 'clients/{client}'`: each trainer has files of its own, which only it ever opens."""

    def __init__(
        self, patterns: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self._patterns = patterns

    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        names = [pattern.replace(CLIENT, str(rank)) for pattern in self._patterns]
        files = Files(names, self.schema, self.batch_size, self.options)
        files = files.resumed(self.start.parts.get(str(rank), Position()))
        schedule = files.schedule(1)
        for batch, cursor in files.tracked(0, 1, ends):
            own = schedule.position([cursor])
            yield batch, replace(cursor, bad_lines=own.bad_lines, own=own)

    def held_out(self) -> "ClientFiles":
        source = copy(self)
        source.schema = replace(self.schema, normalises_batch=False)
        return source

    def position(self, cursors: Sequence[Cursor]) -> Position:
        """A client that has read nothing yet, or is not in this job, stays where it was."""
        moved = {str(rank): cursor.own for rank, cursor in enumerate(cursors) if cursor.own}
        return replace(self.start, parts=self.start.parts | moved)

    def resumed(self, position: Position) -> "ClientFiles":
        source = copy(self)
        position = migration.client_positions(position.old) if position.old else position
        source.start = without_generator(without_files(position, self.options), self.options)
        return source
