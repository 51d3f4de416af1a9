"""Cuts a role's program where it must wait for another, so that it can work on meanwhile."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ....analysis.constants import constant_ops
from ....execution.session import Session, Tensor
from ....formats.arrays import Lod
from ....formats.tensors import Array, numpy_dtype
from ....ir.conventions import conventions
from ....ir.dataflow import touched, upstream, written
from ....ir.edit import Copier, empty_like
from ....ir.model import Cell, Op, Program, Value


@dataclass
class Turn:
    program: Program
    # The tensors that other roles must have sent, and all that it is fed.
    awaits: set[str] = field(default_factory=set)
    feeds: list[str] = field(default_factory=list)
    # The role's outputs that it makes, by their columns.
    outputs: dict[int, Value] = field(default_factory=dict)
    # What it leaves to later turns, under the names by which they are fed it.
    carried: dict[str, Value] = field(default_factory=dict)

    @cached_property
    def stored(self) -> Collection[str]:
        return self.program.persistables().keys()

    def run(self, session: Session, held: dict[str, Tensor]) -> dict[int, Array | Lod]:
        """`held` has the tensors of one micro-batch, and gains those that are carried."""
        fetched = {n: value for n, value in self.carried.items() if not value.cell.persistable}
        feeds = {n: held[n] for n in self.feeds}
        wanted = [*self.outputs.values(), *fetched.values()]
        found = session.run(self.program, feeds, wanted, with_offsets=True)
        held |= {name: session.read(name) for name in self.carried if name not in fetched}
        for (name, value), array in zip(fetched.items(), found[len(self.outputs) :], strict=True):
            is_unset = isinstance(array, np.ndarray) and not array.size
            held[name] = array.astype(numpy_dtype(str(value.dtype))) if is_unset else array
        return dict(zip(self.outputs, found, strict=False))


def turns_of(program: Program, received: Collection[str], sent: Collection[int]) -> list[Turn]:
    """`sent` are columns. Their fetches stand where the role may begin to wait."""
    columns = {op: n for n, op in enumerate(fetch_ops(program))}
    builder = _TurnBuilder(program, received)
    sending = {op for op in columns if columns[op] in sent}
    for ops in _runs(program, received, sending):
        builder.add(ops)
    for op, column in columns.items():
        builder.fetch(op, column)
    return builder.turns


def fetch_ops(program: Program) -> list[Op]:
    ops = (op for op in program.body.ops if op.kind == "fetch")
    return sorted(ops, key=lambda op: int(op.attrs.get("col", 0)))


def _runs(program: Program, received: Collection[str], sending: set[Op]) -> Iterator[list[Op]]:
    run, has_sent, awaited = list[Op](), False, set(received)
    for op in program.body.ops:
        arriving = awaited.intersection(v.name for v in touched(op) if v.producer is None)
        if arriving and has_sent:
            yield run
            run, has_sent = [], False
        run.append(op)
        awaited -= arriving
        has_sent |= op in sending
    yield run


class _TurnBuilder:
    def __init__(self, program: Program, received: Collection[str]) -> None:
        self._program, self._received, self._fixed = program, received, constant_ops(program)
        self._has_names = conventions(program).declares_variables
        self._given = {value.cell: value for value in reversed(program.inputs)}
        self.turns: list[Turn] = []
        # The turn of each result and fetch so far, with its copies, and each cell's last value.
        self._places: dict[Value | Op, tuple[Turn, Mapping[Value, Value]]] = {}
        self._latest: dict[Cell, Value] = {}
        self._names: dict[Value, str] = {}

    def add(self, ops: list[Op]) -> None:
        turn, copier = Turn(empty_like(self._program)), Copier()
        read = [value for op in ops if self._is_needed(op) for value in touched(op)]
        # A branch may leave a cell as it was.
        kept = (value.cell for op in ops if op.blocks for value in written(op))
        read += [self._latest[cell] for cell in kept if cell in self._latest]
        # Paddle wants to see some constants, such as an axis, so they are made again.
        again = upstream((v for v in read if v in self._places), self._fixed.__contains__)
        ops = [op for op in self._program.body.ops if op in again] + ops
        for value in dict.fromkeys(read):
            if value.producer not in again:
                self._obtain(value, turn, copier)
        turn.program.body.ops += [copier.op(op) for op in ops if op.kind != "fetch"]
        for op in (op for op in ops if op not in again):
            self._places |= dict.fromkeys((op, *written(op)), (turn, copier.values))
            self._latest |= {value.cell: value for value in written(op)}
        self.turns.append(turn)

    def _is_needed(self, op: Op) -> bool:
        """An output stays with the turn that made it."""
        return op.kind != "fetch" or op.operands()[0] not in self._places

    def _obtain(self, value: Value, turn: Turn, copier: Copier) -> None:
        inputs, given = turn.program.inputs, self._given.get(value.cell)
        if value.cell.persistable and (value is given or value in self._places):
            copier.values[value] = stored = copier.value(given or value)
            if stored not in inputs:
                inputs.append(stored)
        elif value is given:
            inputs.append(copier.value(value))
            if value.form == "dense" and not value.cell.is_parameter:
                turn.feeds.append(value.name)
            if value.name in self._received:
                turn.awaits.add(value.name)
        elif value in self._places and value.form != "none":
            maker, copies = self._places[value]
            if self._has_names:
                # By its variable, since no op can copy one that holds only a shape.
                copies[value].cell.persistable, name = True, value.name
            else:
                name = self._names.setdefault(value, f"ampify.carried.{len(self._names)}")
                copier.cells[value.cell] = Cell(name)
                copier.values[value] = value.like(copier.cells[value.cell])
            maker.carried[name] = copies[value]
            inputs.append(copier.value(value))
            turn.feeds.append(name)

    def fetch(self, op: Op, column: int) -> None:
        value = op.operands()[0]
        turn, copies = self._places.get(value) or self._places[op]
        turn.outputs[column] = copies[value]
