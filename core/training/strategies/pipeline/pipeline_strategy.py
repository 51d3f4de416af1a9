"""Stages and parties: a batch passes through the parts of a cut program, and back.

The trainers of such a job are the workers of the first part, each of which leads its own batches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ....analysis.scoring import label_feeds
from ....data.parties import PartyData
from ....data.position import Cursor, Reading
from ....ir.model import Cell
from ....partition.cut.cut_plan import CutPlan
from ....partition.cut.cut_split import CutSplit
from ....tables.table import tables_of
from ...hosts.host import Answer, Call, Handle, LostError, ask_all, results
from ...job import Batches, Job, StartingState, Step, Workload, describe_split
from ...result import Details
from ...roles.evaluator import ScoreFetcher
from ...roles.pushes import added
from ...roles.role_state import RolePrograms
from ...roles.screening import Screen
from ...roles.server import Server
from ...roles.split_roles import Servers, SplitRoles, server_makers
from ...roles.trainer import WorkerSetup
from ..strategy import Deployment, IsStopping, Summary
from .micro_batches import Reply, ShareReport
from .part_outputs import with_watched
from .part_worker import LabelProtection, PartAssignment, PartWorker

# The reports on one batch of each of some ranks. A rank whose data has ended is left out.
_Reports = dict[int, list[ShareReport]]
# The label's leak that the default noise stays below.
_MOST_LEAK = 0.65


def describe_pipeline(split: CutSplit, device: str, id_column: str | None) -> Job:
    job, plan = describe_split(split, device), split.plan
    if not plan.has_parties:
        return job
    feeds = {part.name: list(split.feeds_of(part)) for part in plan.cut.parts}
    return replace(job, inputs=replace(job.inputs, party_feeds=feeds, id_column=id_column))


class PipelineStrategy:
    def __init__(
        self,
        deployment: Deployment[CutSplit],
        workload: Workload,
        start: StartingState,
        label_privacy: float = 0.0,
    ) -> None:
        self._label_privacy = label_privacy
        self._job, self._split, self._host = deployment.job, deployment.split, deployment.host
        split, plan, host = self._split, self._split.plan, self._host
        self._fetcher = ScoreFetcher(self._job.main, workload.score_names)
        self._reached = [workload.first] * len(self._job.trainers)
        servers = [] if plan.has_parties else host.start(server_makers(split, workload))
        makers = self._worker_makers(workload, servers)
        self._workers = host.start(makers)
        handles = iter(self._workers)
        self._parts = [[next(handles) for _ in range(part.workers)] for part in plan.cut.parts]
        self._servers = Servers(split, host, servers or list(map(_OwnServer, self._workers)))
        workers = dict(zip(makers, self._workers, strict=True))
        self.roles = SplitRoles(split, host, self._servers, workers, start)
        ask_all(host, self._workers, PartWorker.connect, self._parts)

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        def goes_on(rank: int) -> bool:
            return self._reached[rank] != until and not is_stopping()

        ranks = list(range(len(self._job.trainers)))
        groups = [ranks] if self._job.lockstep else [[rank] for rank in ranks]
        for group, reports in self._batches(groups, goes_on, trains=True):
            for rank in group:
                self._reached[rank] += 1
            yield self._update(reports)

    def settle(self) -> None:
        """Nothing waits between two runs."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        own = self.roles.worker_tensors()
        ids = self._id_column(data)
        calls = []
        for number, part in enumerate(self._split.plan.cut.parts):
            tensors = {name: own[name] for name in self._split.startup(part.name).persistables()}
            arguments = self._data_of(number, data), ids, tensors
            calls += [w.call(PartWorker.begin_evaluation, *arguments) for w in self._parts[number]]
        results(self._host, calls)
        groups = [[rank] for rank in range(len(self._job.trainers))]
        for _, reports in self._batches(groups, lambda _: True, trains=False):
            yield from map(self._joined, reports.values())
        yield from ask_all(self._host, self._parts[0], PartWorker.held_out_cursor)

    def cursors(self) -> list[Cursor]:
        return ask_all(self._host, self._parts[0], PartWorker.cursor)

    def summary(self) -> Summary:
        steps = sum(stats.steps for stats in ask_all(self._host, self._parts[0], PartWorker.stats))
        sent = sum(ask_all(self._host, self._workers, PartWorker.sent_bytes))
        details = self.roles.details()
        del details["cache_hit_rate"]
        details["crossing_bytes"] = round(sent / max(steps, 1))
        if not self._split.plan.has_parties:
            return Summary(details)
        (leak,) = ask_all(self._host, self._parts[0], PartWorker.label_leak)
        trial = (
            "this trial has seen all parties' data; to keep them apart, each runs its own folder"
        )
        labels = label_summary(leak, self._label_privacy)
        return Summary(
            details | labels.details, [trial], labels.warnings if self._label_privacy else []
        )

    def _worker_makers(
        self, workload: Workload, servers: list[Handle[Server]]
    ) -> dict[str, Callable[[], PartWorker]]:
        split, plan, screen = self._split, self._split.plan, Screen(self._job.main)
        own_servers = list(server_makers(split, workload).values()) if plan.has_parties else []
        makers: dict[str, Callable[[], PartWorker]] = {}
        for number, (main, columns) in enumerate(with_watched(split, self._fetcher.values)):
            part = plan.cut.parts[number]
            own_programs = split.programs_of(part.name) | {("main", 0): main}
            programs = RolePrograms.of(plan, own_programs, [part.task])
            reads_all = number == 0 and not plan.has_parties
            read = self._job.inputs.feeds if reads_all else split.feeds_of(part).values()
            feeds = [feed.like(Cell(feed.name)) for feed in read]
            own = replace(
                workload,
                data=self._data_of(number, workload.data),
                device=workload.device if part.takes_gpu else "cpu",
            )
            server = own_servers[number] if own_servers else None
            ids = self._id_column(workload.data)
            labels = None
            if plan.has_parties and number == 0:
                names = [feed.name for feed in label_feeds(self._job.main)]
                labels = LabelProtection(names, self._label_privacy)
            for rank, name in enumerate(plan.roles[number].processes()):
                assignment = PartAssignment(
                    plan, number, rank, columns, feeds, screen, ids, server, labels
                )
                makers[name] = partial(
                    PartWorker, WorkerSetup(programs, own, servers, rank), assignment
                )
        return makers

    def _id_column(self, data: Batches) -> str | None:
        """Rows that come from one file line up as they are."""
        return self._job.inputs.id_column if isinstance(data, PartyData) else None

    def _data_of(self, part: int, data: Batches) -> Batches:
        """Every party reads data, but of stages only the first."""
        plan = self._split.plan
        if isinstance(data, PartyData):
            return data.sources[plan.cut.parts[part].name]
        return data if plan.has_parties or part == 0 else _NoData()

    def _batches(
        self, groups: list[list[int]], goes_on: Callable[[int], bool], trains: bool
    ) -> Iterator[tuple[list[int], _Reports]]:
        """Each group of ranks takes a batch apiece, and the next when all of those are done."""
        pending: dict[Call[Reply], int] = {}
        found: list[_Reports] = [defaultdict(list) for _ in groups]

        def begin(number: int) -> None:
            if all(map(goes_on, groups[number])):
                leaders = (self._parts[0][rank] for rank in groups[number])
                pending.update((own.call(PartWorker.lead, trains), number) for own in leaders)

        for number in range(len(groups)):
            begin(number)
        while pending:
            call, reply = self._next_reply(list(pending))
            number = pending.pop(call)
            pending |= dict.fromkeys(reply.calls, number)
            for report in reply.reports:
                found[number][report.header.rank].append(report)
            if number not in pending.values() and (done := found[number]):
                found[number] = defaultdict(list)
                yield groups[number], dict(sorted(done.items()))
                begin(number)

    def _next_reply(self, calls: list[Call[Reply]]) -> tuple[Call[Reply], Reply]:
        try:
            call = self._host.first(calls)
            return call, call.result()
        except LostError:
            # A call also fails when the worker that made it is lost. This names the right one.
            ask_all(self._host, self._workers, PartWorker.cursor)
            raise

    def _update(self, reports: _Reports) -> list[Step]:
        steps = [self._joined(own) for own in reports.values()]
        calls = list[Call[None]]()
        for step, own in zip(steps, reports.values(), strict=True):
            senders = sorted(report.sender for report in own)
            for server in self._servers.handles:
                calls.append(server.call(Server.combine, step.rank, senders, step.skipped))
        if any(step.skipped for step in steps):
            calls += [worker.call(PartWorker.undo_statistics) for worker in self._workers]
        if not any(step.bad_feed for step in steps):
            self._servers.update(0, list(reports))
        results(self._host, calls)
        return steps

    def _joined(self, reports: list[ShareReport]) -> Step:
        return joined_step(reports, self._fetcher, self._split.plan)


