"""Paddle's own servers: all roles on this machine, or the one that the environment names."""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

from ...checkpoint.init_files import read_start
from ...data.batches import needed_feeds
from ...data.position import Cursor
from ...errors import RunError
from ...execution.session import load_paddle
from ...execution.stopping import stop_request
from ...formats.tensors import Array
from ...options.train import TrainOptions
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.fleet.server_rules import refusal
from ...partition.unsplitting import joined_main
from ...progress import Progress
from ..driver import Driver
from ..job import Batches, Inputs, Job, StartingState, Step, Workload
from ..result import Details, TrainResult
from ..roles.evaluator import Evaluator, ScoreFetcher
from ..seeds import Seeds
from ..strategies.strategy import IsStopping, Strategy, Summary
from . import network
from .environment import NamedRole, named_role
from .fleet_server import serve
from .fleet_trainer import FleetSettings, FleetTrainer
from .processes import FinalParameter, RoleProcesses
from .starting_values import stored_tensors


def train_on_fleet(split: FleetSplit, options: TrainOptions, progress: Progress) -> TrainResult:
    role = named_role(os.environ, split.plan)
    if role and role.is_server:
        _serve_alone(split, options, role)
        return TrainResult(losses=[], details=_details(split, role))
    job = _describe(split, role)
    settings = FleetSettings(
        options.timeout,
        options.fleet.launch_barrier,
        saves=options.state.save is not None,
        evaluates=bool(options.evaluation.eval_data),
    )

    @contextmanager
    def start_roles(workload: Workload, start: StartingState) -> Iterator[Strategy]:
        with closing(RoleProcesses()) as processes:
            yield FleetStrategy(job, split, settings, role, processes, workload, start.given)
            # The trainers leave by themselves, and the first stops the servers.
            while not (processes.ended.issuperset(job.trainers) or stop_request.is_made):
                processes.poll()

    return Driver(job, start_roles, options, progress).run()


def _describe(split: FleetSplit, role: NamedRole | None) -> Job:
    ranks = _ranks(split, role)
    return Job(
        # With its lookups as they were, so that labels and padding ids can be traced.
        main=joined_main(split),
        inputs=Inputs(feeds=needed_feeds(split.main), id_limits={}),
        tensors=stored_tensors(split),
        trainers=[f"trainer {rank}" for rank in ranks],
        trainers_elsewhere=split.plan.trainers - len(ranks),
        saves=0 in ranks,
        lockstep=False,
    )


def _ranks(split: FleetSplit, role: NamedRole | None) -> Sequence[int]:
    return [role.index] if role else range(split.plan.trainers)


class FleetRoles:
    """The parameters come once, at the end, when trainer 0 hands them over."""

    hash_tables = ()

    def __init__(self, processes: RoleProcesses, first_trainer: str, is_read_twice: bool) -> None:
        self._processes = processes
        self._first_trainer = first_trainer
        self._is_read_twice = is_read_twice

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return iter(self._kept) if self._is_read_twice else self._handed_over()

    def save(self, folder: Path) -> None:
        raise refusal("train with --checkpoint", "that is a feature of the Ray runtime")

    def loss_scale(self) -> None:
        return None

    def client(self) -> None:
        return None

    def trained_clients(self) -> tuple[()]:
        return ()

    @cached_property
    def _kept(self) -> list[tuple[str, Array]]:
        return list(self._handed_over())

    def _handed_over(self) -> Iterator[tuple[str, Array]]:
        while isinstance(report := self._processes.receive(self._first_trainer)[1], FinalParameter):
            yield report


