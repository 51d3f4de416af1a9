"""A parameter server: hands out its shards, and runs its programs on the pushed gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...checkpoint.hash_tables import restore_tables, table_pieces
from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import write_pieces
from ...formats.tensors import Array, numpy_dtype
from ...partition.plan import OVERFLOW_FEED, SplitPlan, gradient_feed, rows_feed, server_role
from ...tables.hash_shard import HashStore
from ...tables.stores import HashStores, StoreSettings
from ...tables.table import Push, Tensors, added, summed_rows
from ..hosts.host import each_step
from .pushes import narrowed
from .role_state import Store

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
    # In training, a key that a push would admit at once reads its first row, and not zeros.
    trains: bool = True

    @property
    def is_empty(self) -> bool:
        return self.push is None and self.norms is None and not self.dtypes


class Server:
    def __init__(self, plan: SplitPlan, store: Store, hashed: HashStores | None = None) -> None:
        self._hashed = HashStores((), 0, "", StoreSettings()) if hashed is None else hashed
        self._plan, self._store, self._session = plan, store, store.session
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        self._pushes: dict[int, Push] = {}

    @each_step
    def serve(self, request: Request) -> Tensors:
        if request.push:
            self.receive(request.rank, request.push)
        if request.measures:
            return self.measure([request.rank])
        if request.norms is not None:
            self.apply([request.rank], request.norms)
        return self.pull(request.dtypes, request.rows, request.trains)

    def pull(
        self, dtypes: Mapping[str, str], rows: Mapping[str, Array], trains: bool = True
    ) -> Tensors:
        """Each tensor in the dtype asked for: whole, or those of its rows."""
        return {
            name: narrowed(
                self._rows(name, rows[name], trains) if name in rows else self._session.view(name),
                dtype,
            )
            for name, dtype in dtypes.items()
        }

    def read_rows(self, table: str, rows: Array) -> Tensors:
        """Those rows of the table, and of each tensor of its optimizer's state."""
        if table in self._hashed:
            return self._hashed[table].read_rows(rows)
        return {name: self._rows(name, rows) for name in (table, *self._placed[table].state)}

    def write_rows(
        self, table: str, rows: Array, tensors: Tensors, tally: Array | None, adds: bool
    ) -> None:
        """Takes them back, updated elsewhere. A hash table needs the `tally` of those steps.

        With `adds`, the table's own tensor holds how far each row has moved.
        """
        if adds:
            tensors = tensors | {table: self._rows(table, rows) + tensors[table]}
        if table in self._hashed:
            assert tally is not None
            self._hashed[table].write_rows(rows, tensors, tally)
            return
        for name, values in tensors.items():
            self._session.view(name)[rows] = values

    def with_store(self, table: str, action: Callable[[HashStore], _Answer]) -> _Answer:
        return action(self._hashed[table])

    def receive(self, rank: int, push: Push) -> None:
        self._pushes[rank] = push

    def combine(self, rank: int, senders: Sequence[int], overflow: bool) -> None:
        """Makes one push of a trainer of those that the workers of its stages have made."""
        pushes = [self._pushes.pop(sender) for sender in senders if sender in self._pushes]
        self._pushes[rank] = added(pushes)._replace(overflow=overflow)

    def measure(self, ranks: Sequence[int]) -> Tensors:
        """This server's parts of the norms of those trainers' mean gradient."""
        pushes = [self._pushes[rank] for rank in ranks]
        program = self._store.program("norms", pushes[0].task)
        names = [name for name, _ in program.fetches()]
        if not names:
            return {}
        with self._lending(pushes, feeds := self._feeds(pushes), takes_back=False):
            return dict(zip(names, self._session.run(program, feeds), strict=True))

    def apply(self, ranks: Sequence[int], norms: Mapping[str, Array]) -> None:
        """Makes one update, from the mean of what those trainers pushed."""
        pushes = [self._pushes.pop(rank) for rank in ranks]
        program = self._store.program("main", pushes[0].task)
        feeds = {**self._feeds(pushes), **norms}
        feeds[OVERFLOW_FEED] = np.array([any(push.overflow for push in pushes)])
        with self._lending(pushes, feeds), self._gathering(pushes, feeds):
            if program.body.ops:
                self._session.run(program, feeds)

    def read(self, name: str, start: int, stop: int | None) -> Array:
        return np.atleast_1d(self._session.view(name))[start:stop].copy()

    def write(self, name: str, start: int, values: Array) -> None:
        np.atleast_1d(self._session.view(name))[start : start + len(values)] = values

    def save(self, path: Path) -> None:
        write_pieces(path, chain(self._store.pieces(), table_pieces(self._hashed)))

    def restore(self, checkpoint: Checkpoint) -> None:
        self._store.restore(checkpoint)
        restore_tables(self._hashed, checkpoint)

    def _rows(self, name: str, rows: Array, trains: bool = True) -> Array:
        if name in self._hashed:
            return self._hashed[name].read(rows, trains)
        return self._session.view(name).take(rows, axis=0)

    def _feeds(self, pushes: list[Push]) -> Tensors:
        feeds = {}
        for name in pushes[0].gradients:
            dtype = numpy_dtype(self._placed[name].dtype)
            with np.errstate(all="ignore"):
                terms = [_divided(p.gradients[name], p.scale * len(pushes), dtype) for p in pushes]
                if name in pushes[0].ids:
                    rows = [push.ids[name] for push in pushes]
                    feeds[rows_feed(name)], feeds[gradient_feed(name)] = _merged(rows, terms)
                else:
                    feeds[gradient_feed(name)] = sum(terms[1:], terms[0])
        return feeds

    @contextmanager
    def _lending(
        self, pushes: list[Push], feeds: Tensors, takes_back: bool = True
    ) -> Iterator[None]:
        """A program finds a hash table's pushed rows first in its tensor, and in their order."""
        keys, tallies = {}, {}
        for name in filter(pushes[0].tallies.__contains__, self._hashed):
            ids, parts = [p.ids[name] for p in pushes], [p.tallies[name] for p in pushes]
            own, tally = _merged(ids, parts) if any(map(len, ids)) else (ids[0], parts[0])
            if name in pushes[0].gradients:
                keys[name], tallies[name] = own, tally
                feeds[rows_feed(name)] = np.arange(max(len(own), 1))
            elif takes_back:
                self._hashed[name].write_rows(own, None, tally)
        lent = self._hashed.lend(self._session, keys)
        yield
        if takes_back:
            self._hashed.take_back(self._session, lent, tallies)

    @contextmanager
    def _gathering(self, pushes: list[Push], feeds: Tensors) -> Iterator[None]:
        """An update by row finds the pushed rows side by side, on which it is twice as fast.

        The row that stands in where none was pushed is not put back: a lazy optimizer moves it.
        """
        by_row, stored = self._plan.tasks[pushes[0].task].by_row, self._store.stored
        with ExitStack() as stack:
            for table in (name for name in by_row if rows_feed(name) in feeds):
                if table not in self._hashed:
                    rows = feeds[rows_feed(table)]
                    is_pushed = any(len(push.ids[table]) for push in pushes)
                    for name in filter(stored.__contains__, (table, *self._placed[table].state)):
                        stack.enter_context(self._session.only_rows(name, rows, is_pushed))
                    feeds[rows_feed(table)] = np.arange(len(rows))
            yield


def _divided(gradient: Array, divisor: float, dtype: np.dtype[Any]) -> Array:
    wide = gradient.astype(dtype, copy=False)
    return wide if divisor == 1 else np.asarray(np.divide(wide, divisor, dtype=dtype))


def _merged(rows: list[Array], terms: list[Array]) -> tuple[Array, Array]:
    if not any(map(len, rows)):
        # Paddle's optimizers do not count a step on an empty tensor.
        return np.zeros(1, np.int64), np.zeros((1, *terms[0].shape[1:]), terms[0].dtype)
    return summed_rows([own.astype(np.int64, copy=False) for own in rows], terms)


def start_server(
    plan: SplitPlan,
    files: Mapping[str, bytes],
    role: str,
    seed: int,
    settings: StoreSettings = StoreSettings(),  # noqa: B008
    kind: type[Server] = Server,
) -> Server:
    number = [*map(server_role, range(plan.servers))].index(role)
    hashed = HashStores(plan.parameters, number, role, settings)
    return kind(plan, Store(plan, files, role, seed), hashed)
