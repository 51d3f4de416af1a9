"""One party's side of each step. It is the worker of a pipeline whose other parts are elsewhere.

The label's owner begins each batch, and the others check that it is the one at which they stand.
So nobody can be made to send more than the agreed steps and evaluations take.
"""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from ...analysis.scoring import label_feeds
from ...data.position import Cursor
from ...execution.session import Tensor
from ...formats.arrays import values_of
from ...formats.tensors import numpy_dtype
from ...ir.dataflow import upstream
from ...ir.model import Cell, Program
from ...partition.hashed.initialisers import initialiser_of
from ...partition.parties.party_split import PREFIX, PartySplit
from ...partition.placement import Placement
from ...partition.plan import server_role
from ...passes.rates import last_values
from ...tables.table import Tensors
from ..hosts.host import Answered, Call, Direct, OneProcess
from ..hosts.tls_connections import violation
from ..job import Batches, Job, StartingState, Step, Workload
from ..result import Details
from ..roles.client import bytes_of
from ..roles.evaluator import ScoreFetcher
from ..roles.role_state import RolePrograms, RoleState
from ..roles.screening import Screen
from ..roles.server import Server
from ..roles.split_roles import Servers, SplitRoles
from ..roles.trainer import WorkerSetup
from ..strategies.pipeline.micro_batches import BatchHeader, Reply, ShareReport, micro_sizes
from ..strategies.pipeline.part_outputs import own_watched
from ..strategies.pipeline.part_worker import LabelProtection, PartAssignment, PartWorker
from ..strategies.pipeline.pipeline_strategy import joined_step, label_summary
from ..strategies.strategy import IsStopping, Summary
from .crossing_tensors import ExpectedTensors, send_tensors
from .messages import Begin, Outcome
from .peers import Peers

_RANDOM_KINDS = ("uniform", "gaussian", "truncated_gaussian_random")
_SEEDED_START = (
    "with --label-privacy off, starting weights follow from --seed, so the label's owner may read "
    "this party's columns; give --label-privacy 1 here to refuse such a run"
)


