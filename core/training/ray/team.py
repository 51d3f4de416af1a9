"""The running roles of one split, and what is done to all of them at once."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...data.batches import id_limits
from ...formats.programs import serialise_program
from ...formats.tensors import Array, numpy_dtype
from ...ir.model import Cell, Value
from ...partition.plan import TRAINER, Placement, server_role
from ...partition.split import Split
from .hosting import Call, Host, Role, results
from .links import summed
from .server import start_server
from .trainer import Assignment, Step, Trainer, Usage

# Whole tensors move in pieces, so that no role holds more than its shard and one of these.
_PIECE_ELEMENTS = 2**22


def trainer_name(rank: int) -> str:
    return f"{TRAINER}-{rank}"


def whole_tensors(split: Split) -> dict[str, Value]:
    """Every stored tensor, with the shape that it has in the original program."""
    programs = split.startups()
    found = {name: value for program in programs for name, value in program.persistables().items()}
    for parameter in split.plan.parameters:
        for name in (parameter.name, *parameter.state):
            found[name] = Value(Cell(name, True), found[name].dtype, parameter.shape)
    return found


def table_heights(split: Split) -> dict[str, int]:
    """For each feed of ids, the height of the smallest table in which it is looked up."""
    heights = {p.name: p.shape[0] for p in split.plan.parameters if p.sparse}
    limits: dict[str, int] = {}
    for task, main in zip(split.plan.tasks, split.mains(), strict=True):
        dense = id_limits(main)
        for name, height in (*dense.items(), *((u.ids, heights[u.table]) for u in task.lookups)):
            limits[name] = min(height, limits.get(name, height))
    return limits


class Team:
    def __init__(self, host: Host, split: Split, assignment: Assignment) -> None:
        self._host, self._split, self._cluster = host, split, split.plan
        cluster = split.plan
        self._cut = {name: p for p in cluster.parameters for name in (p.name, *p.state)}

        def files(role: str) -> dict[str, bytes]:
            return {n: serialise_program(split.programs[n]) for n in cluster.files(role)}

        makers: dict[str, Callable[[], object]] = {
            server_role(n): partial(
                start_server, cluster, files(server_role(n)), n, assignment.seed
            )
            for n in range(cluster.servers)
        }
        shared = files(TRAINER)
        for rank in range(cluster.trainers):
            makers[trainer_name(rank)] = partial(Trainer, cluster, shared, rank, assignment)
        roles = host.start(makers)
        self._roles = dict(zip(makers, roles, strict=True))
        self.servers, self.trainers = roles[: cluster.servers], roles[cluster.servers :]

    def begin(self, step: int) -> None:
        self._all(self.trainers, "begin", self.servers, step)

    def step(self, tasks: Sequence[int] = ()) -> dict[int, list[Step]]:
        """One step of all the trainers that still have a batch, by rank. By default, every task."""
        done: dict[int, list[Step]] = {}
        for position, number in enumerate(tasks or range(len(self._cluster.tasks))):
            task = self._cluster.tasks[number]
            answers = self._all(self.trainers, "compute", number, position == 0)
            ranks = [rank for rank, answer in enumerate(answers) if answer]
            for rank in ranks:
                done.setdefault(rank, []).append(answers[rank])
            if ranks and self._cluster.mode != "geo":
                norms = summed(self._all(self.servers, "measure", ranks)) if task.norms else {}
                self._all(self.servers, "apply", ranks, norms)
        if self._cluster.mode == "geo":
            self._all(self.trainers, "flush")
        return done

    def run_freely(self, until: int | None) -> Iterator[tuple[int, list[Step]]]:
        """Each step that a trainer makes at its own pace, with its rank."""

        def turn(rank: int) -> Call:
            return self.trainers[rank].call("run", until, self._host.turn_seconds)

        running = {turn(rank): rank for rank in range(len(self.trainers))}
        while running:
            rank = running.pop(call := self._host.first(list(running)))
            steps, has_more = call.result()
            if has_more:
                running[turn(rank)] = rank
            yield from ((rank, step) for step in steps)

    def load(self, tensors: Mapping[str, Array]) -> None:
        """Gives each role its part of these whole tensors."""
        cut = self._cut
        for number, server in enumerate(self.servers):
            stored = self._split.program(server_role(number), "startup").persistables()
            for name in (name for name in stored if name in tensors):
                shard = cut[name].shard_on(number) if name in cut else None
                rows = np.atleast_1d(tensors[name])[shard.rows if shard else slice(None)]
                for start, stop in _pieces(rows.shape):
                    self._all([server], "write", name, start, np.array(rows[start:stop]))
        self._all(self.trainers, "load", {n: a for n, a in tensors.items() if n not in cut})

    def parameters(self) -> Iterator[tuple[str, Array]]:
        """Each whole parameter in turn. What every trainer has of its own is averaged."""
        yield from ((p.name, self._joined(p, p.name)) for p in self._cluster.parameters)
        own = self._all(self.trainers, "tensors")
        for name, value in self._split.on_trainers().items():
            copies = [tensors[name] for tensors in own]
            mean = np.mean(copies, axis=0, dtype=np.float64) if value.is_float else copies[0]
            yield name, np.asarray(mean, copies[0].dtype)

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every stored tensor, whole. Of those that several roles have, each role's in turn."""
        cut = self._cut
        yield from ((name, self._joined(parameter, name)) for name, parameter in cut.items())
        for number, server in enumerate(self.servers):
            for name, value in (
                self._split.program(server_role(number), "startup").persistables().items()
            ):
                if name not in cut:
                    (rows,) = self._all([server], "read", name, 0, None)
                    yield name, rows.reshape(value.shape or ())
        yield from self._all(self.trainers[:1], "tensors")[0].items()

    def loss_scale(self) -> float | None:
        name = self._cluster.loss_scale
        if name and self._cluster.mode == "geo":
            return float(self._all(self.trainers[:1], "tensors")[0][name].item())
        return self._all(self.servers[:1], "read", name, 0, 1)[0].item() if name else None

    def usage(self) -> list[Usage]:
        return self._all(self.trainers, "usage")

    def save(self, folder: Path) -> None:
        self._each_on_its_file("save", folder)

    def restore(self, folder: Path) -> None:
        self._each_on_its_file("restore", folder)

    def _each_on_its_file(self, method: str, folder: Path) -> None:
        calls = [role.call(method, folder / f"{name}.npz") for name, role in self._roles.items()]
        results(self._host, calls)

    def _joined(self, parameter: Placement, name: str) -> Array:
        whole = np.empty(parameter.shape, numpy_dtype(parameter.dtype))
        for shard in parameter.shards:
            rows, server = np.atleast_1d(whole)[shard.rows], self.servers[shard.server]
            for start, stop in _pieces(rows.shape):
                (rows[start:stop],) = self._all([server], "read", name, start, stop)
        return whole

    def _all(self, roles: Sequence[Role], method: str, *arguments: Any) -> list[Any]:
        return results(self._host, [role.call(method, *arguments) for role in roles])


def _pieces(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    rows = max(1, _PIECE_ELEMENTS // max(math.prod(shape[1:]), 1))
    return [(start, start + rows) for start in range(0, shape[0], rows)]
