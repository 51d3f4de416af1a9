"""A parameter server: hands out its shards, and keeps each push until it is to be applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...checkpoint.hash_tables import restore_tables
from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import write_pieces
from ...formats.tensors import Array
from ...partition.plan import SplitPlan
from ...tables.hash_shard import HashShard
from ...tables.table import Tensors
from ..hosts.host import each_step
from .pushes import Push, added
from .role_state import RoleState
from .updater import Updater

_Answer = TypeVar("_Answer")


@dataclass
class Request:
    """All that a trainer asks of a server in one message, in the order in which it is done."""

    rank: int
    push: Push | None = None
    # Whether to answer with the server's parts of the push's norms.
    measures: bool = False
    # If given, the push is applied with them.
    norms: Tensors | None = None
    # What to pull, and which rows of a table's shard.
    dtypes: dict[str, str] = field(default_factory=dict)
    rows: Tensors = field(default_factory=dict)
    trains: bool = True

    @property
    def is_empty(self) -> bool:
        return self.push is None and self.norms is None and not self.dtypes


class Server:
    """`prefix` is that of the programs which apply a push."""

    def __init__(self, plan: SplitPlan, state: RoleState, prefix: str = "") -> None:
        self._state, self._updater = state, Updater(plan, state, prefix)
        self._pushes: dict[int, Push] = {}

    @each_step
    def serve(self, request: Request) -> Tensors:
        if request.push:
            self._pushes[request.rank] = request.push
        if request.measures:
            return self.measure([request.rank])
        if request.norms is not None:
            self.apply([request.rank], request.norms)
        return self._updater.pull(request.dtypes, request.rows, request.trains)

    def measure(self, ranks: Sequence[int]) -> Tensors:
        """This server's parts of the norms of those trainers' mean gradient."""
        return self._updater.measure([self._pushes[rank] for rank in ranks])

    def apply(self, ranks: Sequence[int], norms: Mapping[str, Array]) -> None:
        """Makes one update, from the mean of what those trainers pushed."""
        self._updater.apply([self._pushes.pop(rank) for rank in ranks], norms)

    def combine(self, rank: int, senders: Sequence[int], overflow: bool) -> None:
        """Makes one trainer's push of the pushes that its stages have sent."""
        pushes = [self._pushes.pop(sender) for sender in senders if sender in self._pushes]
        self._pushes[rank] = added(pushes)._replace(overflow=overflow)

    def read_rows(self, table: str, rows: Array) -> Tensors:
        """Those rows of the table, and of each tensor of its optimizer's state."""
        return self._state.shards[table].read_rows(rows)

    def write_rows(
        self, table: str, rows: Array, tensors: Tensors, tally: Array | None, is_delta: bool
    ) -> None:
        """Takes rows back that a trainer has updated. A delta is added to the table's own."""
        shard = self._state.shards[table]
        if is_delta:
            tensors = tensors | {table: shard.pull(rows) + tensors[table]}
        shard.write_rows(rows, tensors, tally)

    def read(self, name: str, start: int, stop: int | None) -> Array:
        return np.atleast_1d(self._state.session.view(name))[start:stop].copy()

    def write(self, name: str, start: int, values: Array) -> None:
        np.atleast_1d(self._state.session.view(name))[start : start + len(values)] = values

    def with_shard(self, table: str, action: Callable[[HashShard], _Answer]) -> _Answer:
        return action(self._state.hash_shards[table])

    def save(self, path: Path) -> None:
        write_pieces(path, self._state.pieces())

    def restore(self, checkpoint: Checkpoint) -> None:
        self._state.restore_tensors(checkpoint)
        restore_tables(self._state.hash_shards, checkpoint)
