"""Geo mode: a trainer updates a copy of its own, and every k steps pushes how far that moved."""

from collections.abc import Mapping

import numpy as np

from ...formats.tensors import Array
from ...ir.dtypes import FP32
from ...partition.plan import LOCAL, SplitPlan
from ...partition.split import Split
from ...tables.replica import Replica
from ...tables.table import Tensors, tables_of
from ..job import StartingState, Workload
from ..roles.client import AsyncClient, Traffic
from ..roles.pushes import Push
from ..roles.role_state import RoleState
from ..roles.trainer import Trainer, WorkerSetup
from ..roles.updater import Updater
from .on_servers import AsyncStrategy
from .strategy import Deployment


class GeoStrategy(AsyncStrategy):
    def __init__(
        self, deployment: Deployment[Split], workload: Workload, start: StartingState
    ) -> None:
        super().__init__(deployment, workload, start, geo_trainer)


def geo_trainer(setup: WorkerSetup) -> Trainer:
    local, traffic = setup.local_state(), Traffic()
    servers = AsyncClient(setup.plan, setup.servers, setup.rank, traffic)
    return Trainer(setup, GeoClient(setup.plan, servers, local), traffic, local)


class GeoClient:
    """Fetches each parameter, and each row of a table, when a step first needs it."""

    def __init__(self, plan: SplitPlan, servers: AsyncClient, local: RoleState) -> None:
        self._plan, self._servers, self._local = plan, servers, local
        self._updater = Updater(plan, local, LOCAL)
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        self._trained = {name for task in plan.tasks for name in task.pushes}
        self._drop_copy()

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, scale = self._plan.tasks[task].pulls, self._plan.loss_scale
        dense = [name for name in pulls if name not in ids and name not in self._dense_bases]
        missing = {name: self._replicas[name].missing(own) for name, own in ids.items()}
        missing = {name: own for name, own in missing.items() if len(own)}
        dtypes = {name: self._placed[name].dtype for name in (*dense, *missing)}
        for name, array in self._servers.fetch(dtypes, missing).items():
            if name in missing:
                self._replicas[name].add(missing[name], {name: array})
            else:
                self._dense_bases[name] = array
                self._local.session.set(name, array)
        self._is_used = True
        return self._updater.pull({**pulls, scale: FP32} if scale else pulls, ids)

    def push(self, push: Push) -> None:
        self._updater.apply([push], self._updater.measure([push]))

    def flush(self) -> None:
        """Adds this trainer's share of the movement to the servers' weights, and drops its copy."""
        if not self._is_used:
            return
        push = Push({}, {}, scale=self._plan.trainers, tallies={})
        for name, parameter in self._placed.items():
            if name in self._replicas:
                push.add_changes(name, self._replicas[name].take_changes(), name in self._trained)
            elif name in self._trained and name in self._dense_bases:
                push.gradients[name] = self._local.session.view(name) - self._dense_bases[name]
            elif name in self._trained:
                push.gradients[name] = np.zeros(parameter.shape, parameter.dtype)
        self._servers.push_delta(push)
        self._drop_copy()

    def _drop_copy(self) -> None:
        # The dense parameters as they were fetched.
        self._dense_bases: Tensors = {}
        self._replicas = {n: Replica(t) for n, t in tables_of(self._plan.parameters).items()}
        self._local.shards.update(self._replicas)
        self._is_used = False
