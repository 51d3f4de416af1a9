"""Paddle's own servers: all roles on this machine, or the one that the environment names."""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

from ...checkpoint.init_files import read_inits
from ...checkpoint.loading import Checkpoint
from ...data.batches import needed_feeds
from ...data.position import Mark
from ...errors import RunError
from ...execution.session import load_paddle
from ...formats.tensors import Array
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.fleet.server_rules import refusal
from ...partition.unsplitting import joined_main
from ...progress import Progress
from ..driver import Driver
from ..job import Backend, Batches, Step, Workload
from ..options import TrainOptions
from ..result import Details, TrainResult
from ..roles.evaluator import Evaluator, ScoreFetcher
from ..seeds import Seeds
from . import network
from .environment import NamedRole, named_role
from .fleet_server import serve
from .fleet_trainer import Worker
from .processes import Group, Saved
from .starting_values import whole_parameters


def train_on_fleet(split: FleetSplit, options: TrainOptions, progress: Progress) -> TrainResult:
    if flag := options.among("checkpoint", "address"):
        raise refusal(f"train with {flag}", "that is a feature of the Ray runtime")
    if options.eval_every:
        why = "its trainers run to their end once started; --eval-data alone evaluates there"
        raise refusal("train with --eval-every", why)
    if options.device != "cpu":
        raise refusal("train on a GPU", "its trainers exchange tensors in the CPU's memory")
    role = named_role(os.environ, split.plan)
    backend = FleetBackend(split, options, role)
    if role and role.is_server:
        backend.serve_alone(role)
        return TrainResult(losses=[], details=backend.details())
    return Driver(backend, options, progress).run()


class FleetBackend(Backend):
    """The trainers keep step among themselves, and run to their end once they have started."""

    lockstep = False

    def __init__(self, split: FleetSplit, options: TrainOptions, role: NamedRole | None) -> None:
        self._split, self._options, self._role, self._group = split, options, role, Group()
        self.trainers_elsewhere = split.plan.trainers - 1 if role else 0
        self._ranks = [role.index] if role else range(split.plan.trainers)
        self.trainers = [f"trainer {rank}" for rank in self._ranks]
        self.main, self.feeds, self.id_limits = split.main, needed_feeds(split.main), {}
        self._marks: list[Mark] = []
        self.stored, self.parameter_names = whole_parameters(split), list(split.plan.shapes)
        self.saves = self._ranks[0] == 0
        if (options.save or options.eval_data) and not self.saves:
            self.notes = ["trainer 0 writes --save and reads --eval-data, and this one does not"]

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        _require_servers()
        if self._role:
            endpoints = tuple(map(network.resolved, self._role.endpoints))
        else:
            endpoints = network.free_endpoints(self._split.plan.servers)
            self._start_servers(range(len(endpoints)), endpoints, given, workload.seeds)
            for name in self._group.ended:
                raise RunError(f"{name} stopped as it started.", "Set AMPIFY_DEBUG=1 to see why.")
        for name, rank in zip(self.trainers, self._ranks, strict=True):
            worker = Worker(self._split, self._options, workload, endpoints, rank)
            self._group.start(name, partial(worker.work, given))
        for name in self.trainers:
            self._group.receive(name)

    def run(self, until: int | None) -> Iterator[list[Step]]:
        running = list(self.trainers)
        while running:
            name, news = self._group.receive(*running)
            if isinstance(news, Step):
                yield [news._replace(rank=self.trainers.index(name))]
            else:
                running.remove(name)
                self._marks += [news] if isinstance(news, Mark) else []

    def marks(self) -> list[Mark]:
        return self._marks

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        """Only at the end, and in this process, from the parameters that trainer 0 hands over."""
        main = joined_main(self._split)
        loss = next(value for value in main.values() if value.name == self._split.plan.loss)
        evaluator = Evaluator(main, loss, ScoreFetcher(main, self._options.score_names))
        evaluator.session.update(self._final)
        batches = data.batches(0, 1, 0, None)
        yield from (evaluator.step(0, batch) for batch in batches)
        yield batches.mark

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return iter(self._final) if self._options.eval_data else self._handed_over()

    @cached_property
    def _final(self) -> list[tuple[str, Array]]:
        return list(self._handed_over())

    def _handed_over(self) -> Iterator[tuple[str, Array]]:
        while isinstance(news := self._group.receive(self.trainers[0])[1], Saved):
            yield news

    def details(self) -> Details:
        plan, role = self._split.plan, self._role
        name = f"{'server' if role.is_server else 'trainer'} {role.index}" if role else None
        return Details(
            runtime="fleet", mode=plan.mode, servers=plan.servers, trainers=plan.trainers, role=name
        )

    def finish(self) -> None:
        while not self._group.ended.issuperset(self.trainers):
            self._group.poll()

    def stop(self) -> None:
        self._group.stop()

    def serve_alone(self, role: NamedRole) -> None:
        """Ends when a trainer stops the servers, or when none has been connected for too long."""
        options, group = self._options, self._group
        given = read_inits(options.init, self.stored).given
        _require_servers()
        endpoints = tuple(map(network.resolved, role.endpoints))
        try:
            self._start_servers([role.index], endpoints, given, Seeds(options.seed))
            expects, since = options.launch_barrier, time.monotonic()
            while not group.ended:
                group.poll()
                if network.has_clients(endpoints[role.index]):
                    expects, since = True, time.monotonic()
                elif expects and time.monotonic() - since > options.timeout:
                    raise RunError(
                        f"server {role.index} has had no trainer for {options.timeout:g} s.",
                        "Check that the trainers are running, or allow them longer with --timeout.",
                    )
        finally:
            self.stop()

    def _start_servers(
        self, own: Sequence[int], endpoints: Sequence[str], given: Mapping[str, Array], seeds: Seeds
    ) -> None:
        """Waits as long as they live, since a large table takes minutes to load."""
        for index in own:
            work = partial(serve, self._split, index, endpoints, given, seeds)
            self._group.start(f"server {index}", work)
        for index in own:
            while not (network.is_listening(endpoints[index]) or self._group.ended):
                self._group.poll(0.02)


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
