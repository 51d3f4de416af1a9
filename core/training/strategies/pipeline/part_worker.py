"""A worker of a stage or a party: runs each turn of a micro-batch once its tensors have come.

Workers call each other, and never wait for an answer. So a stage works on one micro-batch while
the next stage has the one before, and no tensor passes through the driver.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ....checkpoint.parameter_files import is_finite
from ....data.batches import Batch
from ....data.parties import id_digest, misaligned
from ....data.position import Mark
from ....execution.emulation import Emulation
from ....execution.failures import blaming_data
from ....execution.session import Session, Tensor
from ....formats.arrays import Lod, values_of
from ....formats.tensors import Array, numpy_dtype
from ....ir.dtypes import LOW
from ....ir.model import Value
from ....partition.cut.cut_plan import CutPlan
from ....passes.serving import restore_fp32
from ....passes.state import constants
from ....tables.table import Push, Tensors, added
from ...gradients import scaled
from ...hosts.host import Answered, Call, Direct, Handle
from ...job import Batches, Workload
from ...roles.client import SyncClient
from ...roles.evaluator import batch_samples
from ...roles.screening import Screen
from ...roles.server import Server
from ...roles.trainer import Trainer, Usage, without_paddings
from .messages import Completion, Dispatch, Receipt
from .part_outputs import Columns, scoring_pass
from .shares import MicroBatch, StageStep, divided, micro_sizes, worker_of
from .turns import Turn, turns_of

Peers = Sequence[Sequence[Handle["PartWorker"]]]


@dataclass(frozen=True)
class Post:
    """Which worker of which part this is, and what it needs beside its programs."""

    plan: CutPlan
    part: int
    worker: int
    columns: Columns
    # What it takes of a batch, and where NaN is a fault. No feeds where it reads no data.
    feeds: Sequence[Value]
    screen: Screen
    id_column: str | None
    # A party's own optimizer and parameters.
    make_server: Callable[[], Server] | None

    def sender(self, rank: int) -> int:
        """A number for its pushes, which is no rank and no other worker's."""
        counts = [part.workers for part in self.plan.cut.parts]
        return (rank + 1) * sum(counts) + sum(counts[: self.part]) + self.worker


@dataclass
class _Pass:
    """The turns of training or of an evaluation. `columns` gives each output's in training."""

    session: Session
    emulation: Emulation
    turns: list[Turn]
    columns: Sequence[int]
    # Whose parameters the session has.
    loaded: StageStep | None = None


