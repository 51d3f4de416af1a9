"""Geo mode: a trainer runs its program against its own copy of what the servers hold."""

from collections.abc import Collection, Mapping

import numpy as np

from ...execution.failures import blaming_data
from ...execution.session import Session
from ...formats.tensors import Array
from ...ir.dataflow import touched, written
from ...ir.edit import copy_program
from ...ir.model import Block, Cell, Op, Program, Value
from ...partition.fleet.fleet_plan import FleetPlan, FleetTable
from ...partition.fleet.remote_ops import LOOKUP, PUSH, SEND
from ...tables.replica import Replica
from ...tables.table import Tensors, tables_of
from ..roles.client import ParameterClient
from ..roles.pushes import Push

# The state that a replica keeps beside each row.
_GRADIENT_SUM = "@gradient_sum"


class Intercepted:
    """Runs a trainer's program in pieces, and hands the ops between them to a table client."""

    def __init__(
        self, program: Program, plan: FleetPlan, session: Session, kept: Collection[str] = ()
    ) -> None:
        """The tensors `kept` can be read from the session after a run."""
        self._plan = plan
        self._session = session
        self._pieces = _pieces(copy_program(program), {plan.loss, *kept})

    def run(self, tables: ParameterClient) -> Array:
        """Returns the loss. The feeds must be in the session."""
        for piece in self._pieces:
            if isinstance(piece, Program):
                with blaming_data("the program"):
                    self._session.run(piece, fetch=[])
            else:
                self._answer(piece, tables)
        loss: Array = self._session.get(self._plan.loss)
        return loss

    def _answer(self, op: Op, tables: ParameterClient) -> None:
        table = self._plan.tables[op.attrs["table_id"]]
        if op.kind == SEND:
            gradient = np.concatenate([array.ravel() for array in self._read(op, "x")])
            tables.push(Push({table.name: gradient}, {}))
        elif op.kind == PUSH:
            ids = self._read(op, "ids")[0]
            gradient = self._read(op, "outputs")[0]
            tables.push(Push({table.name: gradient}, {table.name: ids.ravel()}))
        else:
            for ids, out in zip(self._read(op, "ids"), op.results(), strict=True):
                rows = tables.pull({table.name: ids.ravel()})[table.name]
                rows[ids.ravel() == op.attrs["padding_idx"]] = 0
                self._session.set(out.name, rows.reshape(*ids.shape, table.width))

    def _read(self, op: Op, port: str) -> list[Array]:
        return [self._session.get(value.name) for value in op.inputs[port]]


def _pieces(program: Program, kept: Collection[str]) -> list[Program | Op]:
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
            if value.form != "none" and (is_handed_on or value.name in kept):
                value.cell.persistable = True
    for piece in pieces:
        if isinstance(piece, Program):
            made = {value for op in piece.walk() for value in op.results()}
            read: dict[Value, None] = {v: None for op in piece.walk() for v in op.operands()}
            piece.inputs = [v for v in read if v not in made and v.form != "none"]
    return pieces


class GeoCopy:
    """Applies SGD here. Its delta is the rate times the summed gradient, so `flush` sends that."""

    def __init__(self, plan: FleetPlan, session: Session, servers: ParameterClient) -> None:
        self._plan, self._session, self._servers = plan, session, servers
        self._by_name = {table.name: table for table in plan.tables}
        self._drop_copy()

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        for name, own in ids.items():
            if len(missing := self._replicas[name].missing(own)):
                self._replicas[name].add(missing, self._servers.pull({name: missing}))
        return {name: self._replicas[name].pull(own) for name, own in ids.items()}

    def push(self, push: Push) -> None:
        for name, gradient in push.gradients.items():
            table = self._by_name[name]
            if name in self._replicas:
                ids, places = np.unique(push.ids[name], return_inverse=True)
                tensors = self._replicas[name].read_rows(ids)
                np.subtract.at(tensors[name], places, table.rule.rate * gradient)
                np.add.at(tensors[_GRADIENT_SUM], places, gradient)
                self._replicas[name].write_rows(ids, tensors, None)
            else:
                self._dense_sums[name] = self._dense_sums.get(name, 0) + gradient
                descend(self._session, table, gradient)

    def flush(self) -> None:
        """Pushes this trainer's share of the mean delta, and drops its rows."""
        sums, ids = self._dense_sums, {}
        for name, replica in self._replicas.items():
            changes = replica.take_changes()
            if len(changes.ids):
                ids[name], sums[name] = changes.ids, changes.tensors[_GRADIENT_SUM]
        share = 1 / self._plan.trainers
        self._servers.push(Push({name: share * total for name, total in sums.items()}, ids))
        self._servers.flush()
        self._drop_copy()

    def _drop_copy(self) -> None:
        self._dense_sums: Tensors = {}
        self._replicas = {
            name: Replica(table, [_GRADIENT_SUM], gives_deltas=False)
            for name, table in tables_of(self._plan.parameters).items()
        }


def descend(session: Session, table: FleetTable, gradient: Array) -> None:
    """A step of SGD on the session's copies of a dense table's tensors."""
    for name in table.tensors:
        value = session.get(name)
        own, gradient = gradient[: value.size], gradient[value.size :]
        session.set(name, value - np.float32(table.rule.rate) * own.reshape(value.shape))
