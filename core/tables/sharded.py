"""A whole hash table, as the driver reaches it in the roles that hold its keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from ..formats.tensors import Array
from ..partition.plan import Placement
from .hash_shard import HashStore
from .table import Table

Answer = TypeVar("Answer")


class StoreHost(Protocol):
    def with_store(self, table: str, server: int, action: Callable[[HashStore], Answer]) -> Answer:
        """As a back end's."""


@dataclass(frozen=True)
class ShardedTable:
    placement: Placement
    host: StoreHost

    @property
    def name(self) -> str:
        return self.placement.name

    def each(self, action: Callable[[HashStore], Answer]) -> list[Answer]:
        return [self.host.with_store(self.name, s.server, action) for s in self.placement.shards]

    def joined(self, action: Callable[[HashStore], Array]) -> Array:
        """The keys that every share answers with, rising as unsigned numbers."""
        keys = np.concatenate(self.each(action))
        keys.view(np.uint64).sort()
        return keys

    def read(self, keys: Array, column: str | None = None) -> Array:
        """The rows as they are served, or a column of their ledger."""
        return self.gather(keys, partial(_column, column))[""]

    def gather(
        self, keys: Array, action: Callable[[HashStore, Array], Mapping[str, Array]]
    ) -> dict[str, Array]:
        """Each column in the order of the keys, from the shares that have them."""
        found: dict[str, Array] = {}
        for server, places, own in Table(self.placement).routes(keys):
            answer = self.host.with_store(self.name, server, partial(_on_keys, action, own))
            for name, part in answer.items():
                if name not in found:
                    found[name] = np.empty((len(keys), *part.shape[1:]), part.dtype)
                found[name][places] = part
        return found

    def load(self, keys: Array, columns: Mapping[str, Array]) -> None:
        for server, places, own in Table(self.placement).routes(keys):
            part = {name: column.take(places, axis=0) for name, column in columns.items()}
            self.host.with_store(self.name, server, partial(HashStore.load, keys=own, columns=part))


def _on_keys(action: Callable[[HashStore, Array], Answer], keys: Array, store: HashStore) -> Answer:
    return action(store, keys)


def _column(column: str | None, store: HashStore, keys: Array) -> dict[str, Array]:
    ledger = store.ledger
    return {"": ledger[column][ledger.index.find(keys)] if column else store.read(keys, False)}
