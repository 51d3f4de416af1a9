"""A trainer: pulls what its batch needs, runs the passes, and pushes the gradients."""

import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import write_pieces
from ...data.batches import Batch
from ...data.position import Mark
from ...execution.emulation import Emulation, for_device
from ...execution.failures import blaming_data
from ...formats.tensors import Array, numpy_dtype
from ...ir.edit import Copier
from ...ir.model import Program
from ...ir.ports import has_trait
from ...partition.plan import LOCAL, TRAINER, SplitPlan
from ...passes.biases import fuse_biases
from ...tables.lookups import Lookups
from ...tables.table import Push, TableClient, Tensors, unscaled
from ..hosts.host import Handle
from ..job import Batches, Step, Workload
from ..strategies.geo import GeoClient
from ..strategies.lookahead import Lookahead
from ..strategies.row_cache import CacheClient
from .client import AsyncClient, SyncClient
from .evaluator import ScoreFetcher, batch_samples
from .role_state import Store
from .screening import Screen
from .server import Server
from .split_evaluation import SplitEvaluator


class Usage(NamedTuple):
    steps: int
    pulled_bytes: int
    pushed_bytes: int
    peak_bytes: int


def joined(tasks: Sequence[Step]) -> Step:
    """One trainer's step, from that of each main program."""
    return tasks[0]._replace(loss=sum(t.loss for t in tasks), skipped=any(t.skipped for t in tasks))


