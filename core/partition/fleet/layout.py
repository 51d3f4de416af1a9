"""What a fleet folder's cluster.json says: the roles, and the tables that the servers hold."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ...formats.typed_json import parsed
from ..cluster import SCHEMA_VERSION, Mode, check_roles
from ..placement import Demand, Shard, place

RUNTIME = "fleet"

# Stored on the trainers: the weight of one trainer's sparse gradient in a synchronous update.
SHARE = "ampify.share"


_FIRST_PORT = 6170


@dataclass(frozen=True)
class Rule:
    """How the servers apply a gradient."""

    optimizer: Literal["sgd", "adam"]
    rate: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


@dataclass(frozen=True)
class Table:
    """One embedding, sharded by row, or dense tensors laid end to end and cut into equal parts."""

    id: int
    sparse: bool
    rule: Rule
    tensors: dict[str, tuple[int, ...]]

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


@dataclass(frozen=True)
class Layout:
    mode: Mode
    trainers: int
    endpoints: tuple[str, ...]
    k_steps: int
    loss: str
    tables: tuple[Table, ...]
    # What each trainer keeps for itself, such as batch norm's running mean, with its size.
    statistics: dict[str, int]
    # The parameters of the original program, which `--init` and `--save` know by these names.
    parameters: dict[str, tuple[int, ...]]

    @property
    def servers(self) -> int:
        return len(self.endpoints)

    @property
    def sparse(self) -> list[Table]:
        return [table for table in self.tables if table.sparse]

    @property
    def dense(self) -> list[Table]:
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

    def shards(self, table: Table) -> list[Shard]:
        """Paddle's client looks for row `i` on server `i % servers`, as `place` has it."""
        demand = Demand(table.name, table.tensors[table.name], table.size, is_table=True)
        return place([demand], self.servers, 1)[table.name]

    def shards_on(self, server: int) -> list[tuple[Table, Shard]]:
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


def layout_document(layout: Layout) -> dict[str, Any]:
    head = {"schema_version": SCHEMA_VERSION, "runtime": RUNTIME, "servers": layout.servers}
    return head | asdict(layout)


def parse_layout(document: dict[str, Any]) -> Layout:
    """Raises ValueError with what is wrong."""
    layout: Layout = parsed(Layout, document)
    parse_endpoints(",".join(layout.endpoints), parsed(int, document.get("servers"), "servers"))
    check_roles(layout.servers, layout.trainers)
    if not layout.k_steps:
        raise ValueError("k_steps is 0")
    for position, table in enumerate(layout.tables):
        ranks = [len(shape) for shape in table.tensors.values()]
        if table.id != position or not ranks or (table.sparse and ranks != [2]) or not table.size:
            raise ValueError(f"table {position} is malformed")
    return layout
