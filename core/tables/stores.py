"""A role's share of every hash table: lent to its programs for a step."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ..execution.session import Session
from ..formats.tensors import Array
from ..partition.plan import Placement
from .hash_shard import HashStore

_Answer = TypeVar("_Answer")


class StoreSettings(NamedTuple):
    # `--seed` as it was given, since a new row must not depend on the role.
    seed: int = 0
    folder: Path | None = None


class HashStores(dict[str, HashStore]):
    """By the tables' names. One process is server 0 of tables that have one shard."""

    def __init__(
        self, tables: Iterable[Placement], server: int, role: str, settings: StoreSettings
    ) -> None:
        self.server, (seed, folder) = server, settings
        for number, table in enumerate(table for table in tables if table.hashing):
            if table.shard_on(server):
                if folder:
                    folder.mkdir(parents=True, exist_ok=True)
                file = folder and folder / f"{role}.table-{number}.rows"
                self[table.name] = HashStore(table, seed, file)

    def with_store(
        self, table: str, server: int, action: Callable[[HashStore], _Answer]
    ) -> _Answer:
        return action(self[table])

    def lend(self, session: Session, keys: Mapping[str, Array]) -> dict[str, Array]:
        """Has each table and its state, in the session, be the rows of those keys.

        Unless its update is by row, all its other rows follow. Returns the keys that were lent.
        """
        lent = {}
        for name, own in keys.items():
            store = self[name]
            lent[name] = own if store.hashing.is_by_row else np.append(own, store.others(own))
            for tensor, rows in store.read_rows(lent[name]).items():
                # Paddle's optimizers do not count a step on an empty tensor.
                session.set(tensor, rows if len(rows) else np.pad(rows, ((0, 1), (0, 0))))
        return lent

    def take_back(
        self, session: Session, lent: Mapping[str, Array], tallies: Mapping[str, Array]
    ) -> None:
        for name, keys in lent.items():
            store, tally = self[name], tallies[name]
            tensors = {n: session.get(n)[: len(keys)] for n in (name, *store.table.state)}
            if len(tally) < len(keys):
                tally = np.pad(tally, ((0, len(keys) - len(tally)), (0, 0)))
            store.write_rows(keys, tensors, tally)
