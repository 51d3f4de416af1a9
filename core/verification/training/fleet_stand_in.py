"""`verify` for a fleet folder: one trainer's program, with arrays in place of the servers."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import numpy as np

from ...data.batches import id_limits, needed_feeds
from ...errors import InputError
from ...formats.tensors import Array
from ...partition.fleet.fleet_plan import SHARE
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.split_folder import read_fleet_split
from ...passes.rates import filled_numbers
from ...progress import Progress
from ...tables.table import Tensors, tables_of
from ...training.fleet.fleet_geo import Intercepted, descend
from ...training.fleet.starting_values import started_session, starting_rows, stored_tensors
from ...training.job import Inputs, Job, StartingState, Step, Workload
from ...training.model_files import TrainingModel, load_model
from ...training.roles.pushes import Push
from ...training.strategies.strategy import IsStopping
from .deviations import TrainingComparison
from .replay import Subject, TrainingTrial, compare


class _WithoutServers:
    """One trainer, which is also its own roles and client. All are taken to have the same batch."""

    hash_tables = ()

    def __init__(
        self, split: FleetSplit, rates: Tensors, workload: Workload, start: StartingState
    ) -> None:
        self._split, self._rates, self._seeds = split, rates, workload.seeds
        self._tables = tables_of(split.plan.parameters)
        self._by_name = {table.name: table for table in split.plan.tables}
        self._session = session = started_session(split, start.given, workload.seeds)
        if session.has(SHARE):
            session.set(SHARE, session.get(SHARE) * np.float32(split.plan.trainers))
        self._rows = {name: table.zeros(table.height) for name, table in self._tables.items()}
        for index in range(split.plan.servers):
            for table, shard, rows in starting_rows(split, index, start.given, workload.seeds):
                self._rows[table.name][shard.rows] = rows
        self._program = Intercepted(split.main, split.plan, session)
        self._batches, self._reached = workload.batches(), 0
        self.roles = self

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        for batch in islice(self._batches, None if until is None else until - self._reached):
            self._reached += 1
            self._session.seed(self._seeds.step(self._reached))
            self._session.update(batch)
            yield [Step(0, float(self._program.run(self).mean()))]

    def state(self) -> Iterator[tuple[str, Array]]:
        for name in self._split.plan.shapes:
            yield name, self._rows[name].copy() if name in self._rows else self._session.get(name)
        yield from self._rates.items()

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        return {name: self._rows[name][self._tables[name].checked(i)] for name, i in ids.items()}

    def push(self, push: Push) -> None:
        for name, gradient in push.gradients.items():
            table = self._by_name[name]
            if name in push.ids:
                step = np.float32(table.rule.rate) * gradient
                np.subtract.at(self._rows[name], push.ids[name], step)
            else:
                descend(self._session, table, gradient)

    def flush(self) -> None:
        pass


def compare_with_fleet(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    split = read_fleet_split(trial.converted)
    original = load_model(trial.original, features=split.transforms)
    inputs = Inputs(feeds=needed_feeds(original.main), id_limits=id_limits(original.main))
    job = Job(main=original.main, inputs=inputs, tensors=stored_tensors(split))
    start = partial(_WithoutServers, split, _rates(original, split))
    return compare(Subject(job, start, original, trial.read_init(job).given), trial, progress)


def _rates(original: TrainingModel, split: FleetSplit) -> Tensors:
    """The original's stored rates, as the tables have them. Its startup program knows the rest."""
    graph = original.graph
    rules = {name: table.rule for table in split.plan.tables for name in table.tensors}
    reading = (p for p in graph.parameters if p.name in rules)
    known = filled_numbers(original.startup) if original.startup else {}
    known |= {p.learning_rate.name: rules[p.name].rate for p in reading if p.learning_rate}
    if unknown := [rate.name for rate in graph.rates if rate.name not in known]:
        remedy = "Put its startup program beside it."
        raise InputError(f"the original's learning rate {unknown[0]} is not known.", remedy)
    return {r.name: np.full(r.shape or (), known[r.name], np.float32) for r in graph.rates}
