"""`train` for a fleet folder: all roles on this machine, or the one that the environment names."""

import os
import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

from ...data.batches import Batch, needed_feeds, open_data
from ...errors import RunError
from ...execution.session import load_paddle
from ...formats.tensors import Array
from ...partition.fleet.split import FleetSplit
from ...partition.fleet.updates import refusal
from ...partition.folder import read_fleet_split
from ...progress import Progress
from ..job import TrainOptions, TrainResult, outcome_warnings, ran_out_notes, status
from . import network
from .environment import assignment
from .processes import Group, Role, process_group
from .server import serve
from .starting_values import read_starting_values
from .trainer import Assets, train

_LACKING = {
    "checkpoint": "write or resume a --checkpoint",
    "address": "join a Ray cluster with --address",
}


def train_on_fleet(path: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    """Run it in a child process."""
    _check_options(options)
    folder = read_fleet_split(path)
    layout, role = folder.plan, assignment(os.environ, folder.plan)
    init = read_starting_values(folder, options.init)
    if role and role.is_server:
        _require_servers()
        _serve_alone(folder, role.index, role.endpoints, init, options)
        return TrainResult(losses=[], details=_details(folder, f"server {role.index}"))

    data = open_data(options.data, needed_feeds(folder.main), options.batch_size)
    steps = data.steps(options.steps, layout.trainers)

    def batches(rank: int) -> Iterator[Batch]:
        return data.batches(rank, layout.trainers, 0, steps)

    _require_servers()
    with process_group() as group:
        if role:
            endpoints = tuple(map(network.resolved, role.endpoints))
        else:
            endpoints = network.free_endpoints(layout.servers)
            _start_servers(group, folder, endpoints, init, options)
        assets = Assets(folder, options, endpoints, init, batches)
        ranks = [role.index] if role else range(layout.trainers)
        trainers: dict[str, Role] = {f"trainer {n}": partial(train, assets, n) for n in ranks}
        losses = _follow(group, trainers, steps, progress)
        seconds = max(group.results[name] for name in trainers)
    notes = ran_out_notes({name: len(own) for name, own in losses.items()})
    if role and role.index and options.save:
        notes.append("trainer 0 writes --save, and this one does not")
    means = [_mean(step) for step in zip_longest(*losses.values())]
    lacking = [name for name in layout.shapes if name not in init]
    return TrainResult(
        losses=means,
        warnings=outcome_warnings(options, lacking, means, all_skipped=False),
        seconds=seconds,
        notes=notes,
        details=_details(folder, next(iter(trainers)) if role else None),
    )


def _check_options(options: TrainOptions) -> None:
    for name, what in _LACKING.items():
        if getattr(options, name):
            raise refusal(what, "that is a feature of the Ray runtime")
    if options.device != "cpu":
        raise refusal("train on a GPU", "its trainers exchange tensors in the CPU's memory")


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


def _server(
    folder: FleetSplit, index: int, endpoints: tuple[str, ...], init: dict[str, Array], seed: int
) -> dict[str, Role]:
    return {f"server {index}": lambda tell: serve(folder, index, endpoints, init, seed)}


def _start_servers(
    group: Group,
    folder: FleetSplit,
    endpoints: tuple[str, ...],
    init: dict[str, Array],
    options: TrainOptions,
) -> None:
    """Waits as long as they live, since a large table takes minutes to load."""
    for index in range(len(endpoints)):
        group.start(_server(folder, index, endpoints, init, options.seed))
    for endpoint in endpoints:
        while not network.is_listening(endpoint):
            _check_serving(group, 0.02)


def _check_serving(group: Group, seconds: float) -> None:
    group.poll(seconds)
    for name in group.results:
        raise RunError(f"{name} stopped as it started.", "Set AMPIFY_DEBUG=1 to see why.")


def _serve_alone(
    folder: FleetSplit,
    index: int,
    named: tuple[str, ...],
    init: dict[str, Array],
    options: TrainOptions,
) -> None:
    """Ends when a trainer stops the servers, or when none has been connected for too long."""
    endpoints = tuple(map(network.resolved, named))
    with process_group() as group:
        group.start(_server(folder, index, endpoints, init, options.seed))
        while not network.is_listening(endpoints[index]) and not group.results:
            group.poll()
        seen, since = False, time.monotonic()
        while not group.results:
            group.poll()
            if network.has_clients(endpoints[index]):
                seen, since = True, time.monotonic()
            elif (seen or options.launch_barrier) and time.monotonic() - since > options.timeout:
                raise RunError(
                    f"server {index} has had no trainer for {options.timeout:g} s.",
                    "Check that the trainers are running, or allow them longer with --timeout.",
                )


def _follow(
    group: Group, trainers: dict[str, Role], steps: int | None, progress: Progress
) -> dict[str, list[float]]:
    """Runs the trainers to their end, and returns each one's losses."""
    losses: dict[str, list[float]] = {name: [] for name in trainers}
    group.start(trainers)
    with progress.task("Training", steps) as advance:
        while not trainers.keys() <= group.results.keys():
            for name, loss in group.poll():
                is_ahead = len(losses[name]) == max(map(len, losses.values()))
                losses[name].append(loss)
                if is_ahead:
                    advance(1, status=status(loss, None, 0))
    return losses


def _mean(losses: tuple[float | None, ...]) -> float:
    present = [loss for loss in losses if loss is not None]
    return sum(present) / len(present)


def _details(folder: FleetSplit, role: str | None) -> dict[str, object]:
    layout = folder.plan
    counts = {"servers": layout.servers, "trainers": layout.trainers}
    return {"runtime": "fleet", "mode": layout.mode, **counts, "role": role}
