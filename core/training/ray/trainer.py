"""A trainer: pulls what its batch needs, runs the passes, and pushes the gradients."""

import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ...data.batches import Batch, Generator
from ...errors import InputError
from ...execution.emulation import for_device
from ...execution.failures import blaming_data
from ...execution.session import Tensor
from ...formats.arrays import values_of
from ...formats.tensors import Array, numpy_dtype
from ...ir.ports import has_trait
from ...partition.plan import LOCAL, TRAINER, SplitPlan, Task
from ...partition.split import batch_feeds
from ..parameter_files import write_save
from .geo import GeoLink
from .hosting import Role
from .links import AsyncLink, Link
from .server import Push, Tensors
from .store import Store, derived_seed


class Step(NamedTuple):
    loss: float
    scale: float
    overflow: bool


class Usage(NamedTuple):
    pulled_bytes: int
    pushed_bytes: int
    peak_bytes: int


class Data(Protocol):
    def batches(self, rank: int, trainers: int, start: int, steps: int | None) -> Iterator[Batch]:
        """One trainer's batches, from the step `start` up to `steps`."""


@dataclass(frozen=True)
class Assignment:
    """`data` is the rows themselves, or a generator's name, which is looked up from `folder`."""

    data: Data | str
    folder: Path
    steps: int | None
    seed: int
    device: str
    # Whether the trainers step together, whatever the mode of the split.
    lockstep: bool


def step_seed(seed: int, rank: int, step: int, task: int) -> int:
    """With a seed for each step, a resumed run draws what an unbroken one does."""
    return derived_seed(seed, 2, rank, step, task)


