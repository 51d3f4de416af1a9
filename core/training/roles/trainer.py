"""A trainer: pulls what its batch needs, runs the model, and pushes the gradients."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import write_pieces
from ...data.batches import Batch
from ...data.position import Cursor, Reading
from ...execution.failures import blaming_data
from ...formats.tensors import Array, numpy_dtype
from ...ir.ports import has_trait
from ...partition.plan import LOCAL, SplitPlan
from ...passes.lookup_fusion import fuse_lookups
from ...tables.lookups import Lookups, Needs
from ...tables.table import Tensors, tables_of
from ..hosts.host import Handle
from ..job import Batches, Step, Workload
from ..tuning import tuned
from .client import ParameterClient, ServerClient, Traffic
from .evaluator import Evaluator, ScoreFetcher, batch_samples
from .pushes import Push
from .role_state import RolePrograms, RoleState
from .screening import Screen
from .server import Server

_Report = TypeVar("_Report")
# Reads parameters for an evaluation: those dtypes, and of a table the rows of those ids.
Reader = Callable[[Mapping[str, str], Mapping[str, Array]], Tensors]


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker is made from, in whichever process that happens."""

    programs: RolePrograms
    workload: Workload
    servers: Sequence[Handle[Server]]
    rank: int

    @property
    def plan(self) -> SplitPlan:
        return self.programs.plan

    def local_state(self) -> RoleState:
        """For the programs with which a trainer updates parameters by itself."""
        return RoleState(self.programs, self.workload.seeds.startup(), f"{LOCAL}startup")


class WorkerStats(NamedTuple):
    steps: int
    traffic: Traffic
    peak_bytes: int


def _peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@dataclass(frozen=True)
class TurnResult(Generic[_Report]):
    """What a worker did in the time that it was given, and whether it has more to do."""

    reports: list[_Report]
    has_more: bool


class Worker:
    """A role that runs the model, or a part of it, on its share of the data.

    `local` holds what it updates by itself, which goes into checkpoints with its other tensors.
    """

    def __init__(self, setup: WorkerSetup, traffic: Traffic, local: RoleState | None) -> None:
        plan, workload = setup.plan, setup.workload
        self._plan, self._workload, self._rank, self._traffic = plan, workload, setup.rank, traffic
        self._state = RoleState(setup.programs, workload.seeds.startup(), device=workload.device)
        self._states = [self._state, local] if local else [self._state]
        self._tables, self._tasks = tables_of(plan.parameters), setup.programs.tasks
        self._lookups = [self._fused_lookups(task) for task in range(len(self._tasks))]
        # As they were written, and as this device runs them.
        self._mains = [self._state.program("main", task) for task in range(len(self._tasks))]
        self._runnables = [tuned(main, workload.device) for main in self._mains]
        self._is_random = any(has_trait(op, "random") for main in self._mains for op in main.walk())
        with suppress(OSError):
            os.chdir(workload.folder)
        self._batches = workload.batches(setup.rank, plan.trainers)
        # The job's step that it has reached, and how many of them it has run itself.
        self._step, self._steps_run = workload.first, 0

    def cursor(self) -> Cursor:
        return self._batches.cursor

    def stats(self) -> WorkerStats:
        return WorkerStats(self._steps_run, self._traffic, _peak_memory())

    def tensors(self) -> Tensors:
        """The stored tensors that no server holds, such as batch norm's statistics."""
        return {name: array for state in self._states for name, array in state.tensors().items()}

    def load(self, tensors: Tensors) -> None:
        for state in self._states:
            state.load(tensors)

    def save(self, path: Path) -> None:
        write_pieces(path, (piece for state in self._states for piece in state.pieces(self._rank)))

    def restore(self, checkpoint: Checkpoint) -> None:
        for state in self._states:
            state.restore_tensors(checkpoint, self._rank)

    def _fused_lookups(self, number: int) -> Lookups:
        """Rewrites the task's main program, so it comes before anything else reads that."""
        task, main = self._tasks[number], self._state.program("main", number)
        ids_program = self._state.program("ids", number) if task.computes_ids else None
        joined = fuse_lookups(main, {lookup.slots for lookup in task.lookups})
        return Lookups(self._tables, main, task.lookups, ids_program, joined)


