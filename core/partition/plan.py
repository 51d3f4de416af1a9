"""The plan of a split, which cluster.json holds: its roles, its placement and its channels.

It holds no paths. Every program's file name follows from its role and its task.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ..ir.conventions import CONVENTIONS
from ..ir.dtypes import FLOATS
from ..ir.model import Format, Program
from ..options.convert import MOST_CACHED_ROWS, MOST_ROLES
from .placement import Count, Placement

Mode = Literal["sync", "async", "geo", "federated"]
# One of a role's programs: its stem, such as "main" or "startup", and the number of its task.
ProgramKey = tuple[str, int]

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
    """Trainers and servers. The plans of the other modes add to it."""

    schema_version: Literal[1] = 1
    runtime: Literal["ray", "fleet", "tls"] = "ray"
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
        return [Role(TRAINER, "trainer", self.trainers), *self.server_roles]

    @property
    def server_roles(self) -> list[Role]:
        return [Role(server_role(n), "server", 1) for n in range(self.servers)]

    def channels(self, task: int) -> list[Channel]:
        return self.server_channels(TRAINER, self.tasks[task])

    def server_channels(self, client: str, task: Task) -> list[Channel]:
        """Each server sends the `client` role its shards, and is sent their gradients."""
        channels = []
        for server in range(self.servers):
            held = [p.name for p in self.parameters if p.shard_on(server)]
            pulls = {name: task.pulls[name] for name in held if name in task.pulls}
            pushes = {name: task.pushes[name] for name in held if name in task.pushes}
            role = server_role(server)
            channels += [Channel(role, client, pulls), Channel(client, role, pushes)]
        return channels

    def file(self, role: str, stem: str, task: int = 0) -> str:
        number = f"-{task}" if task else ""
        return f"{role}/{stem}{number}{CONVENTIONS[self.format].suffix}"

    def server_file(self, server: int, stem: str, task: int = 0) -> str:
        return self.file(server_role(server), stem, task)

    def files(self, role: str) -> list[str]:
        return [self.file(role, stem, task) for stem, task in self.program_keys(role)]

    def filed(
        self, role: str, programs: Mapping[ProgramKey, Program], prefix: str = ""
    ) -> dict[str, Program]:
        """A role's programs by file name, with `prefix` before each stem."""
        return {self.file(role, prefix + stem, task): p for (stem, task), p in programs.items()}

    def program_keys(self, role: str) -> list[ProgramKey]:
        """The programs that the role has."""
        return self._trainer_keys() if role == TRAINER else self._server_keys()

    def _trainer_keys(self) -> list[ProgramKey]:
        updates = self.merges or self.cache is not None
        keys = [("startup", 0)]
        if updates:
            keys.append((f"{LOCAL}startup", 0))
        for number, task in enumerate(self.tasks):
            keys.append(("main", number))
            if task.computes_ids:
                keys.append(("ids", number))
            if updates:
                keys += update_keys(number, task, LOCAL)
        return keys

    def _server_keys(self) -> list[ProgramKey]:
        if self.merges:
            return [("startup", 0), ("main", 0)]
        updates = (key for n, task in enumerate(self.tasks) for key in update_keys(n, task))
        return [("startup", 0), *updates]

    def checked(self) -> "SplitPlan":
        """The plan as it was read, or a ValueError that says where it contradicts itself."""
        check_roles(self)
        if self.mode == "federated":
            raise ValueError("federated mode needs its federation")
        if self.merges != bool(self.k_steps):
            raise ValueError("k_steps must be given in geo and federated mode, and only there")
        check_parameters(self.parameters, self.servers, self.tasks)
        if self.cache and not self._fits(self.cache):
            raise ValueError("its cache does not fit its mode, its trainers or its tables")
        return self

    def _fits(self, cache: Caching) -> bool:
        tables = {parameter.name for parameter in self.parameters if parameter.sparse}
        is_alone = self.trainers == 1 and self.mode == "sync" and not cache.staleness
        is_shared = self.mode == "async" and (self.trainers == 1 or bool(cache.staleness))
        return (is_alone or is_shared) and bool(cache.tables) and tables.issuperset(cache.tables)


def update_keys(number: int, task: Task, prefix: str = "") -> list[ProgramKey]:
    """The programs that apply a task's gradients."""
    stems = ("main", "norms") if task.norms else ("main",)
    return [(prefix + stem, number) for stem in stems]


def check_roles(plan: SplitPlan) -> None:
    if not (1 <= plan.servers <= MOST_ROLES and 1 <= plan.trainers <= MOST_ROLES):
        raise ValueError(f"it must have from 1 to {MOST_ROLES} servers, and trainers")


def check_parameters(parameters: Sequence[Placement], servers: int, tasks: Sequence[Task]) -> None:
    """Raises ValueError unless the servers hold each row once, and all that the tasks exchange."""
    placed = {parameter.name: parameter for parameter in parameters}
    if len(placed) < len(parameters) or not placed or not tasks:
        raise ValueError("it must list at least one task and parameter, and each once")
    for name, parameter in placed.items():
        if parameter.dtype not in FLOATS or not parameter.is_covered(servers):
            raise ValueError(f"the shards of {name} do not hold each of its rows once")
        hashing = parameter.hashing
        if hashing and not (parameter.sparse and hashing.fits(parameter.shape, parameter.state)):
            raise ValueError(f"{name} is not the hash table that it describes")
    tables = {name for name, parameter in placed.items() if parameter.sparse}
    for task in tasks:
        if not (task.pushes.keys() | task.by_row) <= task.pulls.keys() <= placed.keys():
            raise ValueError("a task exchanges a tensor that no server holds")
        if {lookup.table for lookup in task.lookups} != tables & task.pulls.keys():
            raise ValueError("a task's lookups are not those of the tables that it pulls")
        if not {*task.pulls.values(), *task.pushes.values()} <= FLOATS:
            raise ValueError("a task exchanges a tensor that does not hold floats")


def server_role(server: int) -> str:
    return f"server-{server}"


def gradient_feed(name: str) -> str:
    return f"{name}@GRAD"


def rows_feed(name: str) -> str:
    return f"{name}@ROWS"
