"""A fleet trainer's life: join, step in one of the three modes, and leave."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...checkpoint.parameter_files import with_fused
from ...data.batches import Batch
from ...errors import InputError
from ...execution.failures import blaming_data
from ...formats.tensors import Array
from ...partition.fleet.fleet_plan import SHARE
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.fleet.remote_ops import LOOKUP
from ...partition.plan import TRAINER
from ...tables.table import Table, tables_of
from ..job import Step, Workload
from ..roles.evaluator import ScoreFetcher, batch_samples
from ..roles.screening import Screen
from .barrier import Barrier
from .fleet_client import FleetClient
from .fleet_geo import GeoCopy, Intercepted
from .network import ServerWatch
from .processes import FinalParameter, SendReport
from .starting_values import started_session

_VALUES_AT_ONCE = 2**20


class FleetSettings(NamedTuple):
    """What fleet's trainers read of the options."""

    timeout: int
    launch_barrier: bool
    saves: bool
    evaluates: bool

    @property
    def needs_parameters(self) -> bool:
        return self.saves or self.evaluates


class FleetTrainer:
    """It is made by the launcher, and works in a process of its own."""

    def __init__(
        self,
        split: FleetSplit,
        settings: FleetSettings,
        workload: Workload,
        endpoints: Sequence[str],
        rank: int,
    ) -> None:
        self._split, self._settings, self._workload = split, settings, workload
        self._plan, self._main, self._endpoints = split.plan, split.main, endpoints
        self._rank, self._tables = rank, tables_of(split.plan.parameters)
        lookups = (op for op in self._main.body.ops if op.kind == LOOKUP)
        self._ids = [
            (self._tables[split.plan.tables[op.attrs["table_id"]].name], ids)
            for op in lookups
            for ids in op.inputs["ids"]
        ]
        self._fetcher = ScoreFetcher(self._main, workload.score_names)
        self._fetch = [split.loss, *(ids for _, ids in self._ids), *self._fetcher.values]

    def work(self, given: Mapping[str, Array], send: SendReport) -> None:
        plan, settings, rank, seeds = self._plan, self._settings, self._rank, self._workload.seeds
        self._session = started_session(self._split, given, seeds)
        self._session.seed(seeds.role(plan.servers + rank))
        watch = ServerWatch(
            self._endpoints, settings.timeout if settings.launch_barrier else 0, send
        )
        self._client = FleetClient(plan, self._endpoints, rank, self._session)
        self._barrier = Barrier(self._client, plan, rank, settings.timeout)
        if rank == 0:
            for table in plan.dense:
                self._client.store_dense(table)
        self._barrier.arrive(wait_for_all=settings.launch_barrier)
        send(None)
        modes = {"sync": self._sync_steps, "async": self._async_steps, "geo": self._geo_steps}
        batches = self._workload.batches(rank, plan.trainers)
        for step in modes[plan.mode](self._screened(batches)):
            send(step)
        send(batches.cursor)
        self._leave(watch, send)

    def _screened(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        screen = Screen(self._main)
        for step, batch in enumerate(batches, 1):
            if feed := screen.bad_feed(batch):
                raise InputError(
                    f"in step {step:,}, trainer {self._rank} met NaN or infinity in {feed}.",
                    "Mend the data, or use the Ray runtime, which skips such a step.",
                )
            yield batch

    def _leave(self, watch: ServerWatch, send: SendReport) -> None:
        """Trainer 0 stays for the others, hands the parameters over, and stops the servers."""
        plan = self._plan
        if plan.statistics:
            own = [self._session.get(name).ravel() for name in plan.statistics]
            self._client.send(plan.statistics_table, np.concatenate(own) / plan.trainers)
        self._client.flush()
        if self._rank:
            watch.expect_stop()
        self._barrier.finish()
        if self._rank == 0:
            self._barrier.wait_until_all_finish()
            if self._settings.needs_parameters:
                for name, array in with_fused(self._parameters(), [self._split.startup(TRAINER)]):
                    send(FinalParameter(name, array))
                send(None)
            watch.expect_stop()
            self._client.stop_servers()

    def _sync_steps(self, batches: Iterator[Batch]) -> Iterator[Step]:
        """A trainer that has run out of batches attends the others' steps, and sends nothing."""
        is_pending = False
        while True:
            batch = next(batches, None)
            working = self._barrier.wait(batch is not None)
            if is_pending:
                self._client.barrier()
            if not working:
                return
            if batch is not None:
                self._session.set(SHARE, np.array([1 / working], np.float32))
                yield self._run(batch)
            # No row may change until every trainer has looked up its own.
            self._barrier.wait(batch is not None)
            self._client.flush()
            is_pending = True

    def _async_steps(self, batches: Iterator[Batch]) -> Iterator[Step]:
        for batch in batches:
            yield self._run(batch)
            self._barrier.heartbeat()

    def _geo_steps(self, batches: Iterator[Batch]) -> Iterator[Step]:
        watched = [value.name for value in self._fetcher.values]
        program = Intercepted(self._main, self._plan, self._session, watched)
        local = GeoCopy(self._plan, self._session, self._client)
        self._pull()
        for step, batch in enumerate(batches, 1):
            self._session.update(batch)
            yield self._step(batch, program.run(local), list(map(self._session.get, watched)))
            if step % self._plan.k_steps == 0:
                local.flush()
                self._pull()
            self._barrier.heartbeat()
        local.flush()

    def _run(self, batch: Batch) -> Step:
        self._pull()
        with blaming_data("the program"):
            loss, *fetched = self._session.run(self._main, batch, self._fetch)
        for (table, _), ids in zip(self._ids, fetched, strict=False):
            table.checked(ids)
        return self._step(batch, loss, fetched[len(self._ids) :])

    def _step(self, batch: Batch, loss: Array, watched: Sequence[Array]) -> Step:
        samples, scores = batch_samples(batch), self._fetcher.scores(watched)
        return Step(self._rank, float(np.mean(loss)), samples=samples, scores=scores)

    def _pull(self) -> None:
        for table in self._plan.dense:
            self._client.pull_dense(table)

    def _parameters(self) -> Iterator[tuple[str, Array]]:
        plan, session = self._plan, self._session
        self._pull()
        if plan.statistics:
            means = self._client.read(plan.statistics_table, sum(plan.statistics.values()))
            for name, size in plan.statistics.items():
                own, mean, means = session.get(name), means[:size], means[size:]
                session.set(name, mean.reshape(own.shape).astype(own.dtype))
        for name in plan.shapes:
            yield (
                name,
                self._whole(self._tables[name]) if name in self._tables else session.get(name),
            )

    def _whole(self, table: Table) -> Array:
        whole = table.zeros(table.height)
        count = max(_VALUES_AT_ONCE // table.width, 1)
        for start in range(0, table.height, count):
            ids = np.arange(start, min(start + count, table.height))
            whole[ids] = self._client.pull({table.name: ids})[table.name]
        return whole
