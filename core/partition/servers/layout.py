"""What a Ray split's cluster.json says: where each parameter lives, and what moves in a step."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...formats.typed_json import parsed
from ...ir.dtypes import FLOATS
from ...ir.model import Format
from ..cluster import SCHEMA_VERSION, Mode, check_roles, invalid, program_file, read_document
from ..placement import Shard

OVERFLOW_FEED = "ampify.overflow"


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
        return program_file(role, f"{stem}-{task}" if task else stem, self.format)

    def document(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "runtime": "ray", **asdict(self)}


def gradient_feed(name: str) -> str:
    return f"{name}@GRAD"


def rows_feed(name: str) -> str:
    return f"{name}@ROWS"


def read_cluster(folder: Path) -> Cluster:
    try:
        cluster: Cluster = parsed(Cluster, read_document(folder))
        _check(cluster)
    except ValueError as error:
        raise invalid(folder, error) from None
    return cluster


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
