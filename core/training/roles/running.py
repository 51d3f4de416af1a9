"""The running roles of a split for Ray, and what is done to all of them at once."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Concatenate

import numpy as np

from ...checkpoint.loading import Checkpoint
from ...checkpoint.parameter_files import mean_of_copies, with_fused
from ...data.batches import id_limits
from ...data.position import Mark
from ...execution.emulation import is_emulated
from ...formats.programs import serialise_program
from ...formats.tensors import Array, numpy_dtype
from ...ir.model import Cell, Value
from ...partition.plan import TRAINER, Placement, server_role
from ...partition.split import Split
from ...passes.state import constants
from ...tables.hash_shard import HashStore
from ...tables.table import Tensors, tables_of
from ...tables.tallies import with_sources
from ..hosts.host import Answer, Arguments, Call, Handle, Host, Hosted, results
from ..job import Backend, Batches, Step, Workload
from ..result import Details
from ..seeds import HashedSeeds
from .client import summed
from .server import Server, start_server
from .trainer import Trainer, joined

# Whole tensors move in pieces, so that no role holds more than its shard and one of these.
_PIECE_ELEMENTS = 2**22


class RayBackend(Backend):
    """Given a task to verify, it runs just that one, in lockstep, and keeps the gradients."""

    seeding = HashedSeeds

    def __init__(self, split: Split, host: Host, device: str, verified: int | None = None) -> None:
        self._split, self._plan, self._host, self._device = split, split.plan, host, device
        plan, self._verified = split.plan, verified
        self._plain = [p for p in plan.parameters if not p.hashing]
        self.hash_tables = [p for p in plan.parameters if p.hashing]
        self._cut = {name: p for p in self._plain for name in (p.name, *p.state)}
        # Those that lead steps, and all the processes that are no servers.
        self.trainers = self._processes = plan.roles[0].processes()
        self.lockstep = plan.mode == "sync" or verified is not None
        self.emulated = is_emulated(device, *split.mains())
        self.main = split.mains()[0]
        self.feeds = with_sources(list(split.feeds().values()), self.hash_tables)
        self.id_limits, self.stored = _id_limits(split), whole_tensors(split)
        self.parameter_names = [*(p.name for p in plan.parameters), *split.on_trainers()]
        pushed = {name for task in plan.tasks for name in task.pushes}
        self.weights = plan.parameters
        self.constants = set.intersection(*map(constants, split.mains())) - pushed

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        self._done = workload.first
        self._servers, self._trainers = self._start_roles(workload)
        self._host.wait_until_ready()
        self._load(given)
        if checkpoint:
            self._all(self._servers, Server.restore, checkpoint)
            self._all(self._trainers, Trainer.restore, checkpoint)
        self._all(self._trainers, Trainer.begin, self._servers, self.lockstep)

    def _start_roles(
        self, workload: Workload
    ) -> tuple[Sequence[Handle[Server]], Sequence[Handle[Trainer]]]:
        servers = self._host.start(self._server_makers(workload))
        keeps = self._verified is not None
        trainer = partial(Trainer, self._plan, self._files(TRAINER), workload, self._device, keeps)
        makers = {name: partial(trainer, rank) for rank, name in enumerate(self.trainers)}
        return servers, self._host.start(makers)

    def _server_makers(
        self, workload: Workload, kind: type[Server] = Server
    ) -> dict[str, Callable[[], Server]]:
        plan, seeds = self._plan, workload.seeds
        return {
            role: partial(
                start_server, plan, self._files(role), role, seeds.role(n), workload.stores, kind
            )
            for n, role in enumerate(map(server_role, range(plan.servers)))
        }

    def _files(self, role: str) -> dict[str, bytes]:
        return {n: serialise_program(self._split.programs[n]) for n in self._plan.files(role)}

    def run(self, until: int | None) -> Iterator[list[Step]]:
        # A cache's trainer tells the servers itself when to update, as in async mode.
        is_free = not self.lockstep or bool(self._plan.cache and self._verified is None)
        if is_free:
            turn = self._host.turn_seconds
            yield from ([s] for s in self._freely(lambda t: t.call(Trainer.run, until, turn)))
        while not is_free and self._done != until and (steps := self._step()):
            self._done += 1
            yield steps
            if self.is_stopping:
                break

    def _step(self) -> list[Step]:
        """One step of all the trainers that still have a batch."""
        plan = self._plan
        tasks = range(len(plan.tasks)) if self._verified is None else [self._verified]
        done, has_copies = dict[int, list[Step]](), plan.mode == "geo" or plan.cache
        for position, task in enumerate(tasks):
            for step in filter(
                None, self._all(self._trainers, Trainer.compute, task, not position)
            ):
                done.setdefault(step.rank, []).append(step)
            is_sound = not any(steps[0].bad_feed for steps in done.values())
            if (ranks := list(done)) and is_sound and not has_copies:
                has_norms = plan.tasks[task].norms
                norms = summed(self._all(self._servers, Server.measure, ranks) if has_norms else [])
                self._all(self._servers, Server.apply, ranks, norms)
        if has_copies:
            self._all(self._trainers, Trainer.flush)
        return list(map(joined, done.values()))

    def _freely(
        self, turn: Callable[[Handle[Trainer]], Call[tuple[list[Answer], bool]]]
    ) -> Iterator[Answer]:
        """What the trainers do at their own pace, each in as many turns as it asks for."""
        running = {turn(trainer): trainer for trainer in self._trainers}
        while running:
            trainer = running.pop(call := self._host.first(list(running)))
            done, has_more = call.result()
            if has_more and not self.is_stopping:
                running[turn(trainer)] = trainer
            yield from done

    def settle(self) -> None:
        self._all(self._trainers, Trainer.flush)

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        self._all(self._trainers, Trainer.begin_evaluation, data, self._own_tensors())
        return self._freely(lambda t: t.call(Trainer.evaluate, self._host.turn_seconds))

    def marks(self) -> list[Mark]:
        return self._all(self._trainers, Trainer.mark)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return with_fused(self._parameters(), self._split.startups())

    def _parameters(self) -> Iterator[tuple[str, Array]]:
        yield from ((p.name, self._whole(p, p.name)) for p in self._plain)
        yield from self._own_tensors().items()

    def _own_tensors(self) -> Tensors:
        """What every trainer has of its own is averaged."""
        own = self._all(self._trainers, Trainer.tensors)
        return {n: mean_of_copies([each[n] for each in own]) for n in self._split.on_trainers()}

    def state(self) -> Iterator[tuple[str, Array]]:
        """Of the tensors that several servers have, each one's in turn."""
        yield from ((name, self._whole(parameter, name)) for name, parameter in self._cut.items())
        for number, server in enumerate(self._servers):
            for name, value in self._stored_on(number).items():
                if name not in self._cut:
                    (rows,) = self._all([server], Server.read, name, 0, None)
                    yield name, rows.reshape(value.shape or ())
        yield from self._all(self._trainers[:1], Trainer.tensors)[0].items()

    def with_store(self, table: str, server: int, action: Callable[[HashStore], Answer]) -> Answer:
        return self._all([self._servers[server]], Server.with_store, table, action)[0]

    def write_pieces(self, folder: Path) -> None:
        servers = enumerate(self._servers)
        trainers = zip(self._processes, self._trainers, strict=True)
        calls = [s.call(Server.save, folder / f"{server_role(n)}.npz") for n, s in servers]
        calls += [trainer.call(Trainer.save, folder / f"{name}.npz") for name, trainer in trainers]
        results(self._host, calls)

    def loss_scale(self) -> float | None:
        name = self._plan.loss_scale
        if name and self._plan.mode == "geo":
            return float(self._all(self._trainers[:1], Trainer.tensors)[0][name].item())
        return self._all(self._servers[:1], Server.read, name, 0, 1)[0].item() if name else None

    def details(self) -> Details:
        steps, pulled, pushed, peaks = zip(*self._all(self._trainers, Trainer.usage), strict=True)
        down, up = (round(sum(moved) / max(sum(steps), 1)) for moved in (pulled, pushed))
        return {
            "mode": self._plan.mode,
            "trainer_peak_bytes": max(peaks),
            "traffic": {"pull_bytes": down, "push_bytes": up},
            "cache_hit_rate": self._hit_rate() if self._plan.cache else None,
        }

    def _hit_rate(self) -> float:
        needed, fetched = map(sum, zip(*self._all(self._trainers, Trainer.cache_use), strict=True))
        return float(max(1 - fetched / needed, 0)) if needed else 0.0

    def stop(self) -> None:
        self._host.stop()

    def _stored_on(self, server: int) -> dict[str, Value]:
        return self._split.startup(server_role(server)).persistables()

    def _load(self, tensors: Mapping[str, Array]) -> None:
        """Gives each role its part of these whole tensors."""
        cut = self._cut
        for number, server in enumerate(self._servers):
            for name in filter(tensors.__contains__, self._stored_on(number)):
                shard = cut[name].shard_on(number) if name in cut else None
                rows = np.atleast_1d(tensors[name])[shard.rows if shard else slice(None)]
                for start, stop in _pieces(rows.shape):
                    self._all([server], Server.write, name, start, np.array(rows[start:stop]))
        self._all(self._trainers, Trainer.load, {n: a for n, a in tensors.items() if n not in cut})

    def _whole(self, parameter: Placement, name: str) -> Array:
        whole = np.empty(parameter.shape, numpy_dtype(parameter.dtype))
        for shard in parameter.shards:
            rows, server = np.atleast_1d(whole)[shard.rows], self._servers[shard.server]
            for start, stop in _pieces(rows.shape):
                (rows[start:stop],) = self._all([server], Server.read, name, start, stop)
        return whole

    def _all(
        self,
        roles: Sequence[Handle[Hosted]],
        method: Callable[Concatenate[Hosted, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Answer]:
        return results(self._host, [role.call(method, *args, **kwargs) for role in roles])


def whole_tensors(split: Split) -> dict[str, Value]:
    """Every stored tensor but the hash tables', with its shape in the original program."""
    programs = split.startups()
    found = {name: value for program in programs for name, value in program.persistables().items()}
    for parameter in (p for p in split.plan.parameters if not p.hashing):
        for name in (parameter.name, *parameter.state):
            found[name] = Value(Cell(name, True), found[name].dtype, parameter.shape)
    return found


def _id_limits(split: Split) -> dict[str, int]:
    """For each feed of ids, the bound of the smallest table in which it is looked up."""
    tables = {n: table for n, table in tables_of(split.plan).items() if not table.placement.hashing}
    limits: dict[str, int] = {}
    for task, main in zip(split.plan.tasks, split.mains(), strict=True):
        sparse = (
            (lookup.ids, tables[lookup.table].id_limit)
            for lookup in task.lookups
            if lookup.table in tables
        )
        for name, limit in (*id_limits(main).items(), *sparse):
            limits[name] = min(limit, limits.get(name, limit))
    return limits


def _pieces(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    rows = max(1, _PIECE_ELEMENTS // max(math.prod(shape[1:]), 1))
    return [(start, start + rows) for start in range(0, shape[0], rows)]
