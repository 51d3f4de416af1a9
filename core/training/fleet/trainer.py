"""A trainer's life: join, step in one of the three modes, and leave."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...data.batches import Batch
from ...execution.failures import blaming_data
from ...execution.session import Session
from ...formats.tensors import Array
from ...partition.fleet.plan import SHARE, FleetTable
from ...partition.fleet.remote_ops import LOOKUP
from ...partition.fleet.split import FleetSplit
from ...partition.plan import TRAINER
from ..job import TrainOptions
from ..parameter_files import with_fused, write_save
from .client import Client
from .local_steps import Intercepted, LocalCopy, check_ids
from .meetings import Meetings
from .network import ServerWatch
from .processes import Tell
from .starting_values import started_session

_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Assets:
    """What all trainers of a job are given."""

    folder: FleetSplit
    options: TrainOptions
    endpoints: Sequence[str]
    init: Mapping[str, Array]
    batches: Callable[[int], Iterator[Batch]]


def train(assets: Assets, rank: int, tell: Tell) -> float:
    """Tells each step's loss, and returns the seconds spent in steps."""
    options = assets.options
    session = started_session(assets.folder, assets.init, options.seed)
    session.seed(options.seed + assets.folder.plan.servers + 1 + rank)
    watch = ServerWatch(assets.endpoints, options.timeout if options.launch_barrier else 0, tell)
    trainer = _Trainer(assets, rank, session)
    trainer.join()
    start = time.perf_counter()
    for loss in trainer.steps(assets.batches(rank)):
        tell(float(np.mean(loss)))
    seconds = time.perf_counter() - start
    trainer.leave(watch)
    return seconds


class _Trainer:
    def __init__(self, assets: Assets, rank: int, session: Session) -> None:
        self._options = assets.options
        self._main = assets.folder.main
        self._startup = assets.folder.startup(TRAINER)
        self._layout = layout = assets.folder.plan
        self._rank = rank
        self._session = session
        self._client = Client(layout, assets.endpoints, rank, session)
        self._meetings = Meetings(self._client, layout, rank, assets.options.timeout)
        lookups = (op for op in self._main.body.ops if op.kind == LOOKUP)
        self._ids = [
            (layout.tables[op.attrs["table_id"]], v) for op in lookups for v in op.inputs["ids"]
        ]
        self._fetch = [assets.folder.loss, *(ids for _, ids in self._ids)]

    def join(self) -> None:
        if self._rank == 0:
            for table in self._layout.dense:
                self._client.store(table)
        self._meetings.arrive(wait_for_all=self._options.launch_barrier)

    def steps(self, batches: Iterator[Batch]) -> Iterator[Array]:
        modes = {"sync": self._in_step, "async": self._on_arrival, "geo": self._locally}
        return modes[self._layout.mode](batches)

    def leave(self, watch: ServerWatch) -> None:
        """Trainer 0 stays for the others, saves, and stops the servers."""
        layout = self._layout
        if layout.statistics:
            own = [self._session.get(name).ravel() for name in layout.statistics]
            self._client.send(layout.statistics_table, np.concatenate(own) / layout.trainers)
        self._client.flush()
        if self._rank:
            watch.expect_stop()
        self._meetings.finish()
        if self._rank == 0:
            self._meetings.wait_until_all_finish()
            if self._options.save:
                write_save(self._options.save, with_fused(self._parameters(), [self._startup]))
            watch.expect_stop()
            self._client.stop_servers()

    def _in_step(self, batches: Iterator[Batch]) -> Iterator[Array]:
        """A trainer that has run out of batches attends the others' steps, and sends nothing."""
        is_pending = False
        while True:
            batch = next(batches, None)
            working = self._meetings.meet(batch is not None)
            if is_pending:
                self._client.barrier()
            if not working:
                return
            if batch is not None:
                self._session.set(SHARE, np.array([1 / working], np.float32))
                yield self._run(batch)
            # No row may change until every trainer has looked up its own.
            self._meetings.meet(batch is not None)
            self._client.flush()
            is_pending = True

    def _on_arrival(self, batches: Iterator[Batch]) -> Iterator[Array]:
        for batch in batches:
            yield self._run(batch)
            self._meetings.show_life()

    def _locally(self, batches: Iterator[Batch]) -> Iterator[Array]:
        program = Intercepted(self._main, self._layout, self._session)
        local = LocalCopy(self._layout, self._session, self._client)
        self._pull()
        for step, batch in enumerate(batches, 1):
            self._session.update(batch)
            yield program.run(local)
            if step % self._layout.k_steps == 0:
                local.merge()
                self._client.flush()
                self._pull()
            self._meetings.show_life()
        local.merge()

    def _run(self, batch: Batch) -> Array:
        self._pull()
        with blaming_data("the program"):
            loss, *looked_up = self._session.run(self._main, batch, self._fetch)
        for (table, _), ids in zip(self._ids, looked_up, strict=True):
            check_ids(table, ids)
        return np.asarray(loss)

    def _pull(self) -> None:
        for table in self._layout.dense:
            self._client.pull(table)

    def _parameters(self) -> Iterator[tuple[str, Array]]:
        layout, session = self._layout, self._session
        self._pull()
        if layout.statistics:
            means = self._client.read(layout.statistics_table, sum(layout.statistics.values()))
            for name, size in layout.statistics.items():
                own, mean, means = session.get(name), means[:size], means[size:]
                session.set(name, mean.reshape(own.shape).astype(own.dtype))
        sparse = {table.name: table for table in layout.sparse}
        for name in layout.shapes:
            yield name, self._whole(sparse[name]) if name in sparse else session.get(name)

    def _whole(self, table: FleetTable) -> Array:
        whole = np.empty((table.height, table.width), np.float32)
        count = max(_VALUES_AT_ONCE // table.width, 1)
        for start in range(0, table.height, count):
            ids = np.arange(start, min(start + count, table.height))
            whole[start : start + count] = self._client.pull_rows(table, ids)
        return whole
