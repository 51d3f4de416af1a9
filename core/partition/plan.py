"""The plan of a split, which cluster.json holds: its roles, its placement and its channels.

It holds no paths. Every program's file name follows from its role and its task.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ..ir.conventions import CONVENTIONS
from ..ir.dtypes import FLOATS
from ..ir.model import Format
from ..options.convert import MOST_CACHED_ROWS, MOST_ROLES
from .hashed.spec import Hashing
from .placement import Count, Shard

Mode = Literal["sync", "async", "geo", "federated"]
Wire = Literal["float16", "bfloat16"]

TRAINER = "trainer"
# The prefix of the programs with which a trainer updates its own weights, or its cached rows.
LOCAL = "local-"
OVERFLOW_FEED = "ampify.overflow"


class Role(NamedTuple):
    """`workers` processes run the programs in the folder `name`."""

    name: str
    kind: Literal["trainer", "server", "stage", "party"]
    workers: int

    def processes(self) -> list[str]:
        """The name of each, in errors and in `ps`."""
        if self.workers == 1 and self.kind != "trainer":
            return [self.name]
        stem = self.name if self.kind == "trainer" else f"{self.name}-worker"
        return [f"{stem}-{number}" for number in range(self.workers)]


class Channel(NamedTuple):
    """What one role sends another in a step: the dtype of each tensor, by its parameter's name."""

    source: str
    target: str
    tensors: dict[str, str]


class Placement(Struct, frozen=True, omit_defaults=True):
    """A parameter on the servers. `state` names the tensors that are cut as it is."""

    name: str
    shape: tuple[Count, ...]
    dtype: str
    sparse: bool
    state: tuple[str, ...]
    shards: tuple[Shard, ...]
    # For a hash table, whose height is only declared. Its shards say which servers have keys.
    hashing: Hashing | None = None
    # The low dtype in which it and its gradient travel, although every program has them in fp32.
    wire: Wire | None = None

    def shard_on(self, server: int) -> Shard | None:
        return next((shard for shard in self.shards if shard.server == server), None)

    @property
    def id_dtype(self) -> str:
        """The ids of a table that travels low are halved too, where they fit."""
        return "int32" if self.wire and not self.hashing and self.shape[0] < 2**31 else "int64"

    @property
    def pulled_shape(self) -> tuple[int, ...]:
        """A trainer holds any number of a table's rows."""
        return (-1, *self.shape[1:]) if self.sparse else self.shape

    def stored_shape(self, shard: Shard) -> tuple[int, ...]:
        """A server's programs work on any number of a hash table's rows."""
        return self.pulled_shape if self.hashing else shard.shape(self.shape)

    def is_covered(self, servers: int) -> bool:
        shards, height = self.shards, self.shape[0] if self.shape else 1
        homes = {shard.server for shard in shards}
        if not shards or len(homes) < len(shards) or max(homes) >= servers:
            return False
        found = [(shard.start, shard.stop, shard.step) for shard in shards]
        if self.sparse:
            striped = [(n, height, len(shards)) for n in range(len(shards))]
            return len(self.shape) == 2 and found == striped
        edges = [0, *(shard.stop for shard in shards)]
        blocks = [(edges[n], edges[n + 1], 1) for n in range(len(shards))]
        return found == blocks and edges == sorted(edges) and edges[-1] == height


class Lookup(Struct, frozen=True):
    """The trainer is given the rows of `table` that `ids` names, and their places as `slots`."""

    table: str
    ids: str
    slots: str
    padding: Count | None


class Task(Struct, frozen=True):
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


class Caching(Struct, frozen=True):
    """A trainer keeps up to `rows` rows of those tables, and updates them itself."""

    rows: Annotated[int, Meta(ge=1, le=MOST_CACHED_ROWS)]
    tables: tuple[str, ...]
    # With several trainers: after how many steps each writes all its rows back, and drops them.
    staleness: Annotated[int, Meta(ge=1)] | None


