"""An embedding table as a whole: which ids it takes, and on which server each one's row lives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..formats.arrays import Lod
from ..formats.tensors import Array, numpy_dtype
from ..partition.hashed.spec import Hashing
from ..partition.placement import Placement
from .key_index import mixed
from .tallies import Occurrences, tally_of, tally_width

Tensors = dict[str, Array]


class Route(NamedTuple):
    """The ids at `places` are the `rows` of this server's shard."""

    server: int
    places: Array
    rows: Array


@dataclass(frozen=True)
class Table(ABC):
    """Its two kinds differ in nothing but the methods here, and the shard that holds the rows."""

    placement: Placement

    @property
    def name(self) -> str:
        return self.placement.name

    @property
    def height(self) -> int:
        """As the program declares it."""
        return self.placement.shape[0]

    @property
    def width(self) -> int:
        return self.placement.shape[1]

    def zeros(self, count: int, dtype: str | None = None) -> Array:
        return np.zeros((count, self.width), numpy_dtype(dtype or self.placement.dtype))

    def routes(self, ids: Array) -> list[Route]:
        """One for each shard, even if it has none of the ids."""
        positions, rows = self._locate(self.checked(ids))
        routes = []
        for position, shard in enumerate(self.placement.shards):
            places = np.flatnonzero(positions == position)
            routes.append(Route(shard.server, places, rows.take(places)))
        return routes

    @abstractmethod
    def checked(self, ids: Array) -> Array:
        """The ids, or an InputError for one that can have no row."""

    def tally(
        self,
        lookups: Sequence[Occurrences],
        slots: Array,
        count: int,
        batch: Mapping[str, Array | Lod],
    ) -> Array | None:
        """How often the batch holds each of its `count` ids, if the table keeps such counts."""
        return None

    @property
    def tally_width(self) -> int:
        return 0

    @abstractmethod
    def _locate(self, ids: Array) -> tuple[Array, Array]:
        """For each id, the position of its shard, and what that shard calls the row."""


class PlainTable(Table):
    """An array of the declared height, whose rows are dealt to the shards in turn."""

    def checked(self, ids: Array) -> Array:
        outside = ids[(ids < 0) | (ids >= self.height)]
        if len(outside):
            raise InputError(
                f"the data looks up row {outside[0]} of {self.name}, "
                f"which has {self.height:,} rows.",
                "Check the ids in --data, or convert with --hash-tables if they are hashed keys.",
            )
        return ids

    def _locate(self, ids: Array) -> tuple[Array, Array]:
        count = len(self.placement.shards)
        rows = ids // count  # NumPy vectorises the quotient, but not the remainder
        return ids - rows * count, rows.astype(self.placement.id_dtype, copy=False)


@dataclass(frozen=True)
class HashTable(Table):
    """Any 64-bit key may have a row. Its height means nothing."""

    hashing: Hashing

    def checked(self, ids: Array) -> Array:
        return ids

    def tally(
        self,
        lookups: Sequence[Occurrences],
        slots: Array,
        count: int,
        batch: Mapping[str, Array | Lod],
    ) -> Array:
        return tally_of(self.name, self.hashing, lookups, slots, count, batch)

    @property
    def tally_width(self) -> int:
        return tally_width(self.hashing)

    def _locate(self, ids: Array) -> tuple[Array, Array]:
        return mixed(ids).astype(np.uint32) % np.uint32(len(self.placement.shards)), ids


def table_of(placement: Placement) -> Table:
    return HashTable(placement, placement.hashing) if placement.hashing else PlainTable(placement)


def tables_of(parameters: Iterable[Placement]) -> dict[str, Table]:
    """The tables among the parameters, by name."""
    return {p.name: table_of(p) for p in parameters if p.sparse}
