"""Geo mode: a trainer runs its program against its own copy of what the servers hold."""

from typing import Protocol

import numpy as np

from ...errors import InputError
from ...execution.failures import blaming_data
from ...execution.session import Session
from ...formats.tensors import Array
from ...ir.dataflow import touched, written
from ...ir.edit import copy_program
from ...ir.model import Block, Cell, Op, Program, Value
from ...partition.fleet.plan import FleetPlan, FleetTable
from ...partition.fleet.remote_ops import LOOKUP, PUSH, SEND


class Tables(Protocol):
    """What stands in for the servers. Ids are flat, and a dense gradient is laid end to end."""

    def pull_rows(self, table: FleetTable, ids: Array) -> Array: ...

    def push_rows(self, table: FleetTable, ids: Array, gradient: Array) -> None: ...

    def send(self, table_id: int, gradient: Array) -> None: ...


class Intercepted:
    """Runs a trainer's program in pieces, and hands the ops between them to `Tables`."""

    def __init__(self, program: Program, layout: FleetPlan, session: Session) -> None:
        self._layout = layout
        self._session = session
        self._pieces = _pieces(copy_program(program), layout.loss)

    def run(self, tables: Tables) -> Array:
        """Returns the loss. The feeds must be in the session."""
        for piece in self._pieces:
            if isinstance(piece, Program):
                with blaming_data("the program"):
                    self._session.run(piece, fetch=[])
            else:
                self._answer(piece, tables)
        loss: Array = self._session.get(self._layout.loss)
        return loss

    def _answer(self, op: Op, tables: Tables) -> None:
        table = self._layout.tables[op.attrs["table_id"]]
        if op.kind == SEND:
            tables.send(table.id, np.concatenate([a.ravel() for a in self._read(op, "x")]))
        elif op.kind == PUSH:
            tables.push_rows(table, self._read(op, "ids")[0].ravel(), self._read(op, "outputs")[0])
        else:
            for ids, out in zip(self._read(op, "ids"), op.results(), strict=True):
                rows = tables.pull_rows(table, ids.ravel())
                rows[ids.ravel() == op.attrs["padding_idx"]] = 0
                self._session.set(out.name, rows.reshape(*ids.shape, table.width))

    def _read(self, op: Op, port: str) -> list[Array]:
        return [self._session.get(value.name) for value in op.inputs[port]]


def _pieces(program: Program, loss: str) -> list[Program | Op]:
    """What passes from one piece to another is made persistable, so that the session keeps it."""
    pieces: list[Program | Op] = []
    homes: dict[Cell, Program | Op | None] = {value.cell: None for value in program.inputs}
    for op in program.body.ops:
        if op.kind in (LOOKUP, PUSH, SEND):
            pieces.append(op)
        else:
            if not pieces or isinstance(pieces[-1], Op):
                pieces.append(Program("desc", Block(), source=program.source))
            assert isinstance(pieces[-1], Program)
            pieces[-1].body.ops.append(op)
        for value in (*touched(op), *written(op)):
            is_handed_on = homes.setdefault(value.cell, pieces[-1]) is not pieces[-1]
            if value.form != "none" and (is_handed_on or value.name == loss):
                value.cell.persistable = True
    for piece in pieces:
        if isinstance(piece, Program):
            made = {value for op in piece.walk() for value in op.results()}
            read: dict[Value, None] = {v: None for op in piece.walk() for v in op.operands()}
            piece.inputs = [v for v in read if v not in made and v.form != "none"]
    return pieces


class _Rows:
    """The rows of one table that were used since the last merge, and their summed gradients."""

    def __init__(self, width: int) -> None:
        self.slots: dict[int, int] = {}
        self.values = np.zeros((0, width), np.float32)
        self.gradient = np.zeros((0, width), np.float32)

    def add(self, ids: list[int], values: Array) -> None:
        start, stop = len(self.slots), len(self.slots) + len(ids)
        if stop > len(self.values):
            room = ((0, 2 * stop - len(self.values)), (0, 0))
            self.values, self.gradient = np.pad(self.values, room), np.pad(self.gradient, room)
        self.slots.update(zip(ids, range(start, stop), strict=True))
        self.values[start:stop] = values

    def find(self, ids: Array) -> Array:
        return np.array([self.slots[row] for row in ids.tolist()], np.int64)


class LocalCopy:
    """Applies SGD here. Its delta is the rate times the summed gradient, so `merge` sends that."""

    def __init__(self, layout: FleetPlan, session: Session, servers: Tables) -> None:
        self._layout = layout
        self._session = session
        self._servers = servers
        self._rows: dict[int, _Rows] = {}
        self._dense: dict[int, Array] = {}

    def pull_rows(self, table: FleetTable, ids: Array) -> Array:
        check_ids(table, ids)
        rows = self._rows.setdefault(table.id, _Rows(table.width))
        if missing := [row for row in np.unique(ids).tolist() if row not in rows.slots]:
            rows.add(missing, self._servers.pull_rows(table, np.array(missing, np.int64)))
        found: Array = rows.values[rows.find(ids)]
        return found

    def push_rows(self, table: FleetTable, ids: Array, gradient: Array) -> None:
        rows = self._rows[table.id]
        slots = rows.find(ids)
        np.subtract.at(rows.values, slots, table.rule.rate * gradient)
        np.add.at(rows.gradient, slots, gradient)

    def send(self, table_id: int, gradient: Array) -> None:
        self._dense[table_id] = self._dense.get(table_id, 0) + gradient
        descend(self._session, self._layout.tables[table_id], gradient)

    def merge(self) -> None:
        """Pushes this trainer's share of the mean delta, and forgets its rows."""
        share = 1 / self._layout.trainers
        for table_id, gradient in self._dense.items():
            self._servers.send(table_id, share * gradient)
        for table_id, rows in self._rows.items():
            if ids := list(rows.slots):
                gradient = share * rows.gradient[: len(ids)]
                self._servers.push_rows(self._layout.tables[table_id], np.array(ids), gradient)
        self._dense, self._rows = {}, {}


def descend(session: Session, table: FleetTable, gradient: Array) -> None:
    """A step of SGD on the session's copies of a dense table's tensors."""
    for name in table.tensors:
        value = session.get(name)
        own, gradient = gradient[: value.size], gradient[value.size :]
        session.set(name, value - np.float32(table.rule.rate) * own.reshape(value.shape))


def check_ids(table: FleetTable, ids: Array) -> None:
    """The servers would make up a row for any id."""
    if len(outside := ids[(ids < 0) | (ids >= table.height)]):
        raise InputError(
            f"the data looks up row {outside[0]} of {table.name}, which has {table.height:,} rows.",
            "Check the ids in --data.",
        )
