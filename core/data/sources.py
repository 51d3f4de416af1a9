"""Where batches come from: files that stream, the rows of one .npz, or a user's generator."""

import importlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .data_files import data_identity
from .feeds import Feeds
from .position import Mark, Position, Reading
from .readers import Reader
from .readers.detection import binary_format, no_samples, open_reader
from .readers.npz import NpzReader, checked_rows
from .reading_options import ReadingOptions
from .schema import Schema
from .stream import Stream, too_many_bad_lines

Marked = Iterator[tuple[Feeds | None, Mark]]

# The shuffle buffer holds about this many values, in samples of at least that many.
_BUFFER_VALUES, _LEAST_SAMPLE_VALUES = 2**20, 32
_LEAST_BUFFER = 256
_PROBED_BYTES, _COUNTED_BYTES = 2**12, 2**21


class BatchSource(ABC):
    """Can be pickled, and so sent to a trainer that sees the same files."""

    warnings: Sequence[str] = ()

    def __init__(self, schema: Schema, batch_size: int, options: ReadingOptions) -> None:
        self.schema, self.batch_size, self.options = schema, batch_size, options
        self._start = Position(shuffle=options.seed if options.shuffle else None)

    @property
    @abstractmethod
    def identity(self) -> str:
        """The same for the same data."""

    def steps(self, asked: int | None, trainers: int = 1) -> int | None:
        """The step at which to stop. None is when the data ends."""
        return asked

    def batches(
        self, rank: int = 0, trainers: int = 1, start: int = 0, steps: int | None = None
    ) -> Reading:
        """One trainer's batches from `start` up to `steps`, both counted from where the data is."""
        position = self._start.dealt(self.batch_size, trainers)
        marked = self._marked(position, rank, start, self.steps(steps, trainers))
        return Reading(position.deals[-1].marks[rank], marked)

    def position(self, marks: Sequence[Mark]) -> Position:
        """What a checkpoint keeps, given the `mark` of each trainer's batches."""
        return replace(self._start.advanced(self.batch_size, marks), identity=self.identity)

    def resumed(self, position: Position) -> "BatchSource":
        """The same data goes on from `position`, under any layout. Other data starts afresh."""
        if position.identity != self.identity:
            return self
        is_between_epochs = all(m.epoch + (m.samples > 0) <= position.epoch for m in position.marks)
        if position.shuffle != self._start.shuffle and not is_between_epochs:
            had = (
                "no --shuffle"
                if position.shuffle is None
                else f"--shuffle --seed {position.shuffle}"
            )
            raise InputError(
                "the checkpoint stopped within an epoch of this data, which had another order.",
                f"Resume with {had}.",
            )
        source = copy(self)
        source._start = replace(position, shuffle=self._start.shuffle)
        return source

    def after_steps(self, steps: int, trainers: int) -> Position:
        """Where a checkpoint of the first release, which keeps no position, is taken to stand."""
        return Position()

    def bad_lines(self, marks: Sequence[Mark]) -> int:
        """How many lines the trainers have skipped in all. More than are allowed is an error."""
        position = self._start.advanced(self.batch_size, marks)
        if position.bad_lines > self.options.max_bad_lines:
            last = next(mark.last_bad_line for mark in position.marks[::-1] if mark.bad_lines)
            raise too_many_bad_lines(last, self.options.max_bad_lines)
        return position.bad_lines

    @abstractmethod
    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked: ...

    def _check_batch_size(self, whole: Collection[str] = ()) -> bool:
        """Whether the program takes batches of any size. If not, it must take this one."""
        feeds = (f for f in self.schema.feeds if f.name not in whole and not f.lod_level)
        fixed = {feed.name: feed.shape[0] for feed in feeds if feed.shape and feed.shape[0] != -1}
        for name, size in fixed.items():
            if size != self.batch_size:
                cause = f"the program takes {name} in batches of {size}, not {self.batch_size}."
                raise InputError(cause, f"Give --batch-size {size}.")
        return not fixed


def is_one_npz(names: Sequence[str], files: Sequence[Path], options: ReadingOptions) -> bool:
    """Whether the files that `names` stand for are read as `Arrays`."""
    is_npz = len(files) == 1 and (options.data_format or binary_format(files[0])) == "npz"
    return is_npz and Path(names[0]).is_file() and not (options.epochs or options.shuffle)


