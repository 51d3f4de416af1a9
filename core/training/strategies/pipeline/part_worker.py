"""A worker of a stage or a party: runs each turn of a micro-batch once its tensors have come.

Workers call each other, and never wait for an answer. So a stage works on one micro-batch while
the next stage has the one before, and no tensor passes through the driver.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ....checkpoint.parameter_files import is_finite
from ....data.batches import Batch
from ....data.parties import id_digest, misaligned
from ....data.position import Cursor
from ....execution.emulation import Emulation
from ....execution.failures import blaming_data
from ....execution.session import Session, Tensor
from ....formats.arrays import Lod, values_of
from ....formats.tensors import Array, numpy_dtype
from ....ir.dtypes import FP32, LOW
from ....ir.model import Value
from ....partition.cut.cut_plan import CutPlan
from ....passes.serving import restore_fp32
from ....passes.state import constants
from ....tables.table import Tensors
from ...gradients import scaled
from ...hosts.host import Answered, Call, Direct, Handle
from ...job import Batches
from ...roles.client import ServerClient, Traffic
from ...roles.evaluator import batch_samples, groups_of
from ...roles.pushes import Push, added
from ...roles.screening import Screen
from ...roles.server import Server
from ...roles.trainer import Worker, WorkerSetup
from .label_noise import LabelNoise
from .micro_batches import (
    BatchHeader,
    BatchShare,
    MicroBatch,
    Reply,
    ShareReport,
    divided,
    micro_sizes,
    worker_of,
)
from .part_outputs import OutputColumns, scoring_pass
from .turns import Turn, turns_of

_WorkersByPart = Sequence[Sequence[Handle["PartWorker"]]]


class LabelProtection(NamedTuple):
    """The feeds that are labels, and how much noise hides them. 0 only measures the leak."""

    feeds: Sequence[str]
    strength: float


@dataclass(frozen=True)
class PartAssignment:
    """Which worker of which part this is, and what it needs beside its programs."""

    plan: CutPlan
    part: int
    worker: int
    columns: OutputColumns
    # What it takes of a batch, and where NaN is a fault. No feeds where it reads no data.
    feeds: Sequence[Value]
    screen: Screen
    id_column: str | None
    # A party's own optimizer and parameters.
    make_server: Callable[[], Server] | None
    # Only for the party with the label.
    labels: LabelProtection | None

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
    loaded: BatchShare | None = None


class PartWorker(Worker):
    def __init__(self, setup: WorkerSetup, assignment: PartAssignment) -> None:
        super().__init__(setup, Traffic(), local=None)
        self._assignment, self._cut = assignment, assignment.plan.cut
        self._part = self._cut.parts[assignment.part]
        self._servers: Sequence[Handle[Server]] = setup.servers
        self.server = assignment.make_server() if assignment.make_server else None
        if self.server:
            # A party has no way to another's parameters.
            servers = range(self._plan.servers)
            # In the plan of a party's own folder, it is the only server.
            home = assignment.part if len(servers) > 1 else 0
            self._servers = [Direct(self.server) if n == home else _NoServer() for n in servers]
        labels = assignment.labels
        others = range(1, len(self._cut.parts))
        self._noises = {part: LabelNoise(labels.strength) for part in others} if labels else {}
        main, stored = self._runnables[0], self._state.stored
        self._outputs = [value for _, value in main.program.fetches()]
        self._training = self._pass(self._state.session, main, range(len(self._outputs)))
        self._placed = {parameter.name: parameter for parameter in self._plan.parameters}
        self._statistics = [
            n for n in stored.keys() - constants(main.program) if stored[n].is_float
        ]
        self._last_finite_statistics: Tensors = {}
        self._shares: dict[int, BatchShare] = {}
        self._clients: dict[int | None, ServerClient] = {}
        self._serial = self._sent_bytes = 0
        self._is_working = False

    def _pass(self, session: Session, main: Emulation, columns: Sequence[int]) -> _Pass:
        sent = [n for n, c in enumerate(columns) if c in self._assignment.columns.sends.values()]
        turns = turns_of(main.program, self._cut.received_by(self._part.name), sent)
        for turn in turns:
            session.keep_results(turn.program)
        return _Pass(session, main, turns, columns)

    @cached_property
    def _scoring(self) -> _Pass:
        columns = sorted(self._assignment.columns.evaluated)
        program = scoring_pass(self._mains[0], columns)
        low = {feed.name: str(feed.dtype) for feed in self._assignment.feeds if feed.dtype in LOW}
        restore_fp32(program)
        return self._pass(Session(self._workload.device), Emulation(program, {}, low), columns)

    def connect(self, peers: _WorkersByPart) -> None:
        """Gives it the workers of every part."""
        self._peers = peers

    def begin_evaluation(self, data: Batches, id_column: str | None, own: Tensors) -> None:
        self._held_out_ids = id_column
        self._held_out = data.batches(self._rank, self._plan.trainers)
        self._scoring.session.update(own)

    def held_out_cursor(self) -> Cursor:
        return self._held_out.cursor

    def lead(self, trains: bool) -> Reply:
        """As a worker of the first part, takes the next batch and sets the others to work on it."""
        batch = next(self._batches if trains else self._held_out, None)
        self._serial += 1
        if trains and batch is not None:
            self._step, self._steps_run = self._step + 1, self._steps_run + 1
        count = self._cut.micro_batches if trains else 1
        sizes = () if batch is None else micro_sizes(batch_samples(batch), count)
        header = BatchHeader(self._rank, self._serial, self._step if trains else None, sizes)
        pulled = self._pull_dense(header, self._plan.loss_scale if trains else None)
        if scale := pulled.get(self._plan.loss_scale or ""):
            header = header._replace(scale=scale.item())
        if batch is not None and (ids := self._id_column(header)):
            header = header._replace(digest=id_digest(batch, ids))
        share = self._open(header, batch, pulled)
        if batch is not None and not trains:
            share.groups = groups_of(batch, self._workload.score_names)
        others = {
            self._peer(part, header, number): None
            for part in range(1, len(self._peers))
            for number in range(len(sizes) or 1)
        }
        return self._work([(peer, header) for peer in others])

    def receive(self, header: BatchHeader, number: int, tensors: Mapping[str, Tensor]) -> Reply:
        """Some tensors of a micro-batch, or none: the news that the batch has begun."""
        known = self._shares.get(header.rank)
        if not known or known.header.serial < header.serial:
            known = self._open(header, self._aligned(header), self._pull_dense(header))
        if known.header.serial == header.serial and number in known.micro_batches:
            given = self._pass_of(header).emulation.tensors(tensors.items())
            known.micro_batches[number].held.update(given)
        return self._work()

    def undo_statistics(self) -> None:
        """Takes back what a skipped step did to running statistics, such as batch norm's."""
        self._state.session.update(self._last_finite_statistics)

    def sent_bytes(self) -> int:
        """What it has sent to other parts."""
        return self._sent_bytes

    def header(self, rank: int) -> BatchHeader:
        """That of the last batch which that worker of the first part has begun."""
        return self._shares[rank].header

    def label_leak(self) -> float | None:
        """The worst AUC with which any party could tell a label from what it was sent."""
        leaks = (noise.leak() for noise in self._noises.values())
        return max((leak for leak in leaks if leak is not None), default=None)

    def _aligned(self, header: BatchHeader) -> Batch | None:
        """A party's own columns of the rows that the first one has."""
        if not self._assignment.feeds:
            return None
        batch = next(self._batches if header.trains else self._held_out, None)
        first, own = self._cut.parts[0].name, self._part.name
        samples = 0 if batch is None else batch_samples(batch)
        when = "--eval-data"
        if header.step is not None:
            # Where the first party has run out of rows, it has not counted the step.
            when = f"step {header.step if header.sizes else header.step + 1:,}"
        if samples != sum(header.sizes):
            raise misaligned(f"in {when}, {first} has {sum(header.sizes):,} and {own} {samples:,}")
        ids = self._id_column(header)
        if batch is not None and ids and id_digest(batch, ids) != header.digest:
            raise misaligned(f"in {when}, {first} and {own} differ in {ids}")
        return batch

    def _open(self, header: BatchHeader, batch: Batch | None, pulled: Tensors) -> BatchShare:
        assignment, numbers = self._assignment, range(len(header.sizes))
        own = {
            number: MicroBatch()
            for number in numbers
            if worker_of(self._cut, assignment.part, header.rank, number) == self._rank
        }
        share = self._shares[header.rank] = BatchShare(header, own, pulled)
        share.is_reported = not share.micro_batches
        if header.scale and self._plan.loss_scale:
            pulled[self._plan.loss_scale] = np.array([header.scale], np.float32)
        if batch is not None:
            batch = {feed.name: batch[feed.name] for feed in assignment.feeds}
            if header.trains and (bad := assignment.screen.bad_feed(batch)):
                # The other parts wait for its tensors. The driver will skip the update.
                share.bad_feed, batch = bad, {n: _finite(given) for n, given in batch.items()}
            share.batches = divided(batch, header.sizes, assignment.feeds)
        statistics = {name: self._state.session.get(name) for name in self._statistics}
        if all(map(is_finite, statistics.values())):
            self._last_finite_statistics = statistics
        return share

    def _work(
        self, announcements: Sequence[tuple[Handle["PartWorker"], BatchHeader]] = ()
    ) -> Reply:
        """Announces a batch to those workers, and then runs every turn that is ready.

        In one process a peer calls back meanwhile. That inner call leaves the work to this one.
        """
        reply = Reply([], [])
        if self._is_working:
            return reply
        self._is_working = True
        try:
            for peer, header in announcements:
                reply.calls.append(peer.call(PartWorker.receive, header, 0, {}))
            while ready := next(self._ready(), None):
                reply.calls.extend(self._run_turn(*ready))
            done = [s for s in self._shares.values() if not (s.micro_batches or s.is_reported)]
            reply.reports.extend(map(self._finish, done))
        finally:
            self._is_working = False
        return reply

    def _ready(self) -> Iterator[tuple[BatchShare, int]]:
        """No micro-batch overtakes another, so that every run adds them in the same order."""
        for share in self._shares.values():
            turns, ahead = self._pass_of(share.header).turns, None
            for number, own in share.micro_batches.items():
                if own.turn != ahead and turns[own.turn].awaits <= own.held.keys():
                    yield share, number
                ahead = own.turn

    def _run_turn(self, share: BatchShare, number: int) -> list[Call[Reply]]:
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
            place = own.turn * len(self._cut.parts) + self._assignment.part
            session.seed(self._workload.seeds.step(header.step, lane, place))
        with blaming_data(self._part.name):
            found = turn.run(session, own.held) if turn.outputs or turn.program.body.ops else {}
        outputs = {current.columns[n]: tensor for n, tensor in found.items()}
        own.turn += 1
        calls = self._send(share, number, outputs)
        self._keep(share, number, outputs)
        if own.turn == len(current.turns):
            self._add_up(share, share.micro_batches.pop(number))
        return calls

    def _look_up(self, share: BatchShare, number: int) -> None:
        own, emulation = share.micro_batches[number], self._pass_of(share.header).emulation
        own.needs = self._lookups[0].needs(self._state.session, share.batches[number])
        own.held.update(emulation.tensors(own.needs.feeds.items()))
        own.rows.update(emulation.tensors(self._pull(share.header, own.needs.ids).items()))

    def _send(
        self, share: BatchShare, number: int, outputs: Mapping[int, Array | Lod]
    ) -> list[Call[Reply]]:
        header, sends, calls = share.header, self._assignment.columns.sends, []
        for part, target in enumerate(self._cut.parts):
            ends = self._part.name, target.name
            outgoing = (c for c in self._cut.crossings if (c.source, c.target) == ends)
            crossings = [c for c in outgoing if sends[c.name] in outputs]
            tensors = {c.name: outputs[sends[c.name]] for c in crossings}
            if not tensors:
                continue
            if header.trains:
                if part in self._noises:
                    tensors = self._protected(share, number, self._noises[part], tensors)
                tensors = {c.name: _in_dtype(tensors[c.name], c.dtype) for c in crossings}
                self._sent_bytes += sum(values_of(tensor).nbytes for tensor in tensors.values())
            peer = self._peer(part, header, number)
            calls.append(peer.call(PartWorker.receive, header, number, tensors))
        return calls

    def _protected(
        self, share: BatchShare, number: int, noise: LabelNoise, gradients: dict[str, Array | Lod]
    ) -> dict[str, Array | Lod]:
        assert self._assignment.labels
        batch, samples = share.batches[number], share.header.sizes[number]
        labels = {name: batch[name] for name in self._assignment.labels.feeds if name in batch}
        unit = (share.header.scale or 1.0) / (1 if self._cut.reduction == "sum" else samples)
        return noise.protected(gradients, labels, samples, unit)

    def _keep(self, share: BatchShare, number: int, outputs: Mapping[int, Array | Lod]) -> None:
        columns = self._assignment.columns
        own = share.micro_batches[number]
        sizes = share.header.sizes
        arrays = {column: values_of(tensor) for column, tensor in outputs.items()}
        part = sizes[number] / sum(sizes)
        weight = 1.0 if self._cut.reduction == "sum" else part
        if columns.loss is not None and columns.loss in arrays:
            is_total = self._outputs[columns.loss].size == 1
            share.loss += float(np.mean(arrays[columns.loss])) * (weight if is_total else part)
        share.watched |= {(n, number): arrays[c] for n, c in columns.watched.items() if c in arrays}
        for name in (name for name, column in columns.pushes.items() if column in arrays):
            gradient = arrays[columns.pushes[name]]
            own.gradients[name] = gradient if weight == 1 else np.asarray(scaled(gradient, weight))

    def _add_up(self, share: BatchShare, own: MicroBatch) -> None:
        """Dense gradients are added as they come, and a table's rows all at once."""
        needs = own.needs
        dense = {n: gradient for n, gradient in own.gradients.items() if n not in needs.ids}
        rows = {n: gradient for n, gradient in own.gradients.items() if n in needs.ids}
        share.pushes[:1] = [added([*share.pushes[:1], Push(dense, {})])]
        share.pushes.append(
            Push(needs.used(rows), needs.used(needs.ids), tallies=needs.used(needs.tallies))
        )

    def _finish(self, share: BatchShare) -> ShareReport:
        header, push, overflow = share.header, None, False
        share.is_reported = True
        if header.trains:
            push, wire = added(share.pushes), self._part.task.pushes
            gradients = {n: values_of(_in_dtype(g, wire[n])) for n, g in push.gradients.items()}
            overflow = header.scale is not None and not all(map(is_finite, gradients.values()))
            push = push._replace(gradients=gradients, scale=header.scale or 1.0)
            self._client_of(header).push(push)
        share.pushes.clear()
        sender = self._assignment.sender(header.rank)
        kept = push if self._workload.reports_gradients else None
        return ShareReport(
            header, sender, share.loss, overflow, share.bad_feed, share.watched, kept, share.groups
        )

    def _pull_dense(self, header: BatchHeader, scale: str | None = None) -> Tensors:
        names = [n for n in self._part.task.pulls if header.sizes and not self._placed[n].sparse]
        return self._pull(header, {}, names, scale)

    def _pull(
        self, header: BatchHeader, ids: Tensors, dense: Sequence[str] = (), scale: str | None = None
    ) -> Tensors:
        trains, wire = header.trains, self._part.task.pulls
        dtypes = {n: wire[n] if trains else self._placed[n].dtype for n in (*dense, *ids)}
        if scale:
            dtypes[scale] = FP32
        return self._client_of(header).fetch(dtypes, ids, trains)

    def _client_of(self, header: BatchHeader) -> ServerClient:
        """One for each leading worker's batches, whose pushes the servers keep apart."""
        rank = header.rank if header.trains else None
        if rank not in self._clients:
            sender = self._assignment.sender(header.rank)
            # Neither an evaluation nor a party's own server is traffic of the training.
            traffic = self._traffic if header.trains and not self.server else Traffic()
            self._clients[rank] = ServerClient(self._plan, self._servers, sender, traffic)
        return self._clients[rank]

    def _id_column(self, header: BatchHeader) -> str | None:
        return self._assignment.id_column if header.trains else self._held_out_ids

    def _pass_of(self, header: BatchHeader) -> _Pass:
        return self._training if header.trains else self._scoring

    def _peer(self, part: int, header: BatchHeader, number: int) -> Handle["PartWorker"]:
        return self._peers[part][worker_of(self._cut, part, header.rank, number)]


class _NoServer:
    """Stands where another party's server would."""

    def call(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Call[Any]:
        return Answered({})


def _in_dtype(tensor: Array | Lod, dtype: str) -> Array | Lod:
    with np.errstate(over="ignore"):
        values = values_of(tensor).astype(numpy_dtype(dtype), copy=False)
    return tensor._replace(values=values) if isinstance(tensor, Lod) else values


def _finite(tensor: Array | Lod) -> Array | Lod:
    values = np.nan_to_num(values_of(tensor), posinf=0, neginf=0)
    return tensor._replace(values=values) if isinstance(tensor, Lod) else values
