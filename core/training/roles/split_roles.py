"""The running roles as the driver sees them: one model, wherever its parts are held."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from ...checkpoint.job_state import SavingRoles
from ...checkpoint.parameter_files import mean_of_copies, with_fused
from ...formats.tensors import Array, numpy_dtype
from ...ir.model import Value
from ...partition.placement import Placement, arrays_of, hash_tables_of
from ...partition.plan import server_role
from ...partition.split import Split
from ...tables.hash_shard import HashShard
from ...tables.sharded import ShardedTable
from ...tables.table import Tensors
from ..hosts.host import Answer, Call, Handle, Host, ask_all, results
from ..job import StartingState, Workload
from ..result import Details
from .pushes import summed_norms
from .role_state import RolePrograms, server_state
from .server import Server
from .trainer import Worker, WorkerStats

# Whole tensors move in blocks, so that no role holds more than its shard and one of these.
_BLOCK_ELEMENTS = 2**22


class Roles(SavingRoles, Protocol):
    """Ask it only between runs."""

    def loss_scale(self) -> float | None: ...


def server_makers(
    split: Split, workload: Workload, kind: type[Server] = Server
) -> dict[str, Callable[[], Server]]:
    """For a host to start, by the servers' names."""
    makers: dict[str, Callable[[], Server]] = {}
    for number in range(split.plan.servers):
        programs = RolePrograms.of(split.plan, split.server_programs(number))
        makers[server_role(number)] = partial(_make_server, kind, programs, number, workload)
    return makers


def _make_server(
    kind: type[Server], programs: RolePrograms, number: int, workload: Workload
) -> Server:
    return kind(programs.plan, server_state(programs, number, workload))


