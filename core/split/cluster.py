"""cluster.json: where each parameter lives, and what moves between the roles.

It holds no paths. Every program's file name follows from its role and its number.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError
from ..formats.files import read_bounded
from ..formats.typed_json import parsed
from ..ir.dtypes import FLOATS
from ..ir.model import Format
from ..options import MOST_ROLES, RUNTIMES
from .placement import Shard

Mode = Literal["sync", "async", "geo"]

CLUSTER_NAME = "cluster.json"
SCHEMA_VERSION = 1
TRAINER = "trainer"
OVERFLOW_FEED = "ampify.overflow"
CONVERT_AGAIN = "Run `ampify convert --servers` again, and keep its files together."

_MOST_BYTES = 2**26
_SUFFIXES = {"desc": ".pdmodel", "pir": ".json"}


@dataclass(frozen=True)
class Placed:
    """A parameter on the servers. `state` names the tensors that are cut as it is."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    state: tuple[str, ...]
    shards: tuple[Shard, ...]

    def shard_on(self, server: int) -> Shard | None:
        return next((shard for shard in self.shards if shard.server == server), None)


@dataclass(frozen=True)
class Lookup:
    """The trainer is given the rows of `table` that `ids` names, and their places as `slots`."""

    table: str
    ids: str
    slots: str
    padding: int | None


@dataclass(frozen=True)
class Task:
    """What one main program exchanges in a step. `pulls` and `pushes` give each tensor's dtype."""

    pulls: dict[str, str]
    pushes: dict[str, str]
    lookups: tuple[Lookup, ...]
    # Whether the ids are results of the `ids` program, and not feeds.
    computes_ids: bool
    # The sums to which every server adds its part before any of them updates.
    norms: tuple[str, ...]
    # The tables whose update leaves alone the rows that were not pushed.
    by_row: tuple[str, ...]

    def paddings(self, table: str) -> list[int]:
        """The ids that stand for padding. Each has a row of zeros in front of the pulled ones."""
        own = (lookup.padding for lookup in self.lookups if lookup.table == table)
        return sorted({padding for padding in own if padding is not None})


@dataclass(frozen=True)
class Cluster:
    format: Format
    mode: Mode
    servers: int
    trainers: int
    k_steps: int | None
    # The stored loss scale: on server 0, or in geo mode on each trainer.
    loss_scale: str | None
    parameters: tuple[Placed, ...]
    tasks: tuple[Task, ...]

    def file(self, role: str, stem: str, task: int = 0) -> str:
        return f"{role}/{stem}{f'-{task}' if task else ''}{_SUFFIXES[self.format]}"

    def document(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "runtime": "ray", **asdict(self)}


def server_role(server: int) -> str:
    return f"server-{server}"


def roles(servers: int) -> list[str]:
    return [TRAINER, *map(server_role, range(servers))]


def gradient_feed(name: str) -> str:
    return f"{name}@GRAD"


def rows_feed(name: str) -> str:
    return f"{name}@ROWS"


def is_split(folder: Path) -> bool:
    return os.path.lexists(folder / CLUSTER_NAME)


def is_fleet(folder: Path) -> bool:
    return is_split(folder) and read_document(folder)["runtime"] == "fleet"


def main_program(model: Path) -> Path:
    """The trainer's first main program if `model` is a split's folder, and else `model`."""
    if not is_split(model):
        return model
    format = read_cluster(model).format if read_document(model)["runtime"] == "ray" else "desc"
    path = model / TRAINER / f"main{_SUFFIXES[format]}"
    if not path.is_file():
        raise InputError(f"{model / CLUSTER_NAME} needs {path}, which is missing.", CONVERT_AGAIN)
    return path


def read_document(folder: Path) -> dict[str, Any]:
    """The file of either runtime, with its version and runtime checked."""
    path = folder / CLUSTER_NAME
    try:
        document = json.loads(read_bounded(path, _MOST_BYTES).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", CONVERT_AGAIN) from error
    if not isinstance(document, dict) or document.get("runtime") not in RUNTIMES:
        raise InputError(f"{path} names no runtime that ampify knows.", CONVERT_AGAIN)
    if document.get("schema_version") != SCHEMA_VERSION:
        raise InputError(
            f"{path} does not have schema_version {SCHEMA_VERSION}, which this ampify reads.",
            "Upgrade ampify, or convert the model again.",
        )
    return document


def read_cluster(folder: Path) -> Cluster:
    try:
        cluster: Cluster = parsed(Cluster, read_document(folder))
        _check(cluster)
    except ValueError as error:
        raise InputError(f"{folder / CLUSTER_NAME} is not valid: {error}.", CONVERT_AGAIN) from None
    return cluster


def check_roles(servers: int, trainers: int) -> None:
    if not (1 <= servers <= MOST_ROLES and 1 <= trainers <= MOST_ROLES):
        raise ValueError(f"it must have from 1 to {MOST_ROLES} servers, and trainers")


def _check(cluster: Cluster) -> None:
    check_roles(cluster.servers, cluster.trainers)
    if (cluster.mode == "geo") != bool(cluster.k_steps):
        raise ValueError("k_steps must be given in geo mode, and only there")
    placed = {parameter.name: parameter for parameter in cluster.parameters}
    if len(placed) < len(cluster.parameters) or not placed or not cluster.tasks:
        raise ValueError("it must list at least one task and parameter, and each once")
    for parameter in cluster.parameters:
        if parameter.dtype not in FLOATS or not _is_covered(parameter, cluster.servers):
            raise ValueError(f"the shards of {parameter.name} do not hold each of its rows once")
    tables = {name for name, parameter in placed.items() if parameter.sparse}
    for task in cluster.tasks:
        looked_up = {lookup.table for lookup in task.lookups}
        if not (task.pushes.keys() | task.by_row) <= task.pulls.keys() <= placed.keys():
            raise ValueError("a task exchanges a tensor that no server holds")
        if looked_up != tables & task.pulls.keys():
            raise ValueError("a task's lookups are not those of the sparse tables that it pulls")
        if not {*task.pulls.values(), *task.pushes.values()} <= FLOATS:
            raise ValueError("a task exchanges a tensor that does not hold floats")


def _is_covered(parameter: Placed, servers: int) -> bool:
    shards, height = parameter.shards, parameter.shape[0] if parameter.shape else 1
    homes = {shard.server for shard in shards}
    if not shards or len(homes) < len(shards) or max(homes) >= servers:
        return False
    found = [(shard.start, shard.stop, shard.step) for shard in shards]
    if parameter.sparse:
        striped = [(n, height, len(shards)) for n in range(len(shards))]
        return len(parameter.shape) == 2 and found == striped
    edges = [0, *(shard.stop for shard in shards)]
    blocks = [(edges[n], edges[n + 1], 1) for n in range(len(shards))]
    return found == blocks and edges == sorted(edges) and edges[-1] == height
