"""Copies each op to its owner, and adds a channel wherever a role reads what another makes.

A role's ops are put in turns: those of one turn need only what was sent in earlier ones. Each
turn ends with the fetches of what it sends, so the roles never wait for each other in a circle.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...errors import InputError
from ...ir.build import Builder
from ...ir.dataflow import touched, written
from ...ir.edit import Copier, empty_like
from ...ir.model import Cell, Op, Program, Value
from .owners import Owners, makers

# Stands for the end of a program, after all its turns.
_LAST = -1
_MOVE_THE_CUT = "Move the cut, so that these ops are in one role."


@dataclass
class PartProgram:
    """One role's share of the program, while it is being built."""

    program: Program
    copier: Copier = field(default_factory=Copier)
    turns: dict[int, list[Op]] = field(default_factory=lambda: defaultdict(list))
    # The turn from which it has each value.
    has: dict[Value, int] = field(default_factory=dict)
    # The last turn that wrote each cell, and the last that read or wrote it.
    wrote: dict[Cell, int] = field(default_factory=dict)
    used: dict[Cell, int] = field(default_factory=dict)
    sends: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Transfer:
    value: Value
    name: str
    source: int
    target: int


class Cutter:
    """`follows` holds the ops that must wait for a value which they do not read."""

    def __init__(
        self, program: Program, owners: Owners, count: int, follows: Mapping[Op, Value]
    ) -> None:
        self._program, self._owners, self._follows = program, owners, follows
        self._made_by, self._inputs = makers(program), set(program.inputs)
        self._writes = Counter(value.cell for value in program.values())
        self._namer, self._names = Builder(program), dict[Value, str]()
        self.parts = [PartProgram(empty_like(program)) for _ in range(count)]
        self.transfers: list[Transfer] = []

    def role_of(self, value: Value) -> int:
        """The role that has the value without being sent it."""
        while (op := self._made_by.get(value)) and op not in self._owners.ops and op.operands():
            value = op.operands()[0]
        return self._owners.ops.get(op, 0) if op else self._owners.inputs.get(value, 0)

    def cut(self, results: Sequence[Value]) -> None:
        """Each role returns its own of the `results`, and after them what it sends."""
        roles = self._roles(results)
        for op in self._program.body.ops:
            for role in sorted(roles[op]):
                self._place(op, role)
        self._check_loops()
        for role, part in enumerate(self.parts):
            self._finish(part, [value for value in results if self.role_of(value) == role])

    def _roles(self, results: Sequence[Value]) -> dict[Op, set[int]]:
        """Where each op runs: with its owner or, if it has none, in every role that needs it."""
        wanted: dict[Value, set[int]] = defaultdict(set)
        wanted.update((value, {self.role_of(value)}) for value in results)
        roles: dict[Op, set[int]] = {}
        for op in reversed(self._program.body.ops):
            needed = {role for value in written(op) for role in wanted[value]}
            roles[op] = {self._owners.ops[op]} if op in self._owners.ops else needed
            for value in self._read(op):
                wanted[value] |= roles[op]
        return roles

    def _read(self, op: Op) -> list[Value]:
        """A branch may leave a cell as it was, so it needs what the cell held before."""
        if not op.blocks:
            return op.operands()
        cells, earlier = {value.cell for value in written(op)}, {}
        ops = self._program.body.ops
        for value in (v for other in ops[: ops.index(op)] for v in written(other)):
            if value.cell in cells:
                earlier[value.cell] = value
        outer = (v for v in touched(op) if v in self._inputs or self._made_by.get(v, op) is not op)
        return [*outer, *earlier.values()]

    def _place(self, op: Op, role: int) -> None:
        part, read, results = self.parts[role], self._read(op), written(op)
        overwritten = {value.cell for value in results}
        for value in dict.fromkeys(read):
            if value not in part.has:
                self._obtain(value, role, value.cell in overwritten)
        turn = max(
            [
                part.has.get(self._follows[op], 0) if op in self._follows else 0,
                *(max(part.has[value], part.wrote.get(value.cell, 0)) for value in read),
                *(part.used.get(cell, 0) for cell in overwritten),
            ]
        )
        part.turns[turn].append(part.copier.op(op))
        part.has |= dict.fromkeys(results, turn)
        part.wrote |= dict.fromkeys(overwritten, turn)
        for value in (*read, *results):
            part.used[value.cell] = max(turn, part.used.get(value.cell, 0))

    def _obtain(self, value: Value, role: int, is_overwritten: bool) -> None:
        """Makes the value available to the role, through a channel if another role has it."""
        part, op = self.parts[role], self._made_by.get(value)
        home = self._owners.ops[op] if op else self._owners.inputs.get(value, role)
        if home == role or value.form == "none":
            part.has[value] = 0
            return
        if value.form != "dense" or value.dtype is None:
            raise InputError(f"{value.name} would cross the cut, and is no tensor.", _MOVE_THE_CUT)
        if value not in self._names:
            self._names[value] = self._namer.cell(f"ampify.cut.{len(self._names)}").name
            self.parts[home].sends.append(value)
        self.transfers.append(Transfer(value, self._names[value], home, role))
        turn = part.has[value] = self.parts[home].has.setdefault(value, 0) + 1
        fed = value.like(Cell(self._names[value]))
        part.program.inputs.append(fed)
        if not is_overwritten:
            part.copier.values[value] = fed
        elif value.cell.persistable:
            raise InputError(f"two roles would store {value.name}.", _MOVE_THE_CUT)
        else:
            builder = Builder(part.program)
            with builder.into(part.turns[turn]):
                builder.call("assign", part.copier.value(value), x=fed)

    def _check_loops(self) -> None:
        """The gradient of a loop or branch finds that one's tensors only within a single run."""
        ops = [op for op in self._program.body.ops if op.blocks]
        if not any(op.type.endswith("_grad") for op in ops):
            return
        places = {
            (role, turn)
            for role, part in enumerate(self.parts)
            for turn, own in part.turns.items()
            if any(op.blocks for op in own)
        }
        if len(places) > 1:
            raise InputError(
                "a loop or branch has a gradient, and a cut lies between the two.",
                "Keep every loop and branch in the role that computes the loss.",
            )

    def _finish(self, part: PartProgram, results: list[Value]) -> None:
        """Lays the turns end to end, each followed by its sends, and then the results."""
        program, copier = part.program, part.copier
        builder, fetches = Builder(program), defaultdict[int, list[Op]](list)
        for column, value in enumerate([*results, *part.sends]):
            copy, is_sent = copier.value(value), column >= len(results)
            turn = part.has[value] if is_sent else _LAST
            if is_sent and self._writes[value.cell] > 1:
                copy = self._kept(part, copy, turn, f"{self._names[value]}.kept")
            with builder.into(fetches[turn]):
                name = self._names[value] if is_sent else f"ampify.output.{column}"
                builder.fetch(copy, name).attrs["col"] = column
        for turn in sorted({*part.turns, *fetches} - {_LAST}):
            program.body.ops += [*part.turns[turn], *fetches[turn]]
        program.body.ops += fetches[_LAST]
        received = set(program.inputs)
        own = (copier.values[value] for value in self._program.inputs if value in copier.values)
        program.inputs[:0] = [v for v in own if v.producer is None and v not in received]

    def _kept(self, part: PartProgram, value: Value, turn: int, name: str) -> Value:
        """A copy, made at once, of a value whose cell may be overwritten before it is sent."""
        builder, ops = Builder(part.program), part.turns[turn]
        with builder.into([]) as copying:
            kept = builder.call("assign", value.like(Cell(name)), x=value)
        place = next((n + 1 for n, op in enumerate(ops) if value in written(op)), 0)
        ops[place:place] = copying
        return kept