class Trainer:
    def __init__(
        self, cluster: SplitPlan, files: Mapping[str, bytes], rank: int, assignment: Assignment
    ) -> None:
        self._cluster, self._rank, self._assignment = cluster, rank, assignment
        # One seed for all, so that frozen parameters are the same on every trainer.
        seed = derived_seed(assignment.seed, 0)
        self._store = Store(cluster, files, TRAINER, seed, device=assignment.device)
        self._local = Store(cluster, files, TRAINER, seed, LOCAL) if cluster.mode == "geo" else None
        self._heights = {p.name: p.shape[0] for p in cluster.parameters if p.sparse}
        mains = [self._store.program("main", task) for task in range(len(cluster.tasks))]
        self._feeds = list(batch_feeds(cluster, self._store.program).values())
        self._is_random = any(has_trait(op, "random") for main in mains for op in main.walk())
        self._mains = [for_device(main, assignment.device) for main in mains]
        self._batch: Batch | None = None

    def begin(self, servers: Sequence[Role], step: int) -> None:
        cluster, assignment = self._cluster, self._assignment
        self._link: Link | GeoLink
        if self._local:
            self._link = GeoLink(cluster, AsyncLink(cluster, servers, self._rank), self._local)
        else:
            self._link = (Link if assignment.lockstep else AsyncLink)(cluster, servers, self._rank)
        data: Data
        if isinstance(assignment.data, str):
            with suppress(OSError):
                os.chdir(assignment.folder)
            data = Generator(assignment.data, self._feeds, {})
        else:
            data = assignment.data
        self._step = step
        self._batches: Iterator[Batch] = data.batches(
            self._rank, cluster.trainers, step, assignment.steps
        )

    def compute(self, number: int, takes_batch: bool) -> Step | None:
        """Runs one task, on the next batch or the last. None once the batches have run out."""
        if takes_batch:
            self._batch = next(self._batches, None)
            self._step += self._batch is not None
        if self._batch is None:
            return None
        task, main, session = self._cluster.tasks[number], self._mains[number], self._store.session
        rows, slots = self._look_up(number, task, self._batch)
        pulled = self._link.pull(number, rows)
        for table in rows:
            if count := len(task.paddings(table)):
                pulled[table] = np.pad(pulled[table], ((count, 0), (0, 0)))
        if self._is_random:
            session.seed(step_seed(self._assignment.seed, self._rank, self._step, number))
        session.update(main.tensors(pulled.items()))
        feeds: dict[str, Tensor] = {**self._batch, **slots}
        with blaming_data(f"trainer {self._rank}"):
            loss, *outputs = session.run(main.program, dict(main.tensors(feeds.items())))
        gradients = {}
        for (name, dtype), gradient in zip(task.pushes.items(), outputs, strict=False):
            if name in rows:
                gradient = _without_paddings(gradient, rows[name], task.paddings(name))
            gradients[name] = gradient.astype(numpy_dtype(dtype), copy=False)
        scale, overflow = 1.0, False
        if self._cluster.loss_scale:
            scale, overflow = pulled[self._cluster.loss_scale].item(), outputs[-1].item()
        pushed = {name: ids for name, ids in rows.items() if name in gradients}
        self._link.push(Push(number, gradients, pushed, scale, overflow))
        return Step(float(np.mean(loss)), scale, overflow)

    def run(self, until: int | None, seconds: float) -> tuple[list[list[Step]], bool]:
        """Steps without waiting for other trainers. Also returns whether it has more to do."""
        done, end = [], time.monotonic() + seconds
        while self._step != until:
            tasks = [self.compute(number, number == 0) for number in range(len(self._mains))]
            if self._batch is None:
                break
            done.append([step for step in tasks if step])
            if self._cluster.k_steps and self._step % self._cluster.k_steps == 0:
                self.flush()
            if time.monotonic() >= end:
                return done, True
        self.flush()
        return done, False

    def flush(self) -> None:
        self._link.flush()

    def usage(self) -> Usage:
        return Usage(self._link.traffic.pulled, self._link.traffic.pushed, _peak_memory())

    def tensors(self) -> Tensors:
        return {name: array for store in self._stores() for name, array in store.tensors()}

    def load(self, tensors: Tensors) -> None:
        for store in self._stores():
            store.session.update({n: array for n, array in tensors.items() if n in store.stored})

    def save(self, path: Path) -> None:
        write_save(path, self.tensors().items())

    def restore(self, path: Path) -> None:
        for store in self._stores():
            store.restore(path)

    def _stores(self) -> list[Store]:
        return [self._store, self._local] if self._local else [self._store]

    def _look_up(self, number: int, task: Task, batch: Batch) -> tuple[Tensors, Tensors]:
        """The rows of each table that the batch needs, and each lookup's places among them."""
        found = dict(batch)
        if task.computes_ids:
            program = self._store.program("ids", number)
            names = (name for name, _ in program.fetches())
            found = dict(zip(names, self._store.session.run(program, batch), strict=True))
        rows, slots = {}, {}
        for table in dict.fromkeys(lookup.table for lookup in task.lookups):
            lookups = [lookup for lookup in task.lookups if lookup.table == table]
            ids = [values_of(found[lookup.ids]) for lookup in lookups]
            joined = np.concatenate([own.ravel() for own in ids], dtype=np.int64)
            rows[table], places = np.unique(joined, return_inverse=True)
            self._check_ids(table, rows[table])
            paddings, start = task.paddings(table), 0
            for lookup, own in zip(lookups, ids, strict=True):
                own_places = places[start : start + own.size].reshape(own.shape) + len(paddings)
                if lookup.padding is not None:
                    own_places[own == lookup.padding] = paddings.index(lookup.padding)
                slots[lookup.slots] = own_places.astype(own.dtype, copy=False)
                start += own.size
        return rows, slots

    def _check_ids(self, table: str, rows: Array) -> None:
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self._heights[table]:
            raise InputError(
                f"a batch of trainer {self._rank} looks up the rows {rows[0]} to {rows[-1]} "
                f"in {table}, which has {self._heights[table]:,}.",
                "Check the ids.",
            )


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _without_paddings(gradient: Array, rows: Array, paddings: list[int]) -> Array:
    """What the kernel gave a padding row goes to the table's own row, as in the original."""
    own = gradient[len(paddings) :]
    for position, padding in enumerate(paddings):
        own[rows == padding] += gradient[position]
    return own
