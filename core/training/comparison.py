"""Steps a conversion, and has the original repeat each step from the same state. Runs in a child.

So rounding cannot compound: a step's gradients are compared, and then the update made from them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice, tee
from pathlib import Path

import numpy as np

from ..data.batches import Batch, BatchSource, open_data
from ..data.position import Mark, Reading
from ..data.readers.detection import binary_format
from ..data.reading_options import ReadingOptions
from ..data.seeding import Shapes, index_limits, seeded_batches
from ..formats.tensors import Array
from ..ir.dataflow import written
from ..passes.schedule import Schedule
from ..progress import Progress
from .backend import Backend, Step, Workload
from .gradients import dense, mean
from .local.model import Model
from .options import TrainOptions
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
    device: str
    reading: ReadingOptions = field(default_factory=ReadingOptions)


@dataclass
class Deviation:
    """How far the conversion is from the original, and the original's size, over all steps."""

    apart: float = 0.0
    size: float = 0.0

    def add(self, apart: float, size: float) -> None:
        self.apart, self.size = math.hypot(self.apart, apart), math.hypot(self.size, size)

    @property
    def error(self) -> float:
        share = self.apart / self.size if self.size else math.inf if self.apart else 0.0
        return math.inf if math.isnan(share) else share


def overall(parts: Mapping[str, Deviation]) -> float:
    own = parts.values()
    return Deviation(math.hypot(*(p.apart for p in own)), math.hypot(*(p.size for p in own))).error


def _deviations() -> dict[str, Deviation]:
    return defaultdict(Deviation)


@dataclass
class TrainingComparison:
    emulated: bool
    # By parameter.
    gradients: dict[str, Deviation] = field(default_factory=_deviations)
    updates: dict[str, Deviation] = field(default_factory=_deviations)
    # Of the original and the conversion, in each step that was applied.
    losses: list[tuple[float, float]] = field(default_factory=list)
    skipped: int = 0


@dataclass(frozen=True)
class Subject:
    """A conversion as `compare` steps it."""

    backend: Backend
    original: Model
    given: Mapping[str, Array]
    # Which of a split's main programs was made from the original.
    task: int = 0
    # Whether each trainer updates a copy of its own, and the copies are averaged.
    is_geo: bool = False


class _Dealt:
    """Deals one stream of batches out to the trainers in turn, and keeps a copy of it."""

    def __init__(self, batches: Iterator[Batch], trainers: int) -> None:
        self.copy, *self._streams = tee(batches, trainers + 1)

    def batches(self, rank: int, trainers: int, start: int, steps: int | None) -> Reading:
        own = islice(self._streams[rank], rank, None, trainers)
        return Reading(Mark(), ((batch, Mark()) for batch in own))


def compare(subject: Subject, trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    backend, graph = subject.backend, subject.original.graph
    trainers, seeds = len(backend.trainers), backend.seeding(0)
    dealt = _Dealt(_batches(trial, subject), trainers)
    backend.start(Workload(dealt, seeds, 0, trial.steps), subject.given)
    reference, found = (
        Reference(subject.original, trial.device),
        TrainingComparison(backend.emulated),
    )

    def state() -> dict[str, Array]:
        return {name: array for name, array in backend.state() if name in reference.stored}

    before = state()
    reference.start(before)
    changed = {value.name for op in graph.update for value in written(op)}
    trained = [p.name for p in graph.parameters if p.name in changed]
    rates = {
        rate.name: reference.get(rate.name) for rate in graph.rates if rate.name not in changed
    }
    with progress.task("Training both", trial.steps) as advance:
        for number, steps in enumerate(backend.run(trial.steps), 1):
            batches, after = list(islice(dealt.copy, trainers)), state()
            if (all if subject.is_geo else any)(step.skipped for step in steps):
                found.skipped += 1
            else:
                before |= _scheduled(rates, trial.schedule, len(found.losses))
                seeded = [seeds.step(number, rank, subject.task) for rank in range(trainers)]
                repeated, ends = _repeat(
                    reference, subject, before, steps, batches, seeded, trained
                )
                _compare_passes(found, repeated, steps)
                for name, end in ends.items():
                    found.updates[name].add(*_update_distances(before[name], end, after[name]))
            before = after
            advance()
    return found


def _repeat(
    reference: Reference,
    subject: Subject,
    before: Mapping[str, Array],
    steps: Sequence[Step],
    batches: Sequence[Batch],
    seeds: Sequence[int],
    names: Sequence[str],
) -> tuple[list[Step], dict[str, Array]]:
    """The original's step on each trainer's batch, and where its update leaves those tensors."""
    joint = {name: mean([step.gradients[name] for step in steps]) for name in steps[0].gradients}
    repeated, ends = [], []
    for step, batch, seed in zip(steps, batches, seeds, strict=True):
        reference.load(before)
        reference.session.seed(seed)
        repeated.append(reference.step_with(batch, step.gradients if subject.is_geo else joint))
        if subject.is_geo or step is steps[-1]:
            ends.append(before if step.skipped else {name: reference.get(name) for name in names})
    return repeated, {name: dense(mean([end[name] for end in ends])) for name in names}


def _compare_passes(found: TrainingComparison, repeated: list[Step], steps: list[Step]) -> None:
    old, new = zip(
        *((o, n) for o, n in zip(repeated, steps, strict=True) if not n.skipped), strict=True
    )
    found.losses.append((sum(s.loss for s in old) / len(old), sum(s.loss for s in new) / len(new)))
    for name in (name for name in old[0].gradients if name in new[0].gradients):
        expected, got = (
            dense(mean([s.gradients[name] for s in own])).ravel() for own in (old, new)
        )
        found.gradients[name].add(_norm(expected - got), _norm(expected))


def _update_distances(before: Array, expected: Array, got: Array) -> tuple[float, float]:
    """The last bit of a weight is no error, though a small update may be no larger."""
    differs = expected != got
    apart = np.abs(expected[differs] - got[differs]) - np.spacing(np.abs(expected[differs]))
    return _norm(np.maximum(apart, 0)), _norm(expected - before)


def _norm(array: Array) -> float:
    return math.sqrt(np.einsum("i,i", array.ravel(), array.ravel(), dtype=np.float64))


def _scheduled(
    rates: Mapping[str, Array], schedule: Schedule | None, done: int
) -> dict[str, Array]:
    return {
        name: np.full_like(rate, schedule.rate(rate.item(), done)) if schedule else rate
        for name, rate in rates.items()
    }


def _batches(trial: TrainingTrial, subject: Subject) -> Iterator[Batch]:
    feeds, limits = subject.backend.feeds, subject.backend.id_limits
    fixed = (feed.shape[0] for feed in feeds if feed.shape and feed.shape[0] > 1)
    size = trial.batch_size or next(fixed, TrainOptions.batch_size)
    if not trial.files:
        limits = {**limits, **index_limits(subject.original.main)}
        return seeded_batches(feeds, limits, trial.shapes, size)

    def opened(*files: Path) -> BatchSource:
        names = list(map(str, files))
        return open_data(names, feeds, size, limits, trial.reading, subject.original.main)

    if len(trial.files) == 1 or binary_format(trial.files[0]) != "npz":
        return opened(*trial.files).batches(steps=trial.steps * len(subject.backend.trainers))
    return chain.from_iterable(opened(file).batches() for file in cycle(trial.files))