class SplitPlan(Struct, frozen=True, kw_only=True):
    schema_version: Literal[1] = 1
    runtime: Literal["ray", "fleet"] = "ray"
    format: Format
    mode: Mode
    servers: int
    trainers: int
    k_steps: Count | None
    # The stored loss scale: on server 0, or on each trainer that updates its own weights.
    loss_scale: str | None
    parameters: tuple[Placement, ...]
    tasks: tuple[Task, ...]
    cache: Caching | None = None

    @property
    def merges(self) -> bool:
        """Whether trainers update weights of their own, which the servers merge."""
        return self.mode in ("geo", "federated")

    @property
    def roles(self) -> list[Role]:
        servers = (Role(server_role(n), "server", 1) for n in range(self.servers))
        return [Role(TRAINER, "trainer", self.trainers), *servers]

    def channels(self, task: int) -> list[Channel]:
        """Each server sends the trainers its shards, and is sent their gradients."""
        own, channels = self.tasks[task], []
        for server in range(self.servers):
            held = [p.name for p in self.parameters if p.shard_on(server)]
            down, up = ({n: way[n] for n in held if n in way} for way in (own.pulls, own.pushes))
            role = server_role(server)
            channels += [Channel(role, TRAINER, down), Channel(TRAINER, role, up)]
        return channels

    def file(self, role: str, stem: str, task: int = 0) -> str:
        return f"{role}/{stem}{f'-{task}' if task else ''}{CONVENTIONS[self.format].suffix}"

    def files(self, role: str) -> list[str]:
        merges = self.merges
        has_copy = merges or self.cache is not None
        names = [self.file(role, "startup")]
        if role == TRAINER and has_copy:
            names.append(self.file(role, f"{LOCAL}startup"))
        for number, task in enumerate(self.tasks):
            if role == TRAINER:
                stems = {"main": True, "ids": task.computes_ids, f"{LOCAL}main": has_copy}
                stems[f"{LOCAL}norms"] = has_copy and bool(task.norms)
            else:
                stems = {"main": not (merges and number), "norms": bool(task.norms) and not merges}
            names += [self.file(role, stem, number) for stem, exists in stems.items() if exists]
        return names

    def checked(self) -> "SplitPlan":
        """The plan as it was read, or a ValueError that says where it contradicts itself."""
        check_roles(self)
        if self.mode == "federated":
            raise ValueError("federated mode needs its federation")
        if self.merges != bool(self.k_steps):
            raise ValueError("k_steps must be given in geo and federated mode, and only there")
        placed = {parameter.name: parameter for parameter in self.parameters}
        if len(placed) < len(self.parameters) or not placed or not self.tasks:
            raise ValueError("it must list at least one task and parameter, and each once")
        for name, parameter in placed.items():
            if parameter.dtype not in FLOATS or not parameter.is_covered(self.servers):
                raise ValueError(f"the shards of {name} do not hold each of its rows once")
            hashing = parameter.hashing
            if hashing and not (
                parameter.sparse and hashing.fits(parameter.shape, parameter.state)
            ):
                raise ValueError(f"{name} is not the hash table that it describes")
        tables = {name for name, parameter in placed.items() if parameter.sparse}
        if cache := self.cache:
            is_alone = self.trainers == 1 and self.mode == "sync" and not cache.staleness
            is_shared = self.mode == "async" and (self.trainers == 1 or cache.staleness)
            if not ((is_alone or is_shared) and cache.tables and tables.issuperset(cache.tables)):
                raise ValueError("its cache does not fit its mode, its trainers or its tables")
        for task in self.tasks:
            if not (task.pushes.keys() | task.by_row) <= task.pulls.keys() <= placed.keys():
                raise ValueError("a task exchanges a tensor that no server holds")
            if {lookup.table for lookup in task.lookups} != tables & task.pulls.keys():
                raise ValueError("a task's lookups are not those of the tables that it pulls")
            if not {*task.pulls.values(), *task.pushes.values()} <= FLOATS:
                raise ValueError("a task exchanges a tensor that does not hold floats")
        return self


def check_roles(plan: SplitPlan) -> None:
    if not (1 <= plan.servers <= MOST_ROLES and 1 <= plan.trainers <= MOST_ROLES):
        raise ValueError(f"it must have from 1 to {MOST_ROLES} servers, and trainers")


def server_role(server: int) -> str:
    return f"server-{server}"


def gradient_feed(name: str) -> str:
    return f"{name}@GRAD"


def rows_feed(name: str) -> str:
    return f"{name}@ROWS"
