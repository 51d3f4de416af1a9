"""`verify` for a fleet folder: one trainer's program, with arrays in place of the servers."""

from collections.abc import Iterator, Mapping

import numpy as np

from ...checkpoint.loading import Checkpoint
from ...data.batches import id_limits, needed_feeds
from ...errors import InputError
from ...formats.tensors import Array
from ...partition.fleet.fleet_plan import SHARE
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.split_folder import read_fleet_split
from ...passes.rates import filled_numbers
from ...progress import Progress
from ...tables.table import Push, Tensors, tables_of
from ...training.fleet.fleet_geo import Intercepted, descend
from ...training.fleet.starting_values import started_session, starting_rows, whole_parameters
from ...training.job import Backend, Step, Workload
from ...training.model_files import Model, load_model
from .deviations import TrainingComparison
from .replay import Subject, TrainingTrial, compare


class _WithoutServers(Backend):
    """Also its own table client. Every trainer is taken to have the same batch, so one will do."""

    def __init__(self, split: FleetSplit, original: Model) -> None:
        self._split, self._tables = split, tables_of(split.plan)
        self._by_name = {table.name: table for table in split.plan.tables}
        self.feeds, self.id_limits = needed_feeds(original.main), id_limits(original.main)
        self.stored, self._rates = whole_parameters(split), _rates(original, split)

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        split, self._workload = self._split, workload
        self._session = session = started_session(split, given, workload.seeds)
        if session.has(SHARE):
            session.set(SHARE, session.get(SHARE) * np.float32(split.plan.trainers))
        self._rows = {name: table.zeros(table.id_limit) for name, table in self._tables.items()}
        for index in range(split.plan.servers):
            for table, shard, rows in starting_rows(split, index, given, workload.seeds):
                self._rows[table.name][shard.rows] = rows

    def run(self, until: int | None) -> Iterator[list[Step]]:
        program = Intercepted(self._split.main, self._split.plan, self._session)
        for step, batch in zip(range(until or 0), self._workload.batches(), strict=False):
            self._session.seed(self._workload.seeds.step(step + 1))
            self._session.update(batch)
            yield [Step(0, float(program.run(self).mean()))]

    def parameters(self) -> Iterator[tuple[str, Array]]:
        for name in self.stored:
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
    split, original = read_fleet_split(trial.converted), load_model(trial.original)
    backend = _WithoutServers(split, original)
    given = trial.read_init(backend).given
    return compare(Subject(backend, original, given), trial, progress)


def _rates(original: Model, split: FleetSplit) -> Tensors:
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