class Servers:
    """A split's servers together: they take and give whole tensors, and update as one."""

    def __init__(self, split: Split, host: Host, handles: Sequence[Handle[Server]]) -> None:
        self._split, self._host, self.handles = split, host, handles
        held = [parameter for parameter in split.plan.parameters if parameter.shards]
        self._arrays = arrays_of(held)
        # Each tensor that is cut among the servers, with the parameter whose cut it follows.
        self._sharded = {name: p for p in self._arrays for name in p.tensors}
        self.hash_tables = [
            ShardedTable(p, partial(self._with_shard, p.name)) for p in hash_tables_of(held)
        ]

    def update(self, task: int, ranks: Sequence[int]) -> None:
        """Applies the mean of those trainers' waiting pushes."""
        norms = {}
        if self._split.plan.tasks[task].norms:
            norms = summed_norms(ask_all(self._host, self.handles, Server.measure, ranks))
        ask_all(self._host, self.handles, Server.apply, ranks, norms)

    def load(self, start: StartingState) -> Tensors:
        """Gives each server its part. Returns the given tensors that are not cut among them."""
        for number, server in enumerate(self.handles):
            for name in filter(start.given.__contains__, self._stored_on(number)):
                shard = self._sharded[name].shard_on(number) if name in self._sharded else None
                rows = np.atleast_1d(start.given[name])[shard.rows if shard else slice(None)]
                for first, stop in _blocks(rows.shape):
                    block = np.array(rows[first:stop])
                    ask_all(self._host, [server], Server.write, name, first, block)
        if start.checkpoint:
            ask_all(self._host, self.handles, Server.restore, start.checkpoint)
        return {name: array for name, array in start.given.items() if name not in self._sharded}

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return ((p.name, self._whole(p, p.name)) for p in self._arrays)

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every stored tensor. One that several servers have whole comes once from each."""
        yield from ((name, self._whole(p, name)) for name, p in self._sharded.items())
        for number in range(len(self.handles)):
            for name, value in self._stored_on(number).items():
                if name not in self._sharded:
                    yield name, self.read(number, name).reshape(value.shape or ())

    def begin_saving(self, folder: Path) -> list[Call[None]]:
        numbered = enumerate(self.handles)
        return [
            server.call(Server.save, folder / f"{server_role(n)}.npz") for n, server in numbered
        ]

    def read(self, server: int, name: str, first: int = 0, stop: int | None = None) -> Array:
        return ask_all(self._host, [self.handles[server]], Server.read, name, first, stop)[0]

    def _with_shard(self, table: str, server: int, action: Callable[[HashShard], Answer]) -> Answer:
        return ask_all(self._host, [self.handles[server]], Server.with_shard, table, action)[0]

    def _stored_on(self, server: int) -> dict[str, Value]:
        return self._split.server_program(server, "startup").persistables()

    def _whole(self, parameter: Placement, name: str) -> Array:
        whole = np.empty(parameter.shape, numpy_dtype(parameter.dtype))
        for shard in parameter.shards:
            rows = np.atleast_1d(whole)[shard.rows]
            for first, stop in _blocks(rows.shape):
                rows[first:stop] = self.read(shard.server, name, first, stop)
        return whole


class SplitRoles:
    """Servers, and workers whose own stored tensors are averaged when the model is read."""

    def __init__(
        self,
        split: Split,
        host: Host,
        servers: Servers,
        workers: Mapping[str, Handle[Worker]],
        start: StartingState,
    ) -> None:
        """Waits for the roles, and gives them their starting state."""
        self._split, self._host, self.servers = split, host, servers
        self._names, self._workers = list(workers), list(workers.values())
        self.hash_tables = servers.hash_tables
        host.wait_until_ready()
        ask_all(host, self._workers, Worker.load, servers.load(start))
        if start.checkpoint:
            ask_all(host, self._workers, Worker.restore, start.checkpoint)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        def found() -> Iterator[tuple[str, Array]]:
            yield from self.servers.parameters()
            yield from self.worker_tensors().items()

        return with_fused(found(), self._split.startups())

    def worker_tensors(self) -> Tensors:
        """The model's tensors that no server holds, as the mean of the workers that have each."""
        copies = self._copies()
        return {name: mean_of_copies(copies[name]) for name in self._split.on_trainers()}

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every stored tensor but the hash tables'. Of the workers' own, the first copy."""
        yield from self.servers.state()
        yield from ((name, copies[0]) for name, copies in self._copies().items())

    def save(self, folder: Path) -> None:
        workers = zip(self._names, self._workers, strict=True)
        calls = [worker.call(Worker.save, folder / f"{name}.npz") for name, worker in workers]
        results(self._host, [*self.servers.begin_saving(folder), *calls])

    def loss_scale(self) -> float | None:
        name = self._split.plan.loss_scale
        if name is None:
            return None
        is_on_workers = self._split.plan.merges
        scale = self._copies()[name][0] if is_on_workers else self.servers.read(0, name)
        return float(scale.item())

    def client(self) -> None:
        return None

    def trained_clients(self) -> tuple[()]:
        return ()

    def details(self) -> Details:
        workers = ask_all(self._host, self._workers, Worker.stats)
        return stats_details(self._split.plan.mode, workers)

    def _copies(self) -> dict[str, list[Array]]:
        copies = defaultdict(list)
        for tensors in ask_all(self._host, self._workers, Worker.tensors):
            for name, array in tensors.items():
                copies[name].append(array)
        return copies


def stats_details(mode: str, workers: Sequence[WorkerStats]) -> Details:
    """The traffic is the mean for one trainer and step."""
    steps = max(sum(stats.steps for stats in workers), 1)
    return {
        "mode": mode,
        "trainer_peak_bytes": max(stats.peak_bytes for stats in workers),
        "traffic": {
            "pull_bytes": round(sum(stats.traffic.pulled for stats in workers) / steps),
            "push_bytes": round(sum(stats.traffic.pushed for stats in workers) / steps),
        },
        "cache_hit_rate": None,
    }


def _blocks(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    rows = max(1, _BLOCK_ELEMENTS // max(math.prod(shape[1:]), 1))
    return [(start, start + rows) for start in range(0, shape[0], rows)]
