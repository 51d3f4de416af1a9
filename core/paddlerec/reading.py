"""Reads a job's files: with ampify's own readers where they give what its `RecDataset` does."""

import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..data.data_files import file_keys, find_data_files
from ..data.feeds import Feeds
from ..data.generators import Generator
from ..data.position import Position
from ..data.schema import Schema
from ..data.slot_map import SlotMap
from ..data.sources import BatchSource, Files
from ..errors import InputError
from ..execution.session import load_paddle
from ..formats.arrays import values_of
from ..formats.tensors import Array, numpy_dtype
from ..formats.user_functions import UserFunction
from ..ir.dtypes import FP32, LOW
from ..ir.model import Cell, Value
from ..options.train import ReadingOptions
from .config import JobConfig, JobRecord

Batch = dict[str, Array]

# How many samples are taken from a reader at a time.
_CHUNK = 4096
_MEND = "Mend the reader or the data, or give --data-format to read the files without that reader."


@dataclass(frozen=True)
class JobReader:
    """Stands in for ampify's choice of a reader. `file` defines the job's `RecDataset`."""

    config: JobConfig
    record: JobRecord
    file: Path
    steps: int | None

    def __call__(
        self, names: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> BatchSource:
        paths = tuple(path.absolute() for path in find_data_files(names))
        dataset = _Dataset(self, paths, schema, batch_size, options.seed)
        is_own = self.record.reads_batch_size
        slots = None if is_own else _equivalent_slots(dataset, options.max_bad_lines)
        source: BatchSource
        if slots is not None:
            source = Files(names, schema, batch_size, replace(options, slots=slots))
            note = f"ampify's own reader was used, as it gives all the samples of {self.file.name}"
            # Slots that were found without a rare one would drop it from other data.
            if not any(entry.startswith("=") for entry in slots):
                flag = f"--slots {','.join(slots)}" if slots else "--data-format"
                note += f"; {flag} would spare the time of comparing them"
        else:
            if options.shuffle or options.max_bad_lines:
                flag = "--shuffle" if options.shuffle else "--max-bad-lines"
                cause = f"{flag} is for ampify's own readers, and only {self.file} reads this data."
                raise InputError(cause, "Leave the option out, and do that in the reader.")
            # With --steps alone it reads for as long as those take, and an epoch has at least one.
            epochs = options.epochs or self.steps or None
            source = _JobBatches(dataset, schema, batch_size, replace(options, epochs=epochs))
            note = f"the data was read by the RecDataset of {self.file}"
        source.notes = [*source.notes, note]
        return source


def in_whole_batches(
    names: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
) -> BatchSource:
    """ampify's own readers, for a model whose code has the batch size though its feeds do not."""
    feeds = [replace(f, shape=(batch_size, *f.shape[1:])) if f.shape else f for f in schema.feeds]
    return Files(names, replace(schema, feeds=feeds), batch_size, options)


@dataclass(frozen=True)
class _Dataset:
    """A `RecDataset` on some files, as the function that makes a `Generator`'s batches."""

    reader: JobReader
    paths: tuple[Path, ...]
    schema: Schema
    batch_size: int
    seed: int

    def __str__(self) -> str:
        return str(self.reader.file)

    def blamed(self) -> AbstractContextManager[None]:
        return self.reader.config.blamed(_MEND)

    def load(self) -> Callable[[int, int], Iterator[Batch]]:
        """Every trainer goes through all the samples, and keeps its own batches."""
        dataset, epochs = self._constructed(), count()

        def generate(rank: int, trainers: int) -> Iterator[Batch]:
            groups = self._groups(self._samples(dataset, next(epochs)))
            return map(self.batch, islice(groups, rank, None, trainers))

        return generate

    def chunks(self) -> Iterator[list[Any]]:
        """The samples of the first epoch."""
        with self.blamed():
            yield from self._samples(self._constructed(), epoch=0)

    def _constructed(self) -> Any:
        load_paddle()
        config = self.reader.config
        config.add_import_paths()
        settings = config.settings | {"runner.train_batch_size": self.batch_size}
        with self.blamed(), _in_folder(config.folder), _Randomness(self.seed).in_force():
            make = UserFunction(str(self.reader.file), "RecDataset").load()
            return make(list(map(str, self.paths)), config=settings)

    def _samples(self, dataset: Any, epoch: int) -> Iterator[list[Any]]:
        """In chunks, since giving the reader its own random state takes longer than a sample."""
        randomness = _Randomness(self.seed, epoch + 1)
        # A reader may open files of its own by relative names when it begins.
        with _in_folder(self.reader.config.folder), randomness.in_force():
            samples = _iterated(dataset)
            chunk = list(islice(samples, _CHUNK))
        while chunk:
            yield chunk
            with randomness.in_force():
                chunk = list(islice(samples, _CHUNK))

    def _groups(self, chunks: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """Each batch's samples. A short last one is left out only where the model needs that."""
        samples, size = (sample for chunk in chunks for sample in chunk), self.batch_size
        is_fixed = self.reader.record.reads_batch_size or any(
            feed.shape and feed.shape[0] == size for feed in self.schema.feeds
        )
        group = list(islice(samples, size))
        while len(group) == size:
            following = list(islice(samples, size))
            # Batch norm cannot take its statistics from a handful of rows.
            if self.schema.normalises_batch and not is_fixed and len(following) < size / 2:
                group, following = group + following, []
            yield group
            group = following
        if group and not is_fixed:
            yield group

    def batch(self, samples: list[Any]) -> Batch:
        order, batch = self.reader.record.feeds, {}
        # `predict` may keep a feed that its model lacks, such as the label.
        kept = (
            Value(Cell(name), None) for name in self.schema.kept if name not in self.schema.names
        )
        for feed in (feed for feed in (*self.schema.feeds, *kept) if feed.name in order):
            place = order.index(feed.name)
            if any(len(sample) <= place for sample in samples):
                cause = f"a sample of {self} has no item for {feed.name}, feed {place + 1}."
                raise InputError(cause, "Yield an array for each feed of create_feeds(), in order.")
            rows = [np.asarray(sample[place]) for sample in samples]
            if len({row.shape for row in rows}) > 1:
                cause = f"the samples of {self} have {feed.name} in several shapes within a batch."
                raise InputError(cause, "Pad them to one length.")
            batch[feed.name] = _shaped(np.array(rows), feed)
        return batch


class _JobBatches(Generator):
    def __init__(
        self, dataset: _Dataset, schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(dataset, schema, batch_size, options)
        self._paths = dataset.paths

    def resumed(self, position: Position) -> Generator:
        """A `RecDataset` cannot leave out the files that ampify's own reader has used."""
        used = {*position.earlier_files, *(file.key for file in position.files if file.epochs)}
        for path, key in zip(self._paths, file_keys(self._paths), strict=True) if used else ():
            if key in used:
                raise InputError(
                    f"only {self._function} reads this data, and it would train on {path} again.",
                    "Give --data just the new files.",
                )
        return super().resumed(position)


def _iterated(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "__iter__"):
        return (sample for sample in dataset)
    return (dataset[index] for index in range(len(dataset)))


def _shaped(rows: Array, feed: Value) -> Array:
    """Readers often give a dimension of 1 more or fewer than their model declares."""
    shape = (feed.shape or ())[1:]
    fits = feed.shape and -1 not in shape and rows.size == len(rows) * np.prod(shape)
    return rows.reshape(len(rows), *shape) if fits else rows


class _Randomness:
    """A state for Python's and NumPy's global generators, from which readers draw negatives.

    With it, every trainer and every resumed run sees the same samples.
    """

    def __init__(self, *seed: int) -> None:
        self._python = random.Random(str(seed)).getstate()
        self._numpy: Any = np.random.RandomState(np.random.MT19937(seed)).get_state()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy


@contextmanager
def _in_folder(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _equivalent_slots(dataset: _Dataset, max_bad_lines: int) -> tuple[str, ...] | None:
    """The --slots with which ampify's readers repeat every sample of the job's.

    A reader may treat any one line in its own way, so nothing less than all of them shows that.
    """
    schema = dataset.schema
    # A sequence that the job's reader pads is padded to another length by ampify's.
    if any(-1 in (feed.shape or ())[1:] or feed.lod_level for feed in schema.feeds):
        return None
    open_feeds = [replace(feed, shape=(-1, *(feed.shape or ())[1:])) for feed in schema.feeds]
    schema = replace(schema, feeds=open_feeds, normalises_batch=False)
    slots, own = tuple[str, ...](), None
    for chunk in dataset.chunks():
        try:
            wanted = dataset.batch(chunk)
            if own is None:
                slots = _renamed_slots(dataset.paths[0], wanted, schema)
                options = ReadingOptions(slots=slots, epochs=1, max_bad_lines=max_bad_lines)
                own = Files(list(map(str, dataset.paths)), schema, _CHUNK, options).batches()
            if not _is_same(next(own, {}), wanted, schema):
                return None
        except InputError:
            return None
    with suppress(InputError):
        if own is not None and next(own, None) is None:
            return slots
    return None


def _renamed_slots(path: Path, batch: Batch, schema: Schema) -> tuple[str, ...]:
    """For lines of `slot:value`, the one slot whose values each feed got, as SLOT=FEED.

    A feed that got nothing but padding is =FEED.
    """
    columns: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    with path.open(encoding="utf-8", errors="replace") as file:
        for number, line in enumerate(islice(file, _CHUNK)):
            if ":" not in line:
                return ()
            for word in line.split():
                slot, _, value = word.partition(":")
                columns[slot][number].append(value)
    may_lack = set(SlotMap((), schema).needed).difference(schema.labels, columns)
    pairs = []
    for name, rows in batch.items():
        found = [slot for slot, lines in columns.items() if _holds(lines, rows)]
        if name not in found and len(found) == 1:
            pairs.append(f"{found[0]}={name}")
        elif name in may_lack and not found and len(np.unique(rows)) == 1:
            pairs.append(f"={name}")
    return tuple(pairs)


def _holds(lines: dict[int, list[str]], rows: Array) -> bool:
    """Whether a slot has the feed's values, in the lines that have the slot."""
    try:
        return all(
            np.array_equal(np.array(words).astype(rows.dtype), rows[number].ravel())
            for number, words in lines.items()
        )
    except (ValueError, OverflowError, IndexError):
        return False


def _is_same(got: Feeds, wanted: Batch, schema: Schema) -> bool:
    dtypes = {f.name: numpy_dtype(FP32 if f.dtype in LOW else str(f.dtype)) for f in schema.feeds}
    return all(
        name in got and np.array_equal(values_of(got[name]), rows.astype(dtypes[name]))
        for name, rows in wanted.items()
        if name in dtypes
    )