class Trainer(Worker):
    """Its mode lies in its `client`, and in whether it is told to `compute` a step or to `run`."""

    def __init__(
        self,
        setup: WorkerSetup,
        client: ParameterClient,
        traffic: Traffic,
        local: RoleState | None = None,
    ) -> None:
        super().__init__(setup, traffic, local)
        self._client, self._servers = client, setup.servers
        self._fetcher = ScoreFetcher(self._mains[0], setup.workload.score_names)
        self._outputs = [[v for _, v in main.program.fetches()] for main in self._runnables]
        self._watched = [self._runnables[0].values[value] for value in self._fetcher.values]
        for main in self._runnables:
            self._state.session.keep_results(main.program)
        self._screen = Screen(*self._mains)
        self._batch: Batch | None = None
        self._evaluation: Iterator[Step | Cursor] = iter(())

    def compute(self, task: int, takes_batch: bool) -> Step | None:
        """Runs one task, on the next batch or the last. None once the batches have run out."""
        if takes_batch:
            self._batch = next(self._batches, None)
            if self._batch is not None:
                self._step, self._steps_run = self._step + 1, self._steps_run + 1
        if self._batch is None:
            return None
        step = self._screen.skipped(self._batch, self._rank) or self._train(task, self._batch)
        return step._replace(samples=batch_samples(self._batch))

    def run(self, until: int | None, seconds: float) -> TurnResult[Step]:
        """Steps without waiting for other trainers."""
        done, end = [], time.monotonic() + seconds
        merge_every = self._plan.k_steps
        while self._step != until:
            tasks = [self.compute(task, takes_batch=task == 0) for task in range(len(self._mains))]
            if self._batch is None:
                break
            done.append(step_of_tasks([step for step in tasks if step]))
            if merge_every and self._step % merge_every == 0:
                self.flush()
            if time.monotonic() >= end:
                return TurnResult(done, has_more=True)
        # When a trainer merges its copy bears on what it learns, so a mere pause must not make it.
        if not merge_every or self._batch is None:
            self.flush()
        return TurnResult(done, has_more=False)

    def flush(self) -> None:
        self._client.flush()

    def begin_evaluation(self, data: Batches, own: Tensors) -> None:
        """`own` has the stored tensors that no server holds."""
        batches = data.batches(self._rank, self._plan.trainers)
        self._evaluation = self._scored(batches, own, self._held_out_reader())

    def evaluate(self, seconds: float) -> TurnResult[Step | Cursor]:
        """Goes on with the evaluation, which ends with its cursor."""
        done, end = [], time.monotonic() + seconds
        for report in self._evaluation:
            done.append(report)
            if time.monotonic() >= end:
                return TurnResult(done, has_more=True)
        return TurnResult(done, has_more=False)

    def _train(self, task: int, batch: Batch) -> Step:
        main, session = self._runnables[task], self._state.session
        needs = self._needs(task, batch)
        pulled = self._client.pull(needs.ids, task)
        session.update(main.tensors(pulled.items()))
        if self._is_random:
            session.seed(self._workload.seeds.step(self._step, self._rank, task))
        # A main program returns its loss, its gradients and, if it scales them, an overflow flag.
        outputs, watched = self._outputs[task], self._watched if task == 0 else []
        with blaming_data(f"trainer {self._rank}"):
            feeds = dict(main.tensors(needs.feeds.items()))
            found = session.run(main.program, feeds, [*outputs, *watched])
        pushes = zip(self._plan.tasks[task].pushes.items(), found[1:], strict=False)
        gradients = {
            n: array.astype(numpy_dtype(dtype), copy=False) for (n, dtype), array in pushes
        }
        ids = {n: own for n, own in needs.ids.items() if n in gradients or n in needs.tallies}
        push = Push(needs.used(gradients), needs.used(ids), task, tallies=needs.used(needs.tallies))
        scale_name = self._plan.loss_scale
        scale = pulled[scale_name].item() if scale_name else None
        if scale is not None:
            push = push._replace(scale=scale, overflow=found[len(outputs) - 1].item())
        self._client.push(push)
        reported = push.unscaled(self._tables) if self._workload.reports_gradients else {}
        scores = self._fetcher.scores(found[len(outputs) :]) if watched else ()
        loss = float(np.mean(found[0]))
        return Step(self._rank, loss, scale, push.overflow, reported, scores=scores)

    def _needs(self, task: int, batch: Batch) -> Needs:
        return self._lookups[task].needs(self._state.session, batch)

    def _held_out_reader(self) -> Reader:
        """A client of its own, so that training's traffic and waiting pushes stay as they are."""
        client = ServerClient(self._plan, self._servers, self._rank, Traffic())
        return lambda dtypes, ids: client.fetch(dtypes, ids, trains=False)

    def _scored(self, batches: Reading, own: Tensors, read: Reader) -> Iterator[Step | Cursor]:
        dtypes = {parameter.name: parameter.dtype for parameter in self._plan.parameters}
        for evaluator in self._evaluators:
            dense = [n for n in evaluator.stored if n in dtypes and n not in self._tables]
            evaluator.session.update({n: own[n] for n in evaluator.stored if n in own})
            evaluator.session.update(read({name: dtypes[name] for name in dense}, {}))
        for batch in batches:
            tasks = []
            for evaluator, lookups in zip(self._evaluators, self._lookups, strict=True):
                needs = lookups.needs(self._state.session, batch)
                evaluator.session.update(read({n: dtypes[n] for n in needs.ids}, needs.ids))
                tasks.append(evaluator.step(self._rank, batch, needs.feeds))
            yield step_of_tasks(tasks)
        yield batches.cursor

    @cached_property
    def _evaluators(self) -> list[Evaluator]:
        """Only the first task is scored."""
        evaluators = []
        for task, main in enumerate(self._mains):
            fetcher = self._fetcher if task == 0 else ScoreFetcher(main, None)
            evaluators.append(Evaluator(main, main.fetches()[0][1], fetcher, self._workload.device))
        return evaluators


def step_of_tasks(tasks: Sequence[Step]) -> Step:
    """One trainer's step, from that of each main program."""
    return tasks[0]._replace(loss=sum(t.loss for t in tasks), skipped=any(t.skipped for t in tasks))
