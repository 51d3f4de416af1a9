"""Steps a conversion, and has the original repeat each step from the same state. Runs in a child.

So rounding cannot compound: a step's gradients are compared, and then the update made from them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, tee
from pathlib import Path
from statistics import fmean
from typing import Protocol

import numpy as np

from ...checkpoint.hash_tables import load_rows
from ...checkpoint.init_files import Init, read_start
from ...checkpoint.saved_rows import SavedRows
from ...data.batches import Batch, BatchSource, open_source
from ...data.position import Cursor, Reading
from ...data.readers.detection import binary_format
from ...data.schema import Schema
from ...data.seeding import Shapes, index_limits, seeded_batches
from ...formats.tensors import Array
from ...ir.dataflow import written
from ...options.convert import ConvertOptions
from ...options.train import ReadingOptions, TrainOptions
from ...partition.placement import Placement
from ...passes.rates import filled_numbers
from ...passes.schedule import COUNTER, Schedule
from ...progress import Progress
from ...tables.sharded import ShardedTable
from ...training.gradients import aligned, dense, mean
from ...training.job import Gradients, Job, StartingState, Step, Workload
from ...training.model_files import TrainingModel
from ...training.strategies.strategy import IsStopping
from .as_arrays import AsArrays
from .deviations import Deviation, TrainingComparison
from .reference import Reference


@dataclass(frozen=True)
class TrainingTrial:
    original: Path
    converted: Path
    files: list[Path]
    shapes: Shapes
    init: Path | None
    steps: int
    batch_size: int | None
    schedule: Schedule | None
    # What the conversion was made with, if its ampify.toml is there.
    options: ConvertOptions | None
    device: str
    reading: ReadingOptions = field(default_factory=ReadingOptions)

    def read_init(self, job: Job) -> Init:
        entries, tensors = [self.init] if self.init else [], job.tensors
        return read_start(entries, tensors)


class ReadableRoles(Protocol):
    @property
    def hash_tables(self) -> Sequence[ShardedTable]: ...

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every stored tensor but the hash tables', whole and in fp32."""


class Stepped(Protocol):
    """What a trial needs of a strategy."""

    @property
    def roles(self) -> ReadableRoles: ...

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]: ...


@dataclass(frozen=True)
class Subject:
    """A conversion as `compare` steps it."""

    job: Job
    start: Callable[[Workload, StartingState], Stepped]
    original: TrainingModel
    given: Mapping[str, Array]
    # Which of a split's main programs was made from the original.
    task: int = 0
    # Whether each trainer updates a copy of its own, and the copies are averaged.
    is_geo: bool = False
    # Whether it starts from a checkpoint, whose rates need not be those of any startup program.
    resumes: bool = False
    rows: Sequence[SavedRows] = ()