@dataclass(frozen=True)
class _RemoteParty:
    """The handle of another party's worker. What is handed to it goes out as a plain message."""

    peers: Peers
    name: str

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Call[Any]:
        assert method is PartWorker.receive
        self._send(*args, **kwargs)
        return Answered(Reply([], []))

    def _send(self, header: BatchHeader, number: int, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            send_tensors(self.peers, self.name, number, tensors)
        else:
            self.peers.send(self.name, Begin(header.step, sum(header.sizes), header.scale))


class _OwnRoles(SplitRoles):
    """Only the label's owner stores the loss scale. The others hear it with each batch."""

    scale: float | None = None
    stores_scale = False

    def loss_scale(self) -> float | None:
        return super().loss_scale() if self.stores_scale else self.scale


class PartyStrategy:
    def __init__(
        self,
        job: Job,
        split: PartySplit,
        peers: Peers,
        label_privacy: float,
        workload: Workload,
        start: StartingState,
    ) -> None:
        plan, host = split.plan, OneProcess()
        self._split, self._plan, self._peers, self._privacy = split, plan, peers, label_privacy
        self._fetcher = ScoreFetcher(job.main, workload.score_names if peers.leads else None)
        self._first = self._step = workload.first
        self._serial = self._received_bytes = 0
        # It stays set if a request to stop cuts an evaluation short, with which the others go on.
        self._is_evaluating = False
        self._worker = worker = self._make_worker(job, workload)
        assert worker.server
        self._server = worker.server
        names = (part.name.removeprefix(PREFIX) for part in plan.cut.parts)
        worker.connect([[_RemoteParty(peers, name)] for name in names])
        servers = Servers(split, host, [Direct(self._server)])
        self.roles = _OwnRoles(split, host, servers, {plan.party.name: Direct(worker)}, start)
        self.roles.stores_scale = peers.leads

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        """A request to stop takes effect after the next step, in which the others hear of it."""
        while self._step != until and not (self._peers.all_stop or self._is_evaluating):
            if (report := self._batch(trains=True)) is None:
                return
            self._step += 1
            yield [self._update(report, is_stopping())]

    def settle(self) -> None:
        """Nothing waits between two runs."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        self._worker.begin_evaluation(data, None, self.roles.worker_tensors())
        self._is_evaluating = True
        while report := self._batch(trains=False):
            yield self._step_of(report)
        self._is_evaluating = False
        yield self._worker.held_out_cursor()

    def cursors(self) -> list[Cursor]:
        return [self._worker.cursor()]

    def summary(self) -> Summary:
        crossed = self._worker.sent_bytes() + self._received_bytes
        details = Details(
            mode="sync",
            party=self._peers.own,
            crossing_bytes=round(crossed / max(self._step - self._first, 1)),
        )
        if not self._peers.leads:
            return Summary(details, warnings=[] if self._peers.has_noise else [_SEEDED_START])
        labels = label_summary(self._worker.label_leak(), self._privacy)
        return replace(labels, details=details | labels.details)

    def _make_worker(self, job: Job, workload: Workload) -> PartWorker:
        split, plan = self._split, self._plan

        def make_server() -> Server:
            programs = RolePrograms.of(plan, split.server_programs(0))
            # The seed that this party's server has where one command runs them all.
            state = RoleState(programs, workload.seeds.role(plan.number))
            parameters, shards = plan.parameters, workload.shards
            if self._peers.has_noise:
                _shuffle_in_secret(state, programs.parse("startup", 0))
                parameters = tuple(map(_without_own_seed, parameters))
                shards = shards._replace(seed=secrets.randbits(128))
            state.hold(parameters, 0, server_role(plan.number), shards)
            return Server(plan, state)

        main, columns = own_watched(split, self._fetcher.values)
        programs = RolePrograms.of(plan, split.programs_of(plan.party.name) | {("main", 0): main})
        labels = [feed.name for feed in label_feeds(job.main)]
        assignment = PartAssignment(
            plan=plan,
            part=plan.number,
            worker=0,
            columns=columns,
            feeds=[feed.like(Cell(feed.name)) for feed in split.feeds().values()],
            screen=Screen(job.main),
            id_column=None,
            make_server=make_server,
            labels=LabelProtection(labels, self._privacy) if self._peers.leads else None,
        )
        return PartWorker(WorkerSetup(programs, workload, [], 0), assignment)

    def _batch(self, trains: bool) -> ShareReport | None:
        """Takes the next batch through all parties, and back. None where the data has ended."""
        peers, worker, plan = self._peers, self._worker, self._plan
        if peers.leads:
            reports = worker.lead(trains).reports
            header = worker.header(0)
        else:
            header = self._next_header(trains)
            reports = worker.receive(header, 0, {}).reports
        for number, samples in enumerate(header.sizes):
            expected = ExpectedTensors(
                plan.cut.crossings, plan.party.ragged, number, samples, trains
            )
            for tensors in expected.received(peers):
                if trains:
                    self._received_bytes += bytes_of(map(values_of, tensors.values()))
                reports += worker.receive(header, number, tensors).reports
        return reports[0] if header.sizes else None

    def _next_header(self, trains: bool) -> BatchHeader:
        leader = self._peers.leader
        begin = self._peers.receive(leader, Begin)
        step = None
        if trains:
            # Where the data has ended, the step has not been counted.
            step = self._step + 1 if begin.samples else self._step
        is_scaled = bool(trains and self._plan.loss_scale)
        if begin.step != step or (begin.loss_scale is not None) != is_scaled:
            raise violation(leader, "a batch out of turn")
        self._serial += 1
        self.roles.scale = begin.loss_scale or self.roles.scale
        sizes = micro_sizes(begin.samples, self._plan.cut.micro_batches if trains else 1)
        return BatchHeader(0, self._serial, step, sizes, begin.loss_scale)

    def _update(self, report: ShareReport, stops: bool) -> Step:
        server = self._server
        server.combine(0, [report.sender], overflow=False)
        norms = server.measure([0])
        shared = [float(np.sum(norms.get(name, 0))) for name in self._plan.party.shared_norms]
        outcome = self._agreed(Outcome(report.overflow, bool(report.bad_feed), stops, shared))
        skipped = outcome.overflowed or outcome.had_bad_batch
        server.combine(0, [0], skipped)
        if skipped:
            self._worker.undo_statistics()
        if not outcome.had_bad_batch:
            server.apply([0], norms | self._norm_feeds(outcome.norms))
        if outcome.stops:
            self._peers.stop_with_all()
        bad_feed = report.bad_feed or ("another party's columns" if outcome.had_bad_batch else None)
        return self._step_of(report._replace(overflow=outcome.overflowed, bad_feed=bad_feed))

    def _agreed(self, own: Outcome) -> Outcome:
        peers = self._peers
        if not peers.leads:
            peers.broadcast(own)
        heard = peers.gather(Outcome)
        for peer, outcome in heard.items():
            if len(outcome.norms) != len(own.norms) or any(norm < 0 for norm in outcome.norms):
                raise violation(peer, "other norms than the plan has")
        if not peers.leads:
            return heard[peers.leader]
        each = [own, *heard.values()]
        total = Outcome(
            any(outcome.overflowed for outcome in each),
            any(outcome.had_bad_batch for outcome in each),
            any(outcome.stops for outcome in each),
            [sum(parts) for parts in zip(*(outcome.norms for outcome in each), strict=True)],
        )
        peers.broadcast(total)
        return total

    def _norm_feeds(self, totals: Sequence[float]) -> Tensors:
        by_name = dict(zip(self._plan.party.shared_norms, totals, strict=True))
        feeds = self._split.server_program(0, "main").feeds() if by_name else []
        with np.errstate(over="ignore"):
            return {
                feed.name: np.full(
                    feed.shape or (), by_name[feed.name], numpy_dtype(str(feed.dtype))
                )
                for feed in feeds
                if feed.name in by_name
            }

    def _step_of(self, report: ShareReport) -> Step:
        step = joined_step([report], self._fetcher, self._plan)
        return step if self._peers.leads else step._replace(loss=math.nan)


def _shuffle_in_secret(state: RoleState, startup: Program) -> None:
    """Whoever knows a party's starting weights can read its columns from its activations.

    Paddle's seeds are few enough to try them all. So each tensor of independent draws has its
    values shuffled, which keeps their distribution. Copies of one draw stay equal.
    """
    secret = secrets.randbits(128)
    places = {op: place for place, op in enumerate(startup.body.ops)}
    for name, made in last_values(startup).items():
        draws = [places[op] for op in upstream([made]) if op.kind in _RANDOM_KINDS]
        if draws and initialiser_of(made):
            values = state.session.view(name).reshape(-1)
            np.random.default_rng((secret, min(draws))).shuffle(values)


def _without_own_seed(table: Placement) -> Placement:
    """The seed of a hash table's initialiser stands in the program, and would win."""
    if not table.hashing:
        return table
    initialiser = structs.replace(table.hashing.initialiser, seed=0)
    return structs.replace(table, hashing=structs.replace(table.hashing, initialiser=initialiser))