class Trainer:
    def __init__(
        self,
        plan: SplitPlan,
        files: Mapping[str, bytes],
        workload: Workload,
        device: str,
        keeps_gradients: bool,
        rank: int,
    ) -> None:
        self._plan, self._rank, self._workload = plan, rank, workload
        self._keeps_gradients, seed = keeps_gradients, workload.seeds.startup()
        self._store = Store(plan, files, TRAINER, seed, device=device)
        self._local = Store(plan, files, TRAINER, seed, LOCAL) if plan.mode == "geo" else None
        self._lookups = [Lookups(plan, self._store, task) for task in range(len(plan.tasks))]
        mains = [self._store.program("main", task) for task in range(len(plan.tasks))]
        self._is_random = any(has_trait(op, "random") for main in mains for op in main.walk())
        self._mains = [_runnable(main, device) for main in mains]
        for main in self._mains:
            self._store.session.keep_results(main.program)
        self._device, self._fetcher = device, ScoreFetcher(mains[0], workload.score_names)
        self._fetches = [[value for _, value in main.program.fetches()] for main in self._mains]
        self._fetches[0] += [self._mains[0].values[value] for value in self._fetcher.values]
        self._screen = Screen(*mains)
        self._batch: Batch | None = None
        with suppress(OSError):
            os.chdir(workload.folder)
        self._step, self._batches = workload.first, workload.batches(rank, plan.trainers)
        self._cache: tuple[Store, Lookahead] | None = None
        if plan.cache:
            self._batches = ahead = Lookahead(self._batches, self._lookups)
            self._cache = Store(plan, files, TRAINER, seed, LOCAL), ahead

    def begin(self, servers: Sequence[Handle[Server]], lockstep: bool) -> None:
        plan, local, self._servers = self._plan, self._local, servers
        kind = SyncClient if lockstep and not local else AsyncClient
        self._remote = remote = (
            CacheClient(plan, servers, self._rank, *self._cache)
            if self._cache
            else kind(plan, servers, self._rank)
        )
        self._client: TableClient = GeoClient(plan, remote, local) if local else remote

    def compute(self, number: int, takes_batch: bool) -> Step | None:
        """Runs one task, on the next batch or the last. None once the batches have run out."""
        if takes_batch:
            self._batch = next(self._batches, None)
            self._step += self._batch is not None
        if self._batch is None:
            return None
        if skipped := self._screen.skipped(self._batch, self._rank):
            return skipped._replace(samples=batch_samples(self._batch))
        task, main, session = self._plan.tasks[number], self._mains[number], self._store.session
        rows, feeds, tallies = (
            self._cache[1].needs()[0][number]
            if self._cache
            else self._lookups[number].needs(self._batch)
        )
        pulled = self._client.pull(rows, number)
        for table in rows:
            if count := len(task.paddings(table)):
                pulled[table] = np.pad(pulled[table], ((count, 0), (0, 0)))
        if self._is_random:
            session.seed(self._workload.seeds.step(self._step, self._rank, number))
        session.update(main.tensors(pulled.items()))
        with blaming_data(f"trainer {self._rank}"):
            given = dict(main.tensors(feeds.items()))
            loss, *outputs = session.run(main.program, given, self._fetches[number])
        watched = len(outputs) - (0 if number else len(self._fetcher.values))
        outputs, scores = (
            outputs[:watched],
            () if number else self._fetcher.scores(outputs[watched:]),
        )
        gradients = {}
        for (name, dtype), gradient in zip(task.pushes.items(), outputs, strict=False):
            if name in rows:
                gradient = without_paddings(gradient, rows[name], task.paddings(name))
            gradients[name] = gradient.astype(numpy_dtype(dtype), copy=False)
        scale, overflow = None, False
        if self._plan.loss_scale:
            scale, overflow = pulled[self._plan.loss_scale].item(), outputs[-1].item()
        pushed = {name: ids for name, ids in rows.items() if name in gradients or name in tallies}
        push = Push(gradients, pushed, number, 1.0 if scale is None else scale, overflow, tallies)
        self._client.push(push)
        kept = unscaled(push, self._plan) if self._keeps_gradients else {}
        samples = batch_samples(self._batch)
        return Step(self._rank, float(np.mean(loss)), scale, overflow, kept, samples, scores)

    def run(self, until: int | None, seconds: float) -> tuple[list[Step], bool]:
        """Steps without waiting for other trainers. Also returns whether it has more to do."""
        done, end = [], time.monotonic() + seconds
        while self._step != until:
            tasks = [self.compute(number, number == 0) for number in range(len(self._mains))]
            if self._batch is None:
                break
            done.append(joined([step for step in tasks if step]))
            if self._plan.k_steps and self._step % self._plan.k_steps == 0:
                self.flush()
            if time.monotonic() >= end:
                return done, True
        # When a geo trainer merges bears on what it learns, so a mere pause must not make it.
        if not self._local or self._batch is None:
            self.flush()
        return done, False

    def begin_evaluation(self, data: Batches, own: Tensors) -> None:
        batches = data.batches(self._rank, self._plan.trainers, 0, None)
        self._evaluated: Iterator[Step | Mark] = self._evaluator.steps(
            self._rank, batches, own, self._lookups
        )

    def evaluate(self, seconds: float) -> tuple[list[Step | Mark], bool]:
        """Goes on with the evaluation, and answers as `run` does."""
        done, end = [], time.monotonic() + seconds
        for news in self._evaluated:
            done.append(news)
            if time.monotonic() >= end:
                return done, True
        return done, False

    @cached_property
    def _evaluator(self) -> SplitEvaluator:
        plan, names = self._plan, self._workload.score_names
        mains = [self._store.program("main", task) for task in range(len(plan.tasks))]
        return SplitEvaluator(plan, mains, names, self._device, self._reader())

    def _reader(self) -> SyncClient:
        return SyncClient(self._plan, self._servers, self._rank)

    def flush(self) -> None:
        self._client.flush()

    def mark(self) -> Mark:
        return self._batches.mark

    def usage(self) -> Usage:
        steps, remote = self._step - self._workload.first, self._remote
        return Usage(steps, remote.pulled_bytes, remote.pushed_bytes, _peak_memory())

    def cache_use(self) -> tuple[int, int]:
        """How many rows of the cached tables its steps needed, and how many it fetched."""
        assert isinstance(self._remote, CacheClient)
        return self._remote.needed_rows, self._remote.fetched_rows

    def tensors(self) -> Tensors:
        return {name: array for store in self._stores() for name, array in store.tensors()}

    def load(self, tensors: Tensors) -> None:
        for store in self._stores():
            store.session.update({n: array for n, array in tensors.items() if n in store.stored})

    def save(self, path: Path) -> None:
        write_pieces(path, (p for store in self._stores() for p in store.pieces(self._rank)))

    def restore(self, checkpoint: Checkpoint) -> None:
        for store in self._stores():
            store.restore(checkpoint, self._rank)

    def _stores(self) -> list[Store]:
        return [self._store, self._local] if self._local else [self._store]


def _runnable(main: Program, device: str) -> Emulation:
    """A copy, since the evaluation is cut from the program as it was written."""
    copier = Copier()
    runnable = for_device(copier.program(main), device)
    if device == "cpu":
        fuse_biases(runnable.program)
    return replace(runnable, values={v: runnable.values[c] for v, c in copier.values.items()})


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def without_paddings(gradient: Array, rows: Array, paddings: list[int]) -> Array:
    """What the kernel gave a padding row goes to the table's own row, as in the original."""
    own = gradient[len(paddings) :]
    for position, padding in enumerate(paddings):
        own[rows == padding] += gradient[position]
    return own
