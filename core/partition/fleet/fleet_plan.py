"""The plan of a split for Paddle's own servers, which hold tables and run no programs."""

import math
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field, structs

from ...ir.dtypes import FP32
from ..placement import Count, Demand, Placement, Shard, place
from ..plan import ProgramKey, SplitPlan, Task, check_roles

# Stored on the trainers: the weight of one trainer's sparse gradient in a synchronous update.
SHARE = "ampify.share"

_FIRST_PORT = 6170


class Rule(Struct, frozen=True):
    """How the servers apply a gradient."""

    optimizer: Literal["sgd", "adam"]
    rate: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


class FleetTable(Struct, frozen=True):
    """One embedding, sharded by row, or dense tensors laid end to end and cut into equal parts."""

    id: int
    sparse: bool
    rule: Rule
    tensors: dict[str, tuple[Count, ...]]

    @property
    def name(self) -> str:
        return next(iter(self.tensors))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @property
    def height(self) -> int:
        return self.tensors[self.name][0]

    @property
    def width(self) -> int:
        return self.tensors[self.name][1]


class FleetPlan(SplitPlan, frozen=True, kw_only=True):
    """Paddle's client decides where a table's values live, so `checked` derives the placement.

    In its cluster.json, "parameters" are the `shapes`, and "placement" is what others call so.
    """

    runtime: Literal["fleet"] = "fleet"
    format: Literal["desc"] = "desc"
    k_steps: Count
    loss_scale: None = None
    parameters: tuple[Placement, ...] = field(default=(), name="placement")
    tasks: tuple[Task, ...] = ()
    endpoints: tuple[str, ...]
    loss: str
    tables: tuple[FleetTable, ...]
    # What each trainer keeps for itself, such as batch norm's running mean, with its size.
    statistics: dict[str, Count]
    # The parameters of the original program, which `--init` and `--save` know by these names.
    shapes: dict[str, tuple[Count, ...]] = field(name="parameters")

    def program_keys(self, role: str) -> list[ProgramKey]:
        return [("main", 0), ("startup", 0)]

    def checked(self) -> "FleetPlan":
        check_roles(self)
        parse_endpoints(",".join(self.endpoints), self.servers)
        if not self.k_steps:
            raise ValueError("k_steps is 0")
        for position, table in enumerate(self.tables):
            ranks = [len(shape) for shape in table.tensors.values()]
            if table.id != position or (table.sparse and ranks != [2]) or not table.size:
                raise ValueError(f"table {position} is malformed")
        pulls = {name: FP32 for table in self.tables for name in table.tensors}
        pushes = {n: FP32 for t in self.tables if t.rule.rate or not t.sparse for n in t.tensors}
        placed = tuple(placement for table in self.tables for placement in self._placed(table))
        task = Task(pulls, pushes, lookups=(), computes_ids=False, norms=(), by_row=())
        return structs.replace(self, parameters=placed, tasks=(task,))

    def _placed(self, table: FleetTable) -> Iterator[Placement]:
        """A dense table is cut into equal parts, wherever its tensors end: shards of elements."""
        part, offset = self.dense_part(table.size), 0
        for name, shape in table.tensors.items():
            size = math.prod(shape)
            shards = [
                Shard(n, max(n * part - offset, 0), min((n + 1) * part - offset, size))
                for n in range(offset // part, (offset + size - 1) // part + 1)
            ]
            shards = self.shards(table) if table.sparse else shards
            yield Placement(name, shape, FP32, table.sparse, (), tuple(shards))
            offset += size

    @property
    def sparse(self) -> list[FleetTable]:
        return [table for table in self.tables if table.sparse]

    @property
    def dense(self) -> list[FleetTable]:
        return [table for table in self.tables if not table.sparse]

    @property
    def barrier_table(self) -> int:
        return len(self.tables)

    @property
    def statistics_table(self) -> int:
        return len(self.tables) + 1

    def status_table(self, rank: int) -> int:
        """The table in which a trainer tells the others how far it is."""
        return len(self.tables) + 2 + rank

    @property
    def status_size(self) -> int:
        """Large enough that `dense_part` leaves no server without a value of it."""
        return self.servers**2

    def shards(self, table: FleetTable) -> list[Shard]:
        """Paddle's client looks for row `i` on server `i % servers`, as `place` has it."""
        demand = Demand(table.name, table.tensors[table.name], table.size, is_table=True)
        return place([demand], self.servers, 1)[table.name]

    def shards_on(self, server: int) -> list[tuple[FleetTable, Shard]]:
        return [
            (t, shard) for t in self.sparse for shard in self.shards(t) if shard.server == server
        ]

    def dense_part(self, size: int) -> int:
        """How many of a dense table's values Paddle's client gives to each server."""
        return size // self.servers + 1


def default_endpoints(servers: int) -> tuple[str, ...]:
    return tuple(f"127.0.0.1:{_FIRST_PORT + index}" for index in range(servers))


def parse_endpoints(text: str, servers: int) -> tuple[str, ...]:
    """Raises ValueError with what is wrong."""
    endpoints = tuple(part.strip() for part in text.split(","))
    for endpoint in endpoints:
        match = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}:([0-9]{1,5})", endpoint)
        if not match or not 0 < int(match[1]) < 2**16:
            raise ValueError(f"{endpoint!r} is not HOST:PORT")
    if len(set(endpoints)) < len(endpoints):
        raise ValueError("an endpoint is named twice")
    if len(endpoints) != servers:
        raise ValueError(f"the split has {servers} servers, not {len(endpoints)}")
    return endpoints


def host_and_port(endpoint: str) -> tuple[str, int]:
    host, port = endpoint.split(":")
    return host, int(port)