class FleetStrategy:
    """The trainers keep step among themselves, and run to their end once they have started."""

    def __init__(
        self,
        job: Job,
        split: FleetSplit,
        settings: FleetSettings,
        role: NamedRole | None,
        processes: RoleProcesses,
        workload: Workload,
        given: Mapping[str, Array],
    ) -> None:
        self._job, self._split, self._settings = job, split, settings
        self._score_names = workload.score_names
        self._role, self._processes = role, processes
        self._cursors: list[Cursor] = []
        self.roles = FleetRoles(processes, job.trainers[0], is_read_twice=settings.evaluates)
        _require_servers()
        if role:
            endpoints = tuple(map(network.resolved, role.endpoints))
        else:
            endpoints = network.free_endpoints(split.plan.servers)
            _start_servers(
                processes, split, range(len(endpoints)), endpoints, given, workload.seeds
            )
            for name in processes.ended:
                raise RunError(f"{name} stopped as it started.", "Set AMPIFY_DEBUG=1 to see why.")
        for name, rank in zip(job.trainers, _ranks(split, role), strict=True):
            trainer = FleetTrainer(split, settings, workload, endpoints, rank)
            processes.start(name, partial(trainer.work, given))
        for name in job.trainers:
            processes.receive(name)

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        running = list(self._job.trainers)
        while running:
            name, report = self._processes.receive(*running)
            if isinstance(report, Step):
                yield [report._replace(rank=self._job.trainers.index(name))]
                continue
            running.remove(name)
            if isinstance(report, Cursor):
                self._cursors.append(report)

    def settle(self) -> None:
        """Each trainer has merged its own copy before it reports its end."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        """Only at the end, and in this process."""
        main = joined_main(self._split)
        loss = next(value for value in main.values() if value.name == self._split.plan.loss)
        evaluator = Evaluator(main, loss, ScoreFetcher(main, self._score_names))
        evaluator.session.update(self.roles.parameters())
        batches = data.batches()
        yield from (evaluator.step(0, batch) for batch in batches)
        yield batches.cursor

    def cursors(self) -> list[Cursor]:
        return self._cursors

    def summary(self) -> Summary:
        notes = []
        if self._settings.needs_parameters and not self._job.saves:
            notes.append("trainer 0 writes --save and reads --eval-data, and this one does not")
        return Summary(_details(self._split, self._role), notes)


def _details(split: FleetSplit, role: NamedRole | None) -> Details:
    plan = split.plan
    name = f"{'server' if role.is_server else 'trainer'} {role.index}" if role else None
    return Details(
        runtime="fleet", mode=plan.mode, servers=plan.servers, trainers=plan.trainers, role=name
    )


def _serve_alone(split: FleetSplit, options: TrainOptions, role: NamedRole) -> None:
    """Ends when a trainer stops the servers, or when none has been connected for too long."""
    given = read_start(options.state.init, stored_tensors(split), options.growth_seed).given
    _require_servers()
    endpoints = tuple(map(network.resolved, role.endpoints))
    with closing(RoleProcesses()) as processes:
        _start_servers(processes, split, [role.index], endpoints, given, Seeds(options.seed))
        expects_trainers, since = options.fleet.launch_barrier, time.monotonic()
        while not processes.ended:
            processes.poll()
            if network.has_clients(endpoints[role.index]):
                expects_trainers, since = True, time.monotonic()
            elif expects_trainers and time.monotonic() - since > options.timeout:
                raise RunError(
                    f"server {role.index} has had no trainer for {options.timeout:g} s.",
                    "Check that the trainers are running, or allow them longer with --timeout.",
                )


def _start_servers(
    processes: RoleProcesses,
    split: FleetSplit,
    own: Sequence[int],
    endpoints: Sequence[str],
    given: Mapping[str, Array],
    seeds: Seeds,
) -> None:
    """Waits as long as they live, since a large table takes minutes to load."""
    for index in own:
        processes.start(f"server {index}", partial(serve, split, index, endpoints, given, seeds))
    for index in own:
        while not (network.is_listening(endpoints[index]) or processes.ended):
            processes.poll(0.02)


def _require_servers() -> None:
    remedy = (
        "Install paddlepaddle 2.6.2 (with protobuf 4.25) or 3.0.0 on Linux, "
        "or convert with --runtime ray."
    )
    try:
        paddle = load_paddle()
    except ModuleNotFoundError as error:
        raise RunError(f"this folder needs {error.name}, which is not installed.", remedy) from None
    release = tuple(map(int, re.findall(r"\d+", paddle.__version__)[:2]))
    has_servers = sys.platform == "linux" and hasattr(paddle.base.core, "DistFleetWrapper")
    if not (has_servers and release in ((2, 6), (3, 0))):
        raise RunError(
            f"Paddle {paddle.__version__} cannot run a fleet folder: "
            "its parameter servers work in 2.6.2 and 3.0.0, and were removed in 3.1.",
            remedy,
        )
