"""Which rows of which parameter live on which server."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from .hashed.spec import Hashing

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Wire = Literal["float16", "bfloat16"]


class Shard(Struct, frozen=True):
    """The rows `start:stop:step` of a tensor. A server has at most one shard of each."""

    server: Count
    start: Count
    stop: Count
    step: Count = 1

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop, self.step)

    @property
    def height(self) -> int:
        return len(range(self.start, self.stop, self.step))

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (self.height, *whole[1:]) if whole else ()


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

    @property
    def tensors(self) -> tuple[str, ...]:
        """Its own name, and then those of its optimizer's state."""
        return (self.name, *self.state)

    def shard_on(self, server: int) -> Shard | None:
        return next((shard for shard in self.shards if shard.server == server), None)

    def whole_on(self, server: int) -> "Placement":
        height = self.shape[0] if self.shape else 1
        return structs.replace(self, shards=(Shard(server, 0, height),))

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
        """Whether the shards hold each row once, each on another of the servers."""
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


def hash_tables_of(parameters: Iterable[Placement]) -> list[Placement]:
    return [parameter for parameter in parameters if parameter.hashing]


def arrays_of(parameters: Iterable[Placement]) -> list[Placement]:
    """The parameters that are one array of their declared shape: all but the hash tables."""
    return [parameter for parameter in parameters if not parameter.hashing]


def hashings_of(parameters: Iterable[Placement]) -> dict[str, Hashing]:
    """The settings of each hash table among the parameters, by its name."""
    return {p.name: p.hashing for p in parameters if p.hashing}


@dataclass(frozen=True)
class Demand:
    """A parameter that needs a place. `nbytes` counts its optimizer's state too."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    is_table: bool = False
    is_whole: bool = False
    # It has keys on every server, whatever height it declares.
    is_hashed: bool = False

    @property
    def height(self) -> int:
        return self.shape[0] if self.shape else 1


def place(demands: Iterable[Demand], servers: int, min_block_size: int) -> dict[str, list[Shard]]:
    """Largest blocks first, each on the server that holds the fewest bytes so far.

    Row `i` of a table goes to server `i % servers`, which spreads the popular low ids.
    """
    return place_blocks({d: _block_count(d, servers, min_block_size) for d in demands}, servers)


def place_blocks(counts: Mapping[Demand, int], servers: int) -> dict[str, list[Shard]]:
    """The first release's checkpoints are read by placing again, so this rule must not change."""
    loads = [0.0] * servers
    placed: dict[str, list[Shard]] = {}
    for demand in sorted(counts, key=lambda d: (-d.nbytes / counts[d], d.name)):
        count, height = counts[demand], demand.height
        emptiest = sorted(range(servers), key=loads.__getitem__)[:count]
        if demand.is_table and count > 1:
            shards = [Shard(n, n, height, count) for n in range(count)]
        else:
            edges = [_ceil_div(height * n, count) for n in range(count + 1)]
            shards = [Shard(s, edges[n], edges[n + 1]) for n, s in enumerate(emptiest)]
        for shard in shards:
            loads[shard.server] += demand.nbytes * shard.height / max(height, 1)
        placed[demand.name] = shards
    return {demand.name: placed[demand.name] for demand in counts}


def _block_count(demand: Demand, servers: int, min_block_size: int) -> int:
    if demand.is_whole:
        return 1
    if demand.is_hashed:
        return servers
    width = max(math.prod(demand.shape[1:]), 1)
    least_rows = 1 if demand.is_table else _ceil_div(min_block_size, width)
    return max(1, min(servers, demand.height // least_rows))


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
