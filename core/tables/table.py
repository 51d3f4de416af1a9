"""Embedding tables: which ids they take, where a row lives, and how a trainer reaches it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import InputError
from ..execution.session import Rows
from ..formats.tensors import Array, numpy_dtype
from ..ir.dtypes import LOW
from ..partition.plan import Placement, SplitPlan
from ..training.gradients import Gradient, scaled
from .columns import MemoryColumn
from .key_index import KeyIndex, mixed

Tensors = dict[str, Array]

_ROWS, _STATE, _TALLY = "@rows", "@state", "@tally"


class Push(NamedTuple):
    """One trainer's gradients, times `scale`. `ids` says which rows a table's gradient holds."""

    gradients: Tensors
    ids: Tensors
    task: int = 0
    scale: float = 1.0
    overflow: bool = False
    # For each hash table, trained or not, how often the batch held each of its `ids`.
    tallies: Tensors = {}  # noqa: RUF012
    # From a federated client: the counts by which its schedule goes.
    counters: Tensors = {}  # noqa: RUF012


def added(pushes: Sequence[Push]) -> Push:
    """The sum of some shares of a batch, or of its parameters. Low terms are added in fp32."""
    scale = min(push.scale for push in pushes)
    total = pushes[0]._replace(gradients={}, ids={}, tallies={}, scale=scale)
    for name in dict.fromkeys(name for push in pushes for name in (*push.gradients, *push.ids)):
        ids = [push.ids[name] for push in pushes if name in push.ids]
        gradients = [_at_scale(p, name, scale) for p in pushes if name in p.gradients]
        tallies = [push.tallies[name] for push in pushes if name in push.tallies]
        for terms, sums in ((gradients, total.gradients), (tallies, total.tallies)):
            if terms[1:]:
                terms = [t.astype(np.float32) if t.dtype.name in LOW else t for t in terms]
            with np.errstate(all="ignore"):
                if terms and ids:
                    total.ids[name], sums[name] = summed_rows(ids, terms)
                elif terms:
                    sums[name] = np.asarray(sum(terms[1:], terms[0]))
    return total


def _at_scale(push: Push, name: str, scale: float) -> Array:
    own = push.gradients[name]
    return own if push.scale == scale else np.asarray(scaled(own, scale / push.scale))


def summed_rows(rows: Sequence[Array], terms: Sequence[Array]) -> tuple[Array, Array]:
    """Each row once, with the sum of its terms."""
    if len(rows) == 1:
        return rows[0], terms[0]
    union = np.unique(np.concatenate(rows))
    total = np.zeros((len(union), *terms[0].shape[1:]), terms[0].dtype)
    for own, term in zip(rows, terms, strict=True):
        total[np.searchsorted(union, own)] += term
    return union, total


class TableClient(Protocol):
    """A trainer's way to the parameters: on servers, or in a copy that stands in for them."""

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        """Those rows of each table, and what else the task must be given. Checks the ids.

        It changes nothing: a hash table counts and admits keys when they are pushed.
        """

    def push(self, push: Push) -> None: ...

    def flush(self) -> None:
        """Waits until the servers have all that was pushed."""


class Route(NamedTuple):
    """The ids at `places` are the `rows` of this server's shard: of a hash table, its keys."""

    server: int
    places: Array
    rows: Array


