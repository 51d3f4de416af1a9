"""A whole hash table, as the driver reaches it in the roles that hold its shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from ..formats.tensors import Array
from ..partition.placement import Placement
from .hash_shard import HashShard
from .table import Tensors, table_of

Answer = TypeVar("Answer")


class ShardAccess(Protocol):
    def __call__(self, server: int, action: Callable[[HashShard], Answer], /) -> Answer:
        """Between runs, has the role that is this server do that to its shard of the table."""


@dataclass(frozen=True)
class ShardedTable:
    placement: Placement
    on_shard: ShardAccess

    @property
    def name(self) -> str:
        return self.placement.name

    def each(self, action: Callable[[HashShard], Answer]) -> list[Answer]:
        return [self.on_shard(shard.server, action) for shard in self.placement.shards]

    def joined(self, action: Callable[[HashShard], Array]) -> Array:
        """The keys that every shard answers with, rising as unsigned numbers."""
        keys = np.concatenate(self.each(action))
        keys.view(np.uint64).sort()
        return keys

    def read(self, keys: Array, column: str | None = None) -> Array:
        """The rows as they are served, or a column of their usage."""
        return self.gather(keys, partial(_column, column))[""]

    def gather(
        self, keys: Array, action: Callable[[HashShard, Array], Mapping[str, Array]]
    ) -> Tensors:
        """Each column in the order of the keys, from the shards that have them."""
        found: Tensors = {}
        for server, places, own in table_of(self.placement).routes(keys):
            for name, part in self.on_shard(server, partial(_on_keys, action, own)).items():
                if name not in found:
                    found[name] = np.empty((len(keys), *part.shape[1:]), part.dtype)
                found[name][places] = part
        return found

    def load(self, keys: Array, columns: Mapping[str, Array]) -> None:
        for server, places, own in table_of(self.placement).routes(keys):
            part = {name: column.take(places, axis=0) for name, column in columns.items()}
            self.on_shard(server, partial(HashShard.load, keys=own, columns=part))


def in_this_process(shards: Mapping[str, HashShard]) -> Sequence[ShardedTable]:
    """The tables of which each of these shards is the only one."""
    return [ShardedTable(shard.table, partial(_on_only_shard, shard)) for shard in shards.values()]


def _on_only_shard(shard: HashShard, server: int, action: Callable[[HashShard], Answer]) -> Answer:
    return action(shard)


def _on_keys(action: Callable[[HashShard, Array], Answer], keys: Array, shard: HashShard) -> Answer:
    return action(shard, keys)


def _column(column: str | None, shard: HashShard, keys: Array) -> Tensors:
    usage = shard.usage
    return {"": usage[column][usage.index.find(keys)] if column else shard.pull(keys, trains=False)}
