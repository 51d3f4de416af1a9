"""Trains a split from its first step to its saved parameters, through lost roles if allowed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ...data.batches import Table, open_data
from ...errors import InputError
from ...execution.emulation import is_emulated
from ...formats.tensors import Array
from ...partition.folder import read_split
from ...partition.split import Split
from ...progress import Advance, Progress
from ..job import TrainOptions, TrainResult, outcome_warnings, ran_out_notes, status
from ..parameter_files import read_init, with_fused, write_save
from . import checkpoints
from .hosting import Host, LostError
from .ray_host import ray_host
from .team import Team, table_heights, trainer_name, whole_tensors
from .trainer import Assignment, Step


def train_on_ray(folder: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    if not options.launch_barrier or options.timeout != TrainOptions.timeout:
        cause = f"--no-launch-barrier and --timeout are for fleet, and {folder} is split for Ray."
        raise InputError(cause, "Leave them out.")
    job = Job(read_split(folder), options, progress)
    cluster = job.split.plan
    on_gpus = [trainer_name(rank) for rank in range(cluster.trainers) if options.device == "gpu"]
    with ray_host(options.address, cluster.servers + cluster.trainers, on_gpus) as host:
        return job.run(host)


class Job:
    """Every file is checked on construction, before any role starts."""

    def __init__(self, split: Split, options: TrainOptions, progress: Progress) -> None:
        self.split, self._options, self._progress = split, options, progress
        cluster, feeds = split.plan, list(split.feeds().values())
        data = open_data(options.data, feeds, options.batch_size, table_heights(split))
        self._last = data.steps(options.steps, cluster.trainers)
        self._assignment = Assignment(
            data if isinstance(data, Table) else options.data,
            Path.cwd(),
            self._last,
            options.seed,
            options.device,
            lockstep=cluster.mode == "sync",
        )
        self._given: dict[str, Array] = {}
        if options.init:
            self._given = read_init(options.init, whole_tensors(split))
        kept = self._kept()
        options.check_resume(kept is not None)
        self._first = kept.step if kept else 0
        # For each trainer, what each task gave in each step since `_first`.
        self._steps: list[list[list[Step]]] = [[] for _ in range(cluster.trainers)]
        self._seconds, self._skipped, self._shown = 0.0, 0, 0
        self._restarts: list[str] = []

    def run(self, host: Host) -> TrainResult:
        while True:
            try:
                return self._attempt(host)
            except LostError as lost:
                if len(self._restarts) == self._options.max_restarts:
                    raise
                self._restarts.append(lost.cause)
            finally:
                host.stop()

    def _kept(self) -> checkpoints.Checkpoint | None:
        root = self._options.checkpoint
        return checkpoints.latest(root, self.split.plan) if root else None

    def _attempt(self, host: Host) -> TrainResult:
        options, kept = self._options, self._kept()
        start = kept.step if kept else 0
        with self._progress.task("Starting servers and trainers"):
            team = Team(host, self.split, self._assignment)
            if kept and options.checkpoint:
                team.restore(options.checkpoint / kept.folder)
            else:
                team.load(self._given)
            team.begin(start)
        for own in self._steps:
            del own[start - self._first :]
        self._skipped, self._shown = self._count_skipped(), self._done()
        total = None if self._last is None else max(self._last - start, 0)
        with self._progress.task("Training", total) as advance:
            for stop in self._stops(start):
                with self._timed():
                    self._train(team, stop, advance)
                self._keep(team)
                if self._done() != stop:
                    break
        if options.save:
            write_save(options.save, with_fused(team.parameters(), self.split.startups()))
        return self._result(team, start)

    def _stops(self, start: int) -> Iterator[int | None]:
        """The steps at which all trainers meet for a checkpoint, and the last one."""
        every = self._options.checkpoint_every
        for stop in count(start - start % every + every, every) if self._options.checkpoint else ():
            if self._last is not None and stop >= self._last:
                break
            yield stop
        yield None if self._last is None else max(self._last, start)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - began

    def _train(self, team: Team, stop: int | None, advance: Advance) -> None:
        if self._assignment.lockstep:
            while self._done() != stop and (done := team.step()):
                for rank, steps in done.items():
                    self._steps[rank].append(steps)
                self._show([step for steps in done.values() for step in steps], advance)
        else:
            for rank, steps in team.run_freely(stop):
                self._steps[rank].append(steps)
                self._show(steps, advance)

    def _show(self, steps: list[Step], advance: Advance) -> None:
        self._skipped += any(step.overflow for step in steps)
        if self._done() > self._shown:
            self._shown += 1
            scale = steps[0].scale if self.split.plan.loss_scale else None
            advance(status=status(self._loss(self._shown - self._first - 1), scale, self._skipped))

    def _done(self) -> int:
        return self._first + max(map(len, self._steps))

    def _at(self, position: int) -> list[list[Step]]:
        return [own[position] for own in self._steps if position < len(own)]

    def _loss(self, position: int) -> float:
        losses = [sum(step.loss for step in steps) for steps in self._at(position)]
        return sum(losses) / len(losses)

    def _count_skipped(self) -> int:
        """Steps in sync mode. In the others, each trainer's step is an update of its own."""
        join = any if self._assignment.lockstep else sum
        return sum(
            join(any(step.overflow for step in steps) for steps in self._at(position))
            for position in range(self._done() - self._first)
        )

    def _keep(self, team: Team) -> None:
        if root := self._options.checkpoint:
            with checkpoints.writing(root, self.split.plan, self._done()) as folder:
                team.save(folder)

    def _result(self, team: Team, start: int) -> TrainResult:
        options, cluster = self._options, self.split.plan
        losses = [self._loss(position) for position in range(self._done() - self._first)]
        counts, usage = [len(own) for own in self._steps], team.usage()
        stepped = max(sum(max(self._first + n - start, 0) for n in counts), 1)
        details: dict[str, Any] = {
            "mode": cluster.mode,
            "trainer_steps": counts,
            "restarts": len(self._restarts),
            "trainer_peak_bytes": max(own.peak_bytes for own in usage),
            "traffic": {
                "pull_bytes": round(sum(own.pulled_bytes for own in usage) / stepped),
                "push_bytes": round(sum(own.pushed_bytes for own in usage) / stepped),
            },
        }
        names = [*(parameter.name for parameter in cluster.parameters), *self.split.on_trainers()]
        lacking = [name for name in names if name not in self._given]
        updates = len(losses) if self._assignment.lockstep else sum(counts)
        warnings = [f"{cause} The job went back to its last checkpoint" for cause in self._restarts]
        warnings += outcome_warnings(options, lacking, losses, self._skipped == updates)
        return TrainResult(
            losses=losses,
            first_step=self._first,
            loss_scale=team.loss_scale(),
            skipped_steps=self._skipped,
            emulated=is_emulated(options.device, *self.split.mains()),
            seconds=self._seconds,
            notes=ran_out_notes({trainer_name(rank): n for rank, n in enumerate(counts)}),
            warnings=warnings,
            details=details,
        )