@dataclass(frozen=True)
class Table:
    """Nothing else knows that a table has a height, or how its rows are dealt out."""

    placement: Placement

    @property
    def id_limit(self) -> int:
        return self.placement.shape[0]

    @property
    def width(self) -> int:
        return self.placement.shape[1]

    def zeros(self, count: int, dtype: str | None = None) -> Array:
        kind = numpy_dtype(dtype or self.placement.dtype)
        return np.zeros((count, self.width), kind)

    def checked(self, ids: Array) -> Array:
        if self.placement.hashing:
            return ids
        if len(outside := ids[(ids < 0) | (ids >= self.id_limit)]):
            raise InputError(
                f"the data looks up row {outside[0]} of {self.placement.name}, "
                f"which has {self.id_limit:,} rows.",
                "Check the ids in --data, or convert with --hash-tables if they are hashed keys.",
            )
        return ids

    def routes(self, ids: Array) -> list[Route]:
        """One for each shard, even if it has none of the ids."""
        shards = self.placement.shards
        if self.placement.hashing:
            rows, homes = ids, mixed(ids).astype(np.uint32) % np.uint32(len(shards))
        else:
            rows = self.checked(ids) // len(shards)  # vectorised, which the remainder is not
            homes = ids - rows * len(shards)
            rows = rows.astype(self.placement.id_dtype, copy=False)
        places = (np.flatnonzero(homes == position) for position in range(len(shards)))
        return [Route(s.server, own, rows.take(own)) for s, own in zip(shards, places, strict=True)]

    def all_ids(self, values_at_once: int) -> Iterator[Array]:
        count = max(values_at_once // self.width, 1)
        for start in range(0, self.id_limit, count):
            yield np.arange(start, min(start + count, self.id_limit))


def tables_of(plan: SplitPlan) -> dict[str, Table]:
    return {p.name: Table(p) for p in plan.parameters if p.sparse}


def unscaled(push: Push, plan: SplitPlan) -> dict[str, Gradient]:
    """The gradients in the form in which a program that holds the whole tables has them."""
    found: dict[str, Gradient] = dict(push.gradients)
    for name, table in tables_of(plan).items():
        if name in push.ids and name in push.gradients:
            found[name] = Rows(push.ids[name], push.gradients[name], table.id_limit)
    return {name: scaled(gradient, 1 / (push.scale or 1)) for name, gradient in found.items()}


class RowCache:
    """A trainer's copies of some rows. `state` is what it keeps beside each, to write it back.

    It has a further column like each of `more`. A column is valid until rows are added.
    """

    def __init__(self, table: Table, more: Mapping[str, Array] | None = None) -> None:
        self._index = KeyIndex()
        self._columns: dict[str, MemoryColumn] = {}
        for name, like in {_ROWS: table.zeros(0), **(more or {})}.items():
            self._column(name, like)

    def __getitem__(self, column: str) -> Array:
        return self._columns[column].values

    @property
    def rows(self) -> Array:
        return self[_ROWS]

    @property
    def state(self) -> Array:
        return self._column(_STATE, self.rows).values

    def ids(self) -> Array:
        """In the order of their slots."""
        return self._index.keys()

    def find(self, ids: Array) -> Array:
        """Each id's slot, or -1."""
        return self._index.find(ids)

    def count(self, slots: Array, tally: Array) -> None:
        """Adds a batch's tally of a hash table's keys."""
        self._column(_TALLY, tally).values[slots] += tally

    def tally(self) -> Array:
        """The sum of those, for each of `ids`."""
        has_any = _TALLY in self._columns
        return self[_TALLY] if has_any else np.zeros((len(self._index), 1), np.float32)

    def missing(self, ids: Array) -> Array:
        return np.unique(ids[self.find(ids) < 0])

    def add(
        self, ids: Array, rows: Array, state: Array | None = None, more: Tensors | None = None
    ) -> None:
        """The columns that are not given start at zero."""
        given = {_ROWS: rows, **(more or {}), **({} if state is None else {_STATE: state})}
        for name, values in given.items():
            self._column(name, values).append(values)
        self._index.add(ids)
        for name, column in self._columns.items():
            self._column(name, column.values)

    def remove(self, slots: Array) -> None:
        """The other rows may get other slots."""
        sources, holes = self._index.remove(slots)
        for column in self._columns.values():
            column.put(holes, column.take(sources))
            column.truncate(len(self._index))

    def _column(self, name: str, like: Array) -> MemoryColumn:
        """With zeros for the rows that it lacks."""
        column = self._columns.setdefault(name, MemoryColumn(like.dtype, like.shape[1:]))
        if lacking := len(self._index) - len(column):
            column.append(np.zeros((lacking, *like.shape[1:]), like.dtype))
        return column