class PartWorker(Trainer):
    def __init__(
        self,
        post: Post,
        files: Mapping[str, bytes],
        workload: Workload,
        device: str,
        keeps_gradients: bool,
    ) -> None:
        self._post, self._cut = post, post.plan.cut
        self._part = self._cut.parts[post.part]
        plan, unwatched = post.plan.uncut(self._part), replace(workload, score_names=None)
        super().__init__(plan, files, unwatched, device, keeps_gradients, post.worker)
        self.server = post.make_server() if post.make_server else None
        main = self._mains[0]
        self._training = self._pass(self._store.session, main, range(len(main.program.fetches())))
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        changed = self._store.stored.keys() - constants(main.program)
        self._statistics = [name for name in changed if self._store.stored[name].is_float]
        self._last_sound: Tensors = {}
        self._shares: dict[int, StageStep] = {}
        self._clients: dict[int | None, SyncClient] = {}
        self._serial = self._sent_bytes = 0
        self._is_working = False

    def _pass(self, session: Session, main: Emulation, columns: Sequence[int]) -> _Pass:
        sent = [n for n, c in enumerate(columns) if c in self._post.columns.sends.values()]
        turns = turns_of(main.program, self._cut.received_by(self._part.name), sent)
        for turn in turns:
            session.keep_results(turn.program)
        return _Pass(session, main, turns, columns)

    @cached_property
    def _scoring(self) -> _Pass:
        columns = sorted(self._post.columns.evaluated)
        program = scoring_pass(self._store.program("main"), columns)
        low = {feed.name: str(feed.dtype) for feed in self._post.feeds if feed.dtype in LOW}
        restore_fp32(program)
        return self._pass(Session(self._device), Emulation(program, {}, low), columns)

    def meet(self, peers: Peers, servers: Sequence[Handle[Server]]) -> None:
        self._peers, self._servers = peers, servers
        if self.server:
            # A party has no way to another's parameters.
            own = Direct(self.server)
            self._servers = [own if n == self._post.part else _Absent() for n in range(len(peers))]

    def begin_scoring(self, data: Batches, id_column: str | None, own: Tensors) -> None:
        self._held_out_ids = id_column
        self._held_out = data.batches(self._rank, self._plan.trainers, 0, None)
        self._scoring.session.update(own)

    def held_out_mark(self) -> Mark:
        return self._held_out.mark

    def lead(self, trains: bool) -> Receipt:
        """As a worker of the first part, takes the next batch and sets the others to work on it."""
        batch = next(self._batches if trains else self._held_out, None)
        self._serial += 1
        self._step += trains and batch is not None
        count = self._cut.micro_batches if trains else 1
        sizes = () if batch is None else micro_sizes(batch_samples(batch), count)
        header = Dispatch(self._rank, self._serial, self._step if trains else None, sizes)
        pulled = self._pull_dense(header, self._plan.loss_scale if trains else None)
        if scale := pulled.get(self._plan.loss_scale or ""):
            header = header._replace(scale=scale.item())
        if batch is not None and (ids := self._id_column(header)):
            header = header._replace(digest=id_digest(batch, ids))
        self._open(header, batch, pulled)
        others = {
            self._peer(part, header, number): None
            for part in range(1, len(self._peers))
            for number in range(len(sizes) or 1)
        }
        return self._work([(peer, header) for peer in others])

    def take(self, header: Dispatch, number: int, tensors: Mapping[str, Tensor]) -> Receipt:
        """Some tensors of a micro-batch, or none: the news that the batch has begun."""
        known = self._shares.get(header.rank)
        if not known or known.header.serial < header.serial:
            known = self._open(header, self._aligned(header), self._pull_dense(header))
        if known.header.serial == header.serial and number in known.micro_batches:
            given = self._pass_of(header).emulation.tensors(tensors.items())
            known.micro_batches[number].held.update(given)
        return self._work()

    def take_back(self) -> None:
        """Of a step that is skipped, what it did to running statistics."""
        self._store.session.update(self._last_sound)

    def traffic(self) -> tuple[Usage, int]:
        """Also the bytes that it has sent to other parts."""
        own = [] if self.server else [c for rank, c in self._clients.items() if rank is not None]
        pulled, pushed = sum(c.pulled_bytes for c in own), sum(c.pushed_bytes for c in own)
        return self.usage()._replace(pulled_bytes=pulled, pushed_bytes=pushed), self._sent_bytes

    def _aligned(self, header: Dispatch) -> Batch | None:
        """A party's own columns of the rows that the first one has."""
        if not self._post.feeds:
            return None
        batch = next(self._batches if header.step is not None else self._held_out, None)
        first, own = self._cut.parts[0].name, self._part.name
        samples = 0 if batch is None else batch_samples(batch)
        when = (
            "--eval-data" if header.step is None else f"step {header.step + (not header.sizes):,}"
        )
        if samples != sum(header.sizes):
            raise misaligned(f"in {when}, {first} has {sum(header.sizes):,} and {own} {samples:,}")
        ids = self._id_column(header)
        if batch is not None and ids and id_digest(batch, ids) != header.digest:
            raise misaligned(f"in {when}, {first} and {own} differ in {ids}")
        return batch

    def _open(self, header: Dispatch, batch: Batch | None, pulled: Tensors) -> StageStep:
        post, numbers = self._post, range(len(header.sizes))
        own = (n for n in numbers if worker_of(self._cut, post.part, header.rank, n) == post.worker)
        share = self._shares[header.rank] = StageStep(
            header, {n: MicroBatch() for n in own}, pulled
        )
        share.is_reported = not share.micro_batches
        if header.scale and self._plan.loss_scale:
            pulled[self._plan.loss_scale] = np.array([header.scale], np.float32)
        if batch is not None:
            batch = {feed.name: batch[feed.name] for feed in post.feeds}
            if header.step is not None and (bad := post.screen.bad_feed(batch)):
                # The other parts wait for its tensors. The driver will skip the update.
                share.bad_feed, batch = bad, {n: _finite(given) for n, given in batch.items()}
            share.batches = divided(batch, header.sizes, post.feeds)
        statistics = {name: self._store.session.get(name) for name in self._statistics}
        if all(map(is_finite, statistics.values())):
            self._last_sound = statistics
        return share

    def _work(self, news: Sequence[tuple[Handle["PartWorker"], Dispatch]] = ()) -> Receipt:
        """In one process a call comes back at once, and must leave the work to the first."""
        receipt = Receipt([], [])
        if self._is_working:
            return receipt
        self._is_working = True
        try:
            receipt.calls.extend(peer.call(PartWorker.take, header, 0, {}) for peer, header in news)
            while ready := next(self._ready(), None):
                receipt.calls.extend(self._run_turn(*ready))
            done = [s for s in self._shares.values() if not (s.micro_batches or s.is_reported)]
            receipt.reports.extend(map(self._finish, done))
        finally:
            self._is_working = False
        return receipt

    def _ready(self) -> Iterator[tuple[StageStep, int]]:
        """No micro-batch overtakes another, so that every run adds them in the same order."""
        for share in self._shares.values():
            turns, ahead = self._pass_of(share.header).turns, None
            for number, own in share.micro_batches.items():
                if own.turn != ahead and turns[own.turn].awaits <= own.held.keys():
                    yield share, number
                ahead = own.turn

    def _run_turn(self, share: StageStep, number: int) -> list[Call[Receipt]]:
        header, own = share.header, share.micro_batches[number]
        current = self._pass_of(header)
        session, turn = current.session, current.turns[own.turn]
        if share.batches and not own.turn:
            self._look_up(share, number)
        if current.loaded is not share:
            session.update(current.emulation.tensors(share.pulled.items()))
            current.loaded = share
        session.update((n, own.rows[n]) for n in own.rows if n in turn.stored)
        if self._is_random and header.step is not None:
            lane = header.rank * self._cut.micro_batches + number
            place = own.turn * len(self._cut.parts) + self._post.part
            session.seed(self._workload.seeds.step(header.step, lane, place))
        with blaming_data(self._part.name):
            found = turn.run(session, own.held) if turn.outputs or turn.program.body.ops else {}
        outputs = {current.columns[n]: tensor for n, tensor in found.items()}
        own.turn += 1
        calls = self._send(header, number, outputs)
        self._keep(share, number, outputs)
        if own.turn == len(current.turns):
            self._add_up(share, share.micro_batches.pop(number))
        return calls

    def _look_up(self, share: StageStep, number: int) -> None:
        own, emulation = share.micro_batches[number], self._pass_of(share.header).emulation
        own.ids, feeds, own.tallies = self._lookups[0].needs(share.batches[number])
        own.held.update(emulation.tensors(feeds.items()))
        for table, rows in self._pull(share.header, own.ids).items():
            count = len(self._part.task.paddings(table))
            padded = np.pad(rows, ((count, 0), (0, 0))) if count else rows
            own.rows[table] = emulation.tensor(table, padded)

    def _send(
        self, header: Dispatch, number: int, outputs: Mapping[int, Array | Lod]
    ) -> list[Call[Receipt]]:
        sends, names = self._post.columns.sends, [part.name for part in self._cut.parts]
        messages: dict[int, dict[str, Tensor]] = {}
        for c in self._cut.crossings:
            if c.source == self._part.name and (made := outputs.get(sends[c.name])) is not None:
                if header.step is not None:
                    made = _in_dtype(made, c.dtype)
                    self._sent_bytes += values_of(made).nbytes
                messages.setdefault(names.index(c.target), {})[c.name] = made
        return [
            self._peer(part, header, number).call(PartWorker.take, header, number, tensors)
            for part, tensors in messages.items()
        ]

    def _keep(self, share: StageStep, number: int, outputs: Mapping[int, Array | Lod]) -> None:
        columns, own, sizes = self._post.columns, share.micro_batches[number], share.header.sizes
        arrays = {column: values_of(tensor) for column, tensor in outputs.items()}
        part = sizes[number] / sum(sizes)
        weight = 1.0 if self._cut.reduction == "sum" else part
        if columns.loss is not None and columns.loss in arrays:
            is_total = self._fetches[0][columns.loss].size == 1
            share.loss += float(np.mean(arrays[columns.loss])) * (weight if is_total else part)
        share.watched |= {(n, number): arrays[c] for n, c in columns.watched.items() if c in arrays}
        for name in (name for name, column in columns.pushes.items() if column in arrays):
            gradient = arrays[columns.pushes[name]]
            if name in own.ids:
                gradient = without_paddings(gradient, own.ids[name], self._part.task.paddings(name))
            own.gradients[name] = gradient if weight == 1 else np.asarray(scaled(gradient, weight))

    def _add_up(self, share: StageStep, own: MicroBatch) -> None:
        """Dense gradients are added as they come, and a table's rows all at once."""
        dense = {n: gradient for n, gradient in own.gradients.items() if n not in own.ids}
        rows = {n: gradient for n, gradient in own.gradients.items() if n in own.ids}
        share.pushes[:1] = [added([*share.pushes[:1], Push(dense, {})])]
        share.pushes.append(Push(rows, own.ids, tallies=own.tallies))

    def _finish(self, share: StageStep) -> Completion:
        header, share.is_reported, push, overflow = share.header, True, None, False
        if header.step is not None:
            push, wire = added(share.pushes), self._part.task.pushes
            gradients = {n: values_of(_in_dtype(g, wire[n])) for n, g in push.gradients.items()}
            overflow = header.scale is not None and not all(map(is_finite, gradients.values()))
            push = push._replace(gradients=gradients, scale=header.scale or 1.0)
            self._client_of(header).push(push)
        share.pushes.clear()
        sender, kept = self._post.sender(header.rank), push if self._keeps_gradients else None
        return Completion(header, sender, share.loss, overflow, share.bad_feed, share.watched, kept)

    def _pull_dense(self, header: Dispatch, scale: str | None = None) -> Tensors:
        names = [n for n in self._part.task.pulls if header.sizes and not self._placed[n].sparse]
        return self._pull(header, {}, names, scale)

    def _pull(
        self, header: Dispatch, ids: Tensors, dense: Sequence[str] = (), scale: str | None = None
    ) -> Tensors:
        trains, wire = header.step is not None, self._part.task.pulls
        dtypes = {n: wire[n] if trains else self._placed[n].dtype for n in (*dense, *ids)}
        return self._client_of(header).fetch(dtypes, ids, scale, trains)

    def _client_of(self, header: Dispatch) -> SyncClient:
        rank = None if header.step is None else header.rank
        if rank not in self._clients:
            sender = self._post.sender(header.rank)
            self._clients[rank] = SyncClient(self._plan, self._servers, sender)
        return self._clients[rank]

    def _id_column(self, header: Dispatch) -> str | None:
        return self._held_out_ids if header.step is None else self._post.id_column

    def _pass_of(self, header: Dispatch) -> _Pass:
        return self._scoring if header.step is None else self._training

    def _peer(self, part: int, header: Dispatch, number: int) -> Handle["PartWorker"]:
        return self._peers[part][worker_of(self._cut, part, header.rank, number)]


class _Absent:
    def call(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Call[Any]:
        return Answered({})


def _in_dtype(tensor: Array | Lod, dtype: str) -> Array | Lod:
    with np.errstate(over="ignore"):
        values = values_of(tensor).astype(numpy_dtype(dtype), copy=False)
    return tensor._replace(values=values) if isinstance(tensor, Lod) else values


def _finite(tensor: Array | Lod) -> Array | Lod:
    values = np.nan_to_num(values_of(tensor), posinf=0, neginf=0)
    return tensor._replace(values=values) if isinstance(tensor, Lod) else values