def shuffle_buffer(schema: Schema) -> int:
    """How many samples are shuffled among each other."""
    widths = (math.prod(abs(n) for n in (feed.shape or ())[1:]) for feed in schema.feeds)
    return max(_BUFFER_VALUES // max(sum(widths), _LEAST_SAMPLE_VALUES), _LEAST_BUFFER)


class _OfFiles(BatchSource):
    def __init__(
        self, files: Sequence[Path], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self.files = files

    @cached_property
    def identity(self) -> str:
        return data_identity(self.files)


class Files(_OfFiles):
    """Each sample is used once an epoch. With a step to stop at, epochs go on until that."""

    def __init__(
        self, files: Sequence[Path], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(files, schema, batch_size, options)
        self._reader: Reader = open_reader(
            files, options.data_format, schema, options.slots, batch_size
        )
        whole = self._reader.read(files[0])[0].whole if isinstance(self._reader, NpzReader) else ()
        if not any(next(self._reader.blocks(path, _PROBED_BYTES), None) for path in files):
            raise no_samples(files[0])
        self._takes_any_size = self._check_batch_size(whole)
        self.warnings = list(self._reader.warnings)
        if not self._takes_any_size:
            self.warnings.append("the program's batch size is fixed, so short batches are left out")
        self.buffer = shuffle_buffer(schema)

    def counts(self) -> list[int]:
        """The samples in each file. It reads them all, but parses none."""
        blocks = (self._reader.blocks(path, _COUNTED_BYTES) for path in self.files)
        return [sum(len(block.numbers) for block in own) for own in blocks]

    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked:
        stream = Stream(
            self._reader,
            self.files,
            position,
            rank,
            epochs=self.options.epochs or (1 if stop is None else None),
            buffer=self.buffer,
            max_bad_lines=self.options.max_bad_lines,
            takes_short_batch=self._takes_any_size,
        )
        marked, step = stream.marked_batches(), 0
        while (stop is None or step < stop) and (item := next(marked, None)):
            batch, mark = item
            yield batch if step >= start else None, mark
            step += batch is not None


class Arrays(_OfFiles):
    """One .npz, in memory. Every batch is full: the rows go round as often as it takes."""

    def __init__(
        self, files: Sequence[Path], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(files, schema, batch_size, options)
        self.samples, self.rows = NpzReader(schema, options.slots, batch_size).read(files[0])
        self._check_batch_size(self.samples.whole)

    def counts(self) -> list[int]:
        return [self.rows]

    def steps(self, asked: int | None, trainers: int = 1) -> int:
        """By default, after one pass."""
        left = max(self.rows - sum(mark.samples for mark in self._start.marks), 0)
        return -(-left // (self.batch_size * trainers)) if asked is None else asked

    def after_steps(self, steps: int, trainers: int) -> Position:
        return self.position([Mark(samples=steps * self.batch_size)] * trainers)

    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked:
        size, marks = self.batch_size, position.deals[-1].marks
        earlier = sum(mark.samples for mark in position.marks[: -len(marks)])
        for step in range(start, stop or 0):
            used = marks[rank].samples + step * size
            first = (earlier + used * len(marks) + rank * size) % self.rows
            rows = np.arange(first, first + size) % self.rows
            yield self.samples.take(rows).batch(), Mark(samples=used + size)


class Generator(BatchSource):
    """Ends early where the generator does. Its marks count batches, since it makes those."""

    def __init__(
        self, origin: str, schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self.origin = origin
        for flag in ("data_format", "slots", "shuffle", "max_bad_lines"):
            if getattr(options, flag):
                cause = f"--{flag.replace('_', '-')} is for files, and {origin} is a function."
                raise InputError(cause, "Leave the option out.")

    @property
    def identity(self) -> str:
        return self.origin

    def after_steps(self, steps: int, trainers: int) -> Position:
        return self.position([Mark(samples=steps)] * trainers)

    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked:
        marks = position.deals[-1].marks
        earlier = sum(mark.samples for mark in position.marks[: -len(marks)]) // len(marks)
        done = earlier + marks[rank].samples
        epochs = (self._yielded(rank, len(marks)) for _ in range(self.options.epochs or 1))
        wanted = islice(chain.from_iterable(epochs), done + start, stop and done + stop)
        for used, given in enumerate(wanted, marks[rank].samples + start + 1):
            if not isinstance(given, Mapping):
                cause = f"{self.origin} yielded a {type(given).__name__}."
                raise InputError(cause, "Yield a dict with an array for each feed.")
            yield checked_rows(self.origin, given, self.schema), Mark(samples=used)

    def _yielded(self, rank: int, trainers: int) -> Iterator[Any]:
        module, _, function = self.origin.rpartition(":")
        folder = Path.cwd()
        if module.endswith(".py"):
            folder, module = Path(module).absolute().parent, Path(module).stem
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            yield from getattr(importlib.import_module(module), function)(rank, trainers)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"--data {self.origin} failed: {type(error).__name__}: {error}",
                "Give an .npz, or module:function where function(rank, trainers) yields feeds.",
            ) from error
