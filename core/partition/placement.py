"""Which rows of which parameter live on which server."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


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
