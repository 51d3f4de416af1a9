"""Who reads each value, and which values must share a dtype."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator

from .conventions import conventions
from .model import Block, Cell, Op, Program, Value
from .ports import CARRIERS, compute_inputs, compute_outputs


def readers(program: Program, of: Container[Value] | None = None) -> dict[Value, list[Op]]:
    """The ops that read each value, or each one `of` these, in order. Any may be looked up."""
    found: dict[Value, list[Op]] = defaultdict(list)
    for op in program.walk():
        for value in op.operands():
            if of is not None and value not in of:
                continue
            ops = found[value]
            if not ops or ops[-1] is not op:
                ops.append(op)
    return found


def with_blocks(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for block in op.blocks:
            yield from block.walk()


def touched(op: Op) -> list[Value]:
    """What the op reads, in its blocks too."""
    if not op.blocks:
        return op.operands()
    return [value for inner in with_blocks([op]) for value in inner.operands()]


def written(op: Op) -> list[Value]:
    if not op.blocks:
        return op.results()
    return [value for inner in with_blocks([op]) for value in inner.results()]


def upstream(values: Iterable[Value], through: Callable[[Op], bool] = lambda op: True) -> set[Op]:
    """The ops that `values` are computed from, as far back as `through` admits them."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        op = pending.pop().producer
        if op is not None and op not in found and through(op):
            found.add(op)
            pending.extend(touched(op))
    return found


def yielded(block: Block) -> list[Value]:
    return block.ops[-1].operands() if block.ops and block.ops[-1].kind == "yield" else []


def links(program: Program) -> Iterator[tuple[Op | None, list[Value]]]:
    """Sets of values that must share a dtype, each with the op that joins them, if one does."""
    has_variables = conventions(program).declares_variables
    for op in (op for block in program.blocks() for op in block.ops):
        if op.kind in CARRIERS:
            yield op, compute_inputs(op) + compute_outputs(op)
        elif op.blocks and not has_variables:
            yield from ((op, values) for values in _carried(op))
    cells = [value.cell for value in program.values()]
    if len(set(cells)) < len(cells):
        yield from ((None, values) for values in _in_one_cell(program))


def _in_one_cell(program: Program) -> Iterator[list[Value]]:
    cells: dict[Cell, list[Value]] = defaultdict(list)
    homes: dict[Cell, Block] = {}
    shared: set[Cell] = set()
    has_variables = conventions(program).declares_variables
    for value in program.inputs:
        cells[value.cell].append(value)
        shared.add(value.cell)
    for block in program.blocks():
        for value in block.args:
            cells[value.cell].append(value)
            shared.add(value.cell)
        for op in block.ops:
            for value in op.results():
                cells[value.cell].append(value)
                if op.blocks or homes.setdefault(value.cell, block) is not block:
                    shared.add(value.cell)
    for cell, values in cells.items():
        if len(values) > 1:
            # Where ProgramDesc merely reuses a name within a block, each value can get its own.
            is_bound = not has_variables or cell.persistable or values[0].form == "array"
            if is_bound or cell in shared:
                yield values


def _carried(op: Op) -> Iterator[list[Value]]:
    columns = [op.outputs.get("out", [])]
    if op.kind == "while":
        body = op.blocks[0]
        columns += [op.inputs.get("x", []), body.args, yielded(body)[1:]]
    elif op.kind == "if":
        columns += [yielded(block) for block in op.blocks]
    for position in range(max(map(len, columns))):
        yield [column[position] for column in columns if position < len(column)]


class Groups:
    """Values that must share a dtype: loop-carried, merged by a branch, aliased, in one array."""

    def __init__(self, program: Program) -> None:
        self._members: dict[Value, list[Value]] = {}
        # The values that are not alone in their group.
        self.shared = self._members.keys()
        for _, values in links(program):
            floats = [value for value in values if value.is_float]
            for value in floats[1:]:
                self._join(floats[0], value)

    def leader(self, value: Value) -> Value:
        """The one value that stands for this one's group."""
        members = self._members.get(value)
        return members[0] if members else value

    def members(self, value: Value) -> list[Value]:
        return self._members.get(value) or [value]

    def is_shared(self, value: Value) -> bool:
        return value in self._members

    def _join(self, first: Value, second: Value) -> None:
        if first is second:
            return
        large = self._members.setdefault(first, [first])
        small = self._members.setdefault(second, [second])
        if large is not small:
            if len(large) < len(small):
                large, small = small, large
            large.extend(small)
            for value in small:
                self._members[value] = large
