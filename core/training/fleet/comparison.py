"""Steps a fleet trainer's program beside the original, with arrays in place of the servers."""

from itertools import islice

import numpy as np

from ...errors import InputError
from ...execution.session import Session
from ...formats.tensors import Array
from ...partition.fleet.plan import SHARE, FleetTable
from ...partition.fleet.split import FleetSplit
from ...partition.folder import read_fleet_split
from ...partition.tables import store_densely
from ...passes.rates import filled_numbers
from ...progress import Progress
from ..comparison import TrainingComparison, TrainingTrial, measured, trial_batches
from ..trainer import Model, load_model
from .local_steps import Intercepted, check_ids, descend
from .starting_values import read_starting_values, started_session, starting_rows


class _Arrays:
    def __init__(self, folder: FleetSplit, session: Session, init: dict[str, Array]) -> None:
        self._layout, self._session = folder.plan, session
        self.tables = {
            t.name: np.zeros((t.height, t.width), np.float32) for t in folder.plan.sparse
        }
        for index in range(folder.plan.servers):
            for table, shard, rows in starting_rows(folder, index, init, seed=0):
                self.tables[table.name][shard.rows] = rows

    def pull_rows(self, table: FleetTable, ids: Array) -> Array:
        check_ids(table, ids)
        rows: Array = self.tables[table.name][ids]
        return rows

    def push_rows(self, table: FleetTable, ids: Array, gradient: Array) -> None:
        np.subtract.at(self.tables[table.name], ids, np.float32(table.rule.rate) * gradient)

    def send(self, table_id: int, gradient: Array) -> None:
        descend(self._session, self._layout.tables[table_id], gradient)

    def parameters(self) -> dict[str, Array]:
        names, tables = self._layout.shapes, self.tables
        return {n: tables[n].copy() if n in tables else self._session.get(n) for n in names}


def compare_with_fleet(
    trial: TrainingTrial, learning_rate: float | None, progress: Progress
) -> TrainingComparison:
    """Every trainer is taken to have the same batch, so one run stands for them all."""
    folder, original = read_fleet_split(trial.converted), load_model(trial.original)
    layout, init = folder.plan, read_starting_values(folder, trial.init)
    new, old = started_session(folder, init, seed=0), Session()
    if new.has(SHARE):
        new.set(SHARE, new.get(SHARE) * np.float32(layout.trainers))
    servers, program = _Arrays(folder, new, init), Intercepted(folder.main, layout, new)
    start = servers.parameters()
    old.update(start)
    store_densely(original.main)
    rates, loss = _rates(original, folder, learning_rate), original.graph.seeds[0].loss
    found = TrainingComparison()
    batches = trial_batches(trial, original.main)
    with progress.task("Training both", trial.steps) as advance:
        for step, batch in enumerate(islice(batches, trial.steps)):
            factor = trial.schedule.at(step) if trial.schedule else 1
            old.update((name, np.array([r * factor], np.float32)) for name, r in rates.items())
            # The same seed gives both the same dropout.
            old.seed(step + 1)
            expected = old.run(original.main, batch, [loss])[0]
            new.seed(step + 1)
            new.update(batch)
            found.losses.append((float(expected.mean()), float(program.run(servers).mean())))
            advance()
    ends = {p.name: old.get(p.name) for p in original.graph.parameters if p.optimizer}
    return measured(found, start, ends, servers.parameters())


def _rates(original: Model, folder: FleetSplit, given: float | None) -> dict[str, float]:
    """The original's stored rates. Without its startup program, only the tables know them."""
    graph = original.graph
    rules = {name: table.rule for table in folder.plan.tables for name in table.tensors}
    reading = (p for p in graph.parameters if p.name in rules)
    known = {p.learning_rate.name: rules[p.name].rate for p in reading if p.learning_rate}
    known |= filled_numbers(original.startup) if original.startup else {}
    if not given and (unknown := [r.name for r in graph.rates if r.name not in known]):
        remedy = "Put its startup program beside it."
        raise InputError(f"the original's learning rate {unknown[0]} is not known.", remedy)
    return {rate.name: given or known[rate.name] for rate in graph.rates}
