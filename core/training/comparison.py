"""Trains a program and its conversion side by side, from the same state. Runs in a child."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

from ..data.batches import Batch, id_limits, needed_feeds, open_data
from ..data.seeding import Shapes, index_limits, seeded_batches
from ..execution.session import Rows
from ..formats.tensors import Array
from ..ir.model import Program, Value
from ..passes.rates import last_values
from ..passes.schedule import COUNTER, Schedule
from ..passes.state import stored_inputs
from ..progress import Progress
from .job import TrainOptions
from .parameter_files import read_init
from .trainer import Model, Trainer, load_model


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


@dataclass
class TrainingComparison:
    """Errors are shares of how far the original's weights moved, or of its gradients' size."""

    error: float = 0.0
    parameters: dict[str, float] = field(default_factory=dict)
    # Of the original and the conversion, in each step that was applied.
    losses: list[tuple[float, float]] = field(default_factory=list)
    skipped: int = 0
    emulated: bool = False
    compared: str = "weights"


def compare_training(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    old, new = _trainers(trial)
    start = dict(old.parameters())
    rates = {rate.name: old.get(rate.name) for rate in old.model.graph.rates}
    found = TrainingComparison(emulated=new.emulated)
    batches = trial_batches(trial, old.model.main)
    sums: tuple[dict[str, Array], ...] = ({}, {})
    with progress.task("Training both", trial.steps) as advance:
        for number, batch in enumerate(islice(batches, trial.steps)):
            advance()
            # The same seed gives both the same dropout.
            new.session.seed(number + 1)
            step = new.step(batch)
            if step.skipped:
                found.skipped += 1
                continue
            if trial.schedule and COUNTER not in old.stored:
                factor = trial.schedule.at(len(found.losses))
                old.load({name: (rate * factor).astype(rate.dtype) for name, rate in rates.items()})
            old.session.seed(number + 1)
            expected = old.step(batch)
            found.losses.append((expected.loss, step.loss))
            _add(sums[0], expected.gradients)
            _add(sums[1], step.gradients)
    if sums[0]:
        found.compared = "gradients"
        return measured(found, dict.fromkeys(sums[0], np.zeros(())), *sums)
    trained = {p.name for p in old.model.graph.parameters}
    ends = [{n: a for n, a in trainer.parameters() if n in trained} for trainer in (old, new)]
    return measured(found, start, *ends)


def _trainers(trial: TrainingTrial) -> tuple[Trainer, Trainer]:
    """Both start from the conversion's state, so that --learning-rate holds for both."""
    original, converted = load_model(trial.original), load_model(trial.converted)
    old, new = Trainer(original, trial.device), Trainer(converted, trial.device)
    given = read_init(trial.init, new.stored) if trial.init else {}
    if not _starts_itself(converted) and (original.startup or original.saved):
        old.start({name: array for name, array in given.items() if name in old.stored})
        rates = {rate.name for rate in converted.graph.rates} & _started(converted)
        given = {n: a for n, a in old.state() if n in new.stored and n not in rates}
    new.start(given)
    old.model = replace(original, saved={})
    old.start({name: array for name, array in new.state() if name in old.stored})
    return old, new


def _started(model: Model) -> set[str]:
    startup = model.startup
    made = last_values(startup).keys() - {v.name for v in startup.inputs} if startup else set()
    return made | model.saved.keys()


def _starts_itself(model: Model) -> bool:
    return _started(model).issuperset(value.name for value in stored_inputs(model.main))


def trial_batches(
    trial: TrainingTrial,
    original: Program,
    feeds: list[Value] | None = None,
    limits: Mapping[str, int] | None = None,
) -> Iterator[Batch]:
    """`feeds` and the `limits` of their ids are the original's, unless a split needs more."""
    feeds, limits = feeds or needed_feeds(original), limits or id_limits(original)
    fixed = (feed.shape[0] for feed in feeds if feed.shape and feed.shape[0] > 1)
    size = trial.batch_size or next(fixed, TrainOptions.batch_size)
    if not trial.files:
        return seeded_batches(feeds, {**limits, **index_limits(original)}, trial.shapes, size)
    if len(trial.files) == 1:
        return open_data(str(trial.files[0]), feeds, size, limits).batches(steps=trial.steps)
    tables = (open_data(str(file), feeds, size, limits) for file in cycle(trial.files))
    return chain.from_iterable(table.batches() for table in tables)


def _add(sums: dict[str, Array], gradients: Mapping[str, Array | Rows]) -> None:
    for name, gradient in gradients.items():
        if isinstance(gradient, Rows):
            empty = np.zeros((gradient.height, *gradient.values.shape[1:]))
            np.add.at(sums.setdefault(name, empty), gradient.rows, gradient.values)
        else:
            sums[name] = sums.get(name, 0) + gradient


def measured(
    found: TrainingComparison,
    start: Mapping[str, Array],
    expected: Mapping[str, Array],
    got: Mapping[str, Array],
) -> TrainingComparison:
    def distance(first: Array, second: Array) -> float:
        return float(np.linalg.norm(first.astype(np.float64) - second))

    apart = {n: distance(a, got[n]) if n in got else math.inf for n, a in expected.items()}
    moved = {name: distance(array, start[name]) for name, array in expected.items()}
    found.parameters = {name: _share(apart[name], moved[name]) for name in expected}
    found.error = _share(math.hypot(*apart.values()), math.hypot(*moved.values()))
    return found


def _share(part: float, whole: float) -> float:
    share = part / whole if whole else math.inf if part else 0.0
    return math.inf if math.isnan(share) else share
