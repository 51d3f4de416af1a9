"""What holds some rows of a table, and how it lends them to a program for one update.

A shard is a `DenseShard`, a `HashShard` in memory or on disk, or a trainer's `Replica`. Roles use
all of them through `TableShard`. Rows are distinct within a call.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from ..execution.session import Session
from ..formats.tensors import Array
from .table import Tensors


class Loan(NamedTuple):
    """The rows that a program is about to be given gradients for."""

    rows: Array
    # How often the batch held each. None for a table that keeps no such counts.
    tally: Array | None = None
    # Whether the program leaves all other rows alone.
    is_by_row: bool = True
    # False for a program that only measures.
    is_written: bool = True


class TableShard(Protocol):
    def pull(self, rows: Array, /, trains: bool = True) -> Array:
        """The table's own values. In training, a new key reads the row that it would start with."""

    def read_rows(self, rows: Array, /) -> Tensors:
        """The rows as in training, and those of each tensor of the optimizer's state."""

    def write_rows(self, rows: Array, tensors: Mapping[str, Array], tally: Array | None, /) -> None:
        """Keeps what steps made of `read_rows`. With no tensors, only counts the rows as seen."""

    def lend(self, session: Session, loan: Loan) -> AbstractContextManager[Array]:
        """Meanwhile the session has the table and its state. Gives the rows' places in them."""


class DenseShard:
    """Rows of a plain table, which stay in the session that updates them."""

    def __init__(self, session: Session, tensors: Sequence[str]) -> None:
        self._session, self._tensors = session, tensors

    def pull(self, rows: Array, trains: bool = True) -> Array:
        return self._session.view(self._tensors[0]).take(rows, axis=0)

    def read_rows(self, rows: Array) -> Tensors:
        return {name: self._session.view(name).take(rows, axis=0) for name in self._tensors}

    def write_rows(self, rows: Array, tensors: Mapping[str, Array], tally: Array | None) -> None:
        for name, values in tensors.items():
            self._session.view(name)[rows] = values

    @contextmanager
    def lend(self, session: Session, loan: Loan) -> Iterator[Array]:
        """An update by row gets the rows side by side, on which it is twice as fast."""
        if not (loan.is_by_row and loan.is_written):
            yield loan.rows
            return
        # Row 0 stands in where none was pushed. It is not put back: a lazy optimizer moves it.
        is_pushed = len(loan.rows) > 0
        rows = loan.rows if is_pushed else np.zeros(1, np.int64)
        with ExitStack() as stack:
            for name in self._tensors:
                stack.enter_context(session.only_rows(name, rows, keeps=is_pushed))
            yield np.arange(len(loan.rows))


class KeyedShard(TableShard, Protocol):
    """A shard that finds its rows by key, and keeps them outside any session."""

    def others(self, rows: Array, /) -> Array:
        """Its keys that are not among these."""


def rows_lent(shard: KeyedShard, loan: Loan) -> Array:
    """The loan's rows come first. Unless the update is by row, all the others follow."""
    return loan.rows if loan.is_by_row else np.append(loan.rows, shard.others(loan.rows))


@contextmanager
def lend_copies(shard: KeyedShard, session: Session, loan: Loan) -> Iterator[Array]:
    rows = rows_lent(shard, loan)
    tensors = shard.read_rows(rows)
    for name, values in tensors.items():
        # Paddle's optimizers do not count a step on an empty tensor.
        session.set(name, values if len(rows) else np.pad(values, ((0, 1), (0, 0))))
    yield np.arange(len(loan.rows))
    if not loan.is_written:
        return
    tally = loan.tally
    if tally is not None and len(tally) < len(rows):
        tally = np.pad(tally, ((0, len(rows) - len(tally)), (0, 0)))
    shard.write_rows(rows, {name: session.peek(name)[: len(rows)] for name in tensors}, tally)