class _SharedBatches:
    """Deals one stream of batches out to the trainers in turn, and keeps a copy of it."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self.copy = batches

    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        self.copy, stream = tee(self.copy)
        own = islice(stream, rank, None, trainers)
        return Reading(Cursor(), ((batch, Cursor()) for batch in own))


def compare(
    subject: Subject,
    trial: TrainingTrial,
    progress: Progress,
    replaying: "type[Replay] | None" = None,
) -> TrainingComparison:
    trainers = len(subject.job.trainers)
    shared = _SharedBatches(_batches(trial, subject))
    seeds = subject.job.seeding(0)
    workload = Workload(shared, seeds, 0, trial.steps, trial.device, reports_gradients=True)
    strategy = subject.start(workload, StartingState(subject.given))
    load_rows(strategy.roles.hash_tables, subject.rows)
    ahead, shared.copy = tee(shared.copy)
    batches = islice(ahead, trial.steps * trainers)
    replay = (replaying or Replay)(subject, strategy.roles, trial, batches)
    del ahead, batches
    with progress.task("Training both", trial.steps) as advance:
        for number in range(1, trial.steps + 1):
            # One step at a time, so that a round's averaging is over when it is judged.
            for steps in list(strategy.run(number, lambda: False)):
                replay.follow(number, steps, list(islice(shared.copy, trainers)))
                advance()
    return replay.found


class Replay:
    def __init__(
        self, subject: Subject, roles: ReadableRoles, trial: TrainingTrial, batches: Iterator[Batch]
    ) -> None:
        self._subject, self._roles, self._schedule = subject, roles, trial.schedule
        graph, read = subject.original.graph, subject.original.main.persistables()
        tables = [table for table in roles.hash_tables if table.name in read]
        kept = self._kept([table.placement for table in tables])
        self._reference = reference = Reference(subject.original, trial.device, kept)
        self._tables = AsArrays(tables, reference.tables, reference.session, batches)
        self.found = TrainingComparison(subject.job.emulated)
        # The one copy of the conversion's state, as it was before its last step.
        self._state = {name: np.array(array) for name, array in self._read_state()}
        reference.start({n: array for n, array in self._state.items() if n in reference.stored})
        changed = {v.name for op in graph.update for v in written(op) if v.is_float}
        ports = {value.name: port for p in graph.parameters for port, value in p.state.items()}
        trained = {p.name for p in graph.parameters}
        # For each tensor that the update stores, where its deviation is counted.
        self._counted = {
            name: self.found.updates[name]
            if name in trained
            else self.found.state[ports.get(name, name)]
            for name in reference.stored
            if name in changed and name in self._state
        }
        own = {r.name: reference.get(r.name) for r in graph.rates if r.name not in changed}
        self._rates = {name: self._asked_rate(name, rate, trial) for name, rate in own.items()}
        # With gradient merge, a step is not always an update.
        self._updates_each_step = set(graph.optimizers) <= set(graph.update)

    def _kept(self, tables: list[Placement]) -> list[Placement]:
        """The hash tables with all the state that their optimizers keep."""
        return tables

    def _asked_rate(self, name: str, own: Array, trial: TrainingTrial) -> Array:
        """The conversion's `own` rate counts only where nothing says what it should be."""
        subject, options, startup = self._subject, trial.options, self._subject.original.startup
        if name in subject.given:
            return own
        if options and options.update.learning_rate:
            return np.full_like(own, options.update.learning_rate)
        saved = filled_numbers(startup).get(name) if startup and not subject.resumes else None
        if saved is None or np.allclose(own, saved, atol=0):
            return own
        if options:
            return np.full_like(own, saved)
        self.found.warnings.append(
            f"the conversion's learning rate is {own.item():g} and the original's {saved:g}; "
            "without its ampify.toml, that was taken to be a --learning-rate"
        )
        return own

    def follow(self, number: int, steps: list[Step], batches: list[Batch]) -> None:
        """Repeats the step that the conversion has just made."""
        reference, found, is_geo = self._reference, self.found, self._subject.is_geo
        state, steps = self._state, list(map(self._tables.step, steps))
        if (all if is_geo else any)(step.skipped for step in steps):
            found.skipped += 1
            # Paddle's own AMP lets an optimizer run on zeros, and merged gradients may be due.
            stands_still = self._updates_each_step and not self._subject.original.graph.scaling
            self._catch_up(found.updates if stands_still else {}, state.__getitem__)
            return
        before = dict(reference.state(without=state)) | self._scheduled_rates(state)
        before = {n: array for n, array in state.items() if n in reference.stored} | before
        joint, seeds = _mean_gradients(steps), self._subject.job.seeding(0)
        repeated, ends = [], list[Mapping[str, Array]]()
        for step, batch in zip(steps, batches, strict=True):
            if step.skipped:
                ends.append(before)
                continue
            reference.load(before)
            reference.session.seed(seeds.step(number, step.rank, self._subject.task))
            feeds = self._tables.feeds(batch)
            repeated.append(reference.step_with(feeds, step.gradients if is_geo else joint))
            if is_geo:
                ends.append({name: reference.get(name) for name in self._counted})
        applied = [step for step in steps if not step.skipped]
        found.losses.append((fmean(s.loss for s in repeated), fmean(s.loss for s in applied)))
        expected = _mean_gradients(repeated)
        got = _mean_gradients(applied) if is_geo else joint
        for name in filter(got.__contains__, expected):
            found.gradients[name].add(*aligned(expected[name], got[name]))

        def averaged(name: str) -> Array:
            return dense(mean([own[name] for own in ends]))

        self._catch_up(self._counted, averaged if is_geo else reference.peek)

    def _read_state(self) -> Iterator[tuple[str, Array]]:
        return chain(self._roles.state(), self._tables.state())

    def _catch_up(self, counted: Mapping[str, Deviation], expected: Callable[[str], Array]) -> None:
        """Judges the conversion's new state and takes it over, one tensor at a time."""
        for name, array in self._read_state():
            before = self._state.get(name)
            if before is not None and name in counted:
                judged = self._tables.judged.get(name, ...)
                counted[name].add_change(before[judged], expected(name)[judged], array[judged])
            if before is not None and before.shape == array.shape:
                np.copyto(before, array)
            else:
                self._state[name] = np.array(array)

    def _scheduled_rates(self, state: Mapping[str, Array]) -> dict[str, Array]:
        if not (schedule := self._schedule):
            return self._rates
        counted = int(state[COUNTER].item()) if COUNTER in state else 0
        if not self.found.losses:
            self._first_update = counted
        done = self._first_update + len(self.found.losses) if self._updates_each_step else counted
        return {n: np.full_like(r, schedule.rate(r.item(), done)) for n, r in self._rates.items()}


def _mean_gradients(steps: Sequence[Step]) -> Gradients:
    return {name: mean([step.gradients[name] for step in steps]) for name in steps[0].gradients}


def _batches(trial: TrainingTrial, subject: Subject) -> Iterator[Batch]:
    feeds, limits = subject.job.inputs.feeds, subject.job.inputs.id_limits
    fixed = (feed.shape[0] for feed in feeds if feed.shape and feed.shape[0] > 1)
    size = trial.batch_size or next(fixed, TrainOptions.batch_size)
    if not trial.files:
        limits = {**limits, **index_limits(subject.original.main)}
        return seeded_batches(feeds, limits, trial.shapes, size)

    def opened(*files: Path) -> BatchSource:
        names = list(map(str, files))
        schema = Schema.of(feeds, limits, subject.original.main)
        schema = replace(schema, transforms=subject.original.transforms)
        return open_source(names, schema, size, trial.reading)

    if len(trial.files) == 1 or binary_format(trial.files[0]) != "npz":
        return opened(*trial.files).batches(steps=trial.steps * len(subject.job.trainers))
    return chain.from_iterable(opened(file).batches() for file in cycle(trial.files))
