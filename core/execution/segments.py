"""Cuts a long program into segments that run one after another.

Paddle's executor works out, for each op, all the ops before and behind it: a chain of 7,000 takes
it 2 GB and half a minute. Segments keep that cost in proportion to the length.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dataflow import touched, written
from ..ir.edit import Copier
from ..ir.model import Cell, Op, Program, Value
from ..ir.ports import MAIN_PORTS

_MOST_OPS = 384
_MOST_FETCHED_ELEMENTS = 2**26


@dataclass
class Segment:
    program: Program
    # The values that it gives of those asked for, each with its own copy.
    fetch: dict[Value, Value]
    # The stored tensors through which it hands values on, and those that it is the last to read.
    fills: list[Value] = field(default_factory=list)
    empties: list[str] = field(default_factory=list)


def segments(program: Program, fetch: Sequence[Value], sizes: Mapping[Value, int]) -> list[Segment]:
    """`sizes` are the elements in fetched values. Where given, they bound a segment's too."""
    ops = [op for op in program.body.ops if op.kind != "fetch"]
    places: dict[Op | None, int] = {None: 0, **{op: n for n, op in enumerate(ops)}}
    fetched: list[list[Value]] = [[] for _ in range(len(ops) or 1)]
    for value in dict.fromkeys(fetch):
        fetched[places.get(value.producer, -1)].append(value)
    cuts = list(_cuts(program, ops, fetched, sizes))
    # The gradient of a loop or branch finds that one's tensors only within a single run.
    if not cuts or any(op.blocks and op.type.endswith("_grad") for op in ops):
        return [Segment(program, {value: value for value in fetch})]
    cutter = _Cutter(program)
    for start, stop in pairwise([0, *cuts, len(ops)]):
        cutter.add(ops[start:stop], [value for values in fetched[start:stop] for value in values])
    return cutter.finish()


def cut_places(program: Program, ops: list[Op]) -> list[int]:
    """The places among `ops`, past the first, across which only plain tensors are handed on."""
    ties = _ties(program, ops, [[] for _ in ops])
    return [place for place, count in enumerate(ties) if place and not count]


def _cuts(
    program: Program, ops: list[Op], fetched: list[list[Value]], sizes: Mapping[Value, int]
) -> Iterator[int]:
    count = elements = 0
    for place, ties in enumerate(_ties(program, ops, fetched)):
        size = sum(sizes.get(value, 0) for value in fetched[place])
        if count and not ties and (count >= _MOST_OPS or elements + size > _MOST_FETCHED_ELEMENTS):
            yield place
            count = elements = 0
        count, elements = count + 1 + len(fetched[place]), elements + size


def _ties(program: Program, ops: list[Op], fetched: list[list[Value]]) -> Iterator[int]:
    """Before each op, how many cells are in use that cannot be copied across a cut."""
    tied, first, last = _uncopyable(program), dict[Cell, int](), dict[Cell, int]()
    for place, op in enumerate(ops):
        for value in (*touched(op), *written(op), *fetched[place]):
            if value.cell in tied:
                first.setdefault(value.cell, place)
                last[value.cell] = place
    begun, ended = Counter(first.values()), Counter(last.values())
    return accumulate(begun[place - 1] - ended[place - 1] for place in range(len(ops)))


def _uncopyable(program: Program) -> set[Cell]:
    """Cells that are no plain tensor, that may be unset, or that several values alias."""
    plain = {value for value in program.inputs if value.form in ("dense", "none")}
    for op in program.body.ops:
        for port, values in op.outputs.items():
            if not (op.blocks or op.kind == "select_output") and port in MAIN_PORTS:
                plain.update(value for value in values if value.form == "dense")
    cells = {value.cell for value in program.values() if value not in plain}
    if not conventions(program).declares_variables:
        counts = Counter(value.cell for value in program.values())
        cells.update(cell for cell, count in counts.items() if count > 1 or cell.persistable)
    return cells - {value.cell for value in program.inputs if value.cell.persistable}


class _Cutter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs = {value.cell: value for value in reversed(program.inputs)}
        self._segments: list[Segment] = []
        # For each result so far: its segment's builder and copy, and the last segment to read it.
        self._made: dict[Value, tuple[Segment, Builder, Value]] = {}
        self._carriers: dict[Value, Value] = {}
        self._last_readers: dict[Value, Segment] = {}

    def add(self, ops: list[Op], fetch: list[Value]) -> None:
        # A ProgramDesc's source would bring every variable of the whole program along.
        source = None if conventions(self._program).declares_variables else self._program.source
        part, copier = Program(self._program.format, source=source), Copier()
        segment, builder = Segment(part, {}), Builder(part)
        used = (value for op in ops for value in (*touched(op), *written(op)))
        inputs: dict[Value, None] = {}
        for value in dict.fromkeys((*used, *fetch)):
            given = self._inputs.get(value.cell)
            if value.cell.persistable and (given or value in self._made):
                inputs[copy := copier.value(given or value)] = None
                if value in self._made:
                    copier.values[value] = copy
            elif value in self._made:
                carrier = self._carrier(value)
                inputs[stored := carrier.again()] = None
                builder.call("assign", copier.value(value), x=stored)
                self._last_readers[carrier] = segment
            elif value is given:
                inputs[copier.value(value)] = None
        part.inputs += inputs
        part.body.ops += map(copier.op, ops)
        segment.fetch.update((value, copier.values[value]) for value in fetch)
        for value in (value for op in ops for value in written(op)):
            self._made[value] = segment, builder, copier.values[value]
        self._segments.append(segment)

    def _carrier(self, value: Value) -> Value:
        if value not in self._carriers:
            segment, builder, copy = self._made[value]
            name = f"ampify.carried.{value.dtype}.{len(self._carriers)}"
            carrier = self._carriers[value] = value.like(Cell(name, persistable=True))
            segment.program.inputs.append(carrier)
            segment.fills.append(carrier)
            builder.call("assign", carrier.again(), x=copy)
        return self._carriers[value]

    def finish(self) -> list[Segment]:
        for carrier, segment in self._last_readers.items():
            segment.empties.append(carrier.name)
        return self._segments
