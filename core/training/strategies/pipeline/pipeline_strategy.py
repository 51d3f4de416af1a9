"""The running stages or parties of a split, in place of its trainers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ....checkpoint.loading import Checkpoint
from ....checkpoint.parameter_files import mean_of_copies
from ....data.batches import BatchSource
from ....data.parties import PartyColumns, PartyData, data_by_party
from ....data.position import Mark, Reading
from ....data.reading_options import ReadingOptions
from ....data.schema import Schema
from ....formats.programs import serialise_program
from ....formats.tensors import Array
from ....ir.model import Cell
from ....partition.cut.cut_split import CutSplit
from ....partition.plan import TRAINER
from ....tables.table import Tensors, added, unscaled
from ...hosts.host import Answer, Call, Handle, Host, results
from ...job import Batches, LostError, Step, Workload
from ...result import Details
from ...roles.client import summed
from ...roles.evaluator import ScoreFetcher
from ...roles.running import RayBackend
from ...roles.screening import Screen
from ...roles.server import Server
from ...roles.trainer import Trainer
from .messages import Completion, Receipt
from .part_outputs import with_watched
from .part_worker import PartWorker, Post

# The reports on one batch of each of some ranks. A rank whose data has ended is left out.
_Round = dict[int, list[Completion]]


class CutBackend(RayBackend):
    """Its trainers are the workers of the first part, each of which leads its own batches."""

    def __init__(
        self,
        split: CutSplit,
        host: Host,
        device: str,
        verified: int | None = None,
        id_column: str | None = None,
    ) -> None:
        super().__init__(split.uncut, host, device, verified)
        self._parts, self._id_column = split, id_column
        roles = split.plan.roles[: len(split.plan.cut.parts)]
        self.trainers = roles[0].processes()
        self._processes = [name for role in roles for name in role.processes()]

    def open_data(self, names: Sequence[str], size: int, options: ReadingOptions) -> BatchSource:
        plan = self._parts.plan
        parties = [part.name for part in plan.cut.parts]
        if plan.has_parties and (places := data_by_party(names, parties)):
            feeds = {part.name: [*self._parts.feeds_of(part)] for part in plan.cut.parts}
            schema = Schema.of(self.feeds, self.id_limits, self.main)
            return PartyData(places, PartyColumns(schema, feeds, self._id_column), size, options)
        return super().open_data(names, size, options)

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        super().start(workload, given, checkpoint)
        self._reached = [workload.first] * len(self.trainers)
        self._all(self._workers, PartWorker.meet, self._peers, self._servers)

    def _start_roles(
        self, workload: Workload
    ) -> tuple[Sequence[Handle[Server]], Sequence[Handle[Trainer]]]:
        split, plan = self._parts, self._parts.plan
        makers, self._fetcher = (
            self._server_makers(workload),
            ScoreFetcher(self.main, workload.score_names),
        )
        servers = [] if plan.has_parties else self._host.start(makers)
        screen, keeps = Screen(self.main), self._verified is not None
        id_column = self._ids_of(workload.data)
        workers: dict[str, Callable[[], PartWorker]] = {}
        for number, (main, columns) in enumerate(with_watched(split, self._fetcher.values)):
            part = plan.cut.parts[number]
            programs = split.side(part).programs | {plan.file(TRAINER, "main"): main}
            files = {n: serialise_program(programs[n]) for n in plan.uncut(part).files(TRAINER)}
            read = split.feeds_of(part).values() if plan.has_parties or number else self.feeds
            feeds = [feed.like(Cell(feed.name)) for feed in read]
            own_server = [*makers.values()][number] if plan.has_parties else None
            own = replace(workload, data=self._data_of(number, workload.data))
            device = self._device if part.takes_gpu else "cpu"
            for worker, name in enumerate(plan.roles[number].processes()):
                post = Post(plan, number, worker, columns, feeds, screen, id_column, own_server)
                workers[name] = partial(PartWorker, post, files, own, device, keeps)
        self._workers = self._host.start(workers)
        handles = iter(self._workers)
        self._peers = [[next(handles) for _ in range(part.workers)] for part in plan.cut.parts]
        return servers or [*map(_OwnServer, self._workers)], self._workers

    def _ids_of(self, data: Batches) -> str | None:
        """Rows that come from one file line up as they are."""
        return self._id_column if isinstance(data, PartyData) else None

    def _data_of(self, part: int, data: Batches) -> Batches:
        if isinstance(data, PartyData):
            return data.sources[self._parts.plan.cut.parts[part].name]
        return data if self._parts.plan.has_parties or not part else _NoData()

    def run(self, until: int | None) -> Iterator[list[Step]]:
        ranks = range(len(self.trainers))

        def goes_on(rank: int) -> bool:
            return self._reached[rank] != until and not self.is_stopping

        groups = [[*ranks]] if self.lockstep else [[rank] for rank in ranks]
        for group, reports in self._rounds(groups, goes_on, trains=True):
            for rank in group:
                self._reached[rank] += 1
            yield self._update(reports)

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        own, ids = self._own_tensors(), self._ids_of(data)
        calls = [
            worker.call(
                PartWorker.begin_scoring, self._data_of(part, data), ids, {n: own[n] for n in names}
            )
            for part, names in enumerate(self._own_names())
            for worker in self._peers[part]
        ]
        results(self._host, calls)
        groups = [[rank] for rank in range(len(self.trainers))]
        for _, reports in self._rounds(groups, lambda _: True, trains=False):
            yield from map(self._joined, reports.values())
        yield from self._all(self._peers[0], PartWorker.held_out_mark)

    def _rounds(
        self, groups: list[list[int]], goes_on: Callable[[int], bool], trains: bool
    ) -> Iterator[tuple[list[int], _Round]]:
        """Each group of ranks takes a batch apiece, and the next when all of those are done."""
        pending: dict[Call[Receipt], int] = {}
        found: list[_Round] = [defaultdict(list) for _ in groups]

        def begin(number: int) -> None:
            if all(map(goes_on, groups[number])):
                leaders = (self._peers[0][rank] for rank in groups[number])
                pending.update((own.call(PartWorker.lead, trains), number) for own in leaders)

        for number in range(len(groups)):
            begin(number)
        while pending:
            call, receipt = self._next(list(pending))
            number = pending.pop(call)
            pending |= dict.fromkeys(receipt.calls, number)
            for report in receipt.reports:
                found[number][report.header.rank].append(report)
            if number not in pending.values() and (done := found[number]):
                found[number] = defaultdict(list)
                yield groups[number], dict(sorted(done.items()))
                begin(number)

    def _next(self, calls: list[Call[Receipt]]) -> tuple[Call[Receipt], Receipt]:
        try:
            call = self._host.first(calls)
            return call, call.result()
        except LostError:
            # A call also fails when the worker that made it is lost. This names the right one.
            self._all(self._workers, PartWorker.mark)
            raise

    def _update(self, reports: _Round) -> list[Step]:
        steps, servers = [self._joined(own) for own in reports.values()], self._servers
        is_sound, calls = not any(step.bad_feed for step in steps), list[Call[None]]()
        for step, own in zip(steps, reports.values(), strict=True):
            senders = sorted(report.sender for report in own)
            calls += [s.call(Server.combine, step.rank, senders, step.skipped) for s in servers]
        if is_sound:
            has_norms, ranks = self._plan.tasks[0].norms, [*reports]
            norms = summed(self._all(servers, Server.measure, ranks) if has_norms else [])
            calls += [server.call(Server.apply, ranks, norms) for server in servers]
        if any(step.skipped for step in steps):
            calls += [worker.call(PartWorker.take_back) for worker in self._workers]
        results(self._host, calls)
        return steps

    def _joined(self, reports: list[Completion]) -> Step:
        """One batch's step, from the shares of it."""
        reports = sorted(reports, key=lambda report: report.sender)
        header = reports[0].header
        step = Step(
            header.rank, sum(r.loss for r in reports), header.scale, samples=sum(header.sizes)
        )
        if bad_feed := next((report.bad_feed for report in reports if report.bad_feed), None):
            return step._replace(loss=np.nan, skipped=True, bad_feed=bad_feed)
        watched = {key: array for report in reports for key, array in report.watched.items()}
        arrays = [
            np.concatenate([np.atleast_1d(watched[n, part]) for part in range(len(header.sizes))])
            for n in range(len(self._fetcher.values))
        ]
        pushes = [report.push for report in reports if report.push]
        return step._replace(
            skipped=any(report.overflow for report in reports),
            gradients=unscaled(added(pushes), self._plan) if pushes else {},
            scores=self._fetcher.scores(arrays),
        )

    def state(self) -> Iterator[tuple[str, Array]]:
        yield from super().state()
        for own in self._all([workers[0] for workers in self._peers[1:]], PartWorker.tensors):
            yield from own.items()

    def marks(self) -> list[Mark]:
        return self._all(self._peers[0], PartWorker.mark)

    def _own_names(self) -> list[list[str]]:
        """For each part, the stored tensors that no server holds."""
        return [[*self._parts.startup(p.name).persistables()] for p in self._parts.plan.cut.parts]

    def _own_tensors(self) -> Tensors:
        copies = defaultdict(list)
        for own in self._all(self._workers, PartWorker.tensors):
            for name, array in own.items():
                copies[name].append(array)
        return {name: mean_of_copies(own) for name, own in copies.items()}

    def details(self) -> Details:
        usages, sent = zip(*self._all(self._workers, PartWorker.traffic), strict=True)
        steps = max(sum(usage.steps for usage in usages), 1)
        pulled, pushed = sum(u.pulled_bytes for u in usages), sum(u.pushed_bytes for u in usages)
        return {
            "mode": self._plan.mode,
            "trainer_peak_bytes": max(usage.peak_bytes for usage in usages),
            "traffic": {"pull_bytes": round(pulled / steps), "push_bytes": round(pushed / steps)},
            "crossing_bytes": round(sum(sent) / steps),
        }


class _NoData:
    def batches(self, rank: int, trainers: int, start: int, steps: int | None) -> Reading:
        return Reading(Mark(), iter(()))


@dataclass(frozen=True)
class _OwnServer:
    """The server that a party has in its own process."""

    party: Handle[PartWorker]

    def call(self, method: Callable[..., Answer], *args: Any, **kwargs: Any) -> Call[Answer]:
        return self.party.call(_on_server, method, args, kwargs)


def _on_server(party: PartWorker, method: Callable[..., Answer], args: Any, kwargs: Any) -> Answer:
    return method(party.server, *args, **kwargs)