def joined_step(reports: list[ShareReport], fetcher: ScoreFetcher, plan: CutPlan) -> Step:
    """One batch's step, from the shares of it."""
    reports = sorted(reports, key=lambda report: report.sender)
    header, loss = reports[0].header, sum(report.loss for report in reports)
    step = Step(header.rank, loss, header.scale, samples=sum(header.sizes))
    if bad_feed := next((report.bad_feed for report in reports if report.bad_feed), None):
        return step._replace(loss=np.nan, skipped=True, bad_feed=bad_feed)
    watched = {key: array for report in reports for key, array in report.watched.items()}
    arrays = [
        np.concatenate([np.atleast_1d(watched[n, part]) for part in range(len(header.sizes))])
        for n in range(len(fetcher.values))
    ]
    pushes = [report.push for report in reports if report.push]
    gradients = added(pushes).unscaled(tables_of(plan.parameters)) if pushes else {}
    return step._replace(
        skipped=any(report.overflow for report in reports),
        gradients=gradients,
        scores=fetcher.scores(arrays),
        groups=next((r.groups for r in reports if r.groups is not None), None),
    )


def label_summary(leak: float | None, strength: float) -> Summary:
    """What the label's owner says of the gradients that it has sent."""
    details = Details(label_leak_auc=leak, label_privacy=strength)
    if leak is None or leak <= _MOST_LEAK:
        return Summary(details)
    told = f"the gradients that were sent tell the labels with an AUC of {leak:.3f}"
    return Summary(details, warnings=[f"{told}; a higher --label-privacy hides them better"])


class _NoData:
    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        return Reading(Cursor(), iter(()))


@dataclass(frozen=True)
class _OwnServer:
    """The handle of the server that a party has in its own process."""

    party: Handle[PartWorker]

    def call(self, method: Callable[..., Answer], *args: Any, **kwargs: Any) -> Call[Answer]:
        return self.party.call(_on_server, method, args, kwargs)


def _on_server(party: PartWorker, method: Callable[..., Answer], args: Any, kwargs: Any) -> Answer:
    return method(party.server, *args, **kwargs)
