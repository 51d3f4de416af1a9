"""Programs, blocks, ops, values and the cells that store them.

Kinds, ports and attributes have Paddle's phi names whatever the format. The `source` of each
object belongs to the format that read it, which uses it to keep what the IR does not model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .dtypes import FLOATS, ITEM_SIZE

Format = Literal["desc", "pir"]
# "rows" is Paddle's SelectedRows; "none" holds the place of a tensor that is left out.
Form = Literal["dense", "rows", "array", "other", "none"]

# Ops that ampify adds carry this name scope, which both formats save.
ADDED_SCOPE = "/ampify/"
# That of the op which states a weight's true dtype: see formats/desc/low_weights.py.
STORED_SCOPE = f"{ADDED_SCOPE}stored/"
# That of the ops which transform a raw feed. On a fetch, it says that some feed is hashed.
FEATURE_SCOPE = f"{ADDED_SCOPE}feature/"


@dataclass(eq=False, slots=True)
class Cell:
    """A place that holds a tensor: a ProgramDesc variable, or what PIR updates in place.

    A parameter that is not persistable, such as an RNN's dropout state, is in no weight file.
    """

    name: str
    persistable: bool = False
    is_parameter: bool = False
    source: Any = field(default=None, repr=False)


@dataclass(eq=False, slots=True)
class Value:
    """One definition of a cell's contents. Inputs and block arguments have no producer."""

    cell: Cell
    dtype: str | None
    shape: tuple[int, ...] | None = None
    form: Form = "dense"
    lod_level: int = 0
    producer: Op | None = field(default=None, repr=False)
    source: Any = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.cell.name

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def size(self) -> int | None:
        """The number of elements, where every dimension is known."""
        if self.shape is None or any(dim < 0 for dim in self.shape):
            return None
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size or 0) * ITEM_SIZE.get(self.dtype or "", 0)

    def like(self, cell: Cell, dtype: str | None = None) -> Value:
        """A value of this type in `cell`, not yet produced by any op."""
        return Value(cell, dtype or self.dtype, self.shape, self.form, self.lod_level)

    def again(self) -> Value:
        """The next value of this cell: give it to the op that overwrites this one."""
        return Value(self.cell, self.dtype, self.shape, self.form, self.lod_level)


Ports = dict[str, list[Value]]


@dataclass(eq=False, slots=True)
class Op:
    """`kind` is the op's name in the IR, and `type` its name in the file.

    `while` and `if` read `cond`, and their blocks may read and overwrite outer cells. `out` is
    what they leave behind. A `while` starts its block's arguments from `x`.
    """

    kind: str
    type: str
    inputs: Ports = field(default_factory=dict)
    outputs: Ports = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""
    blocks: Sequence[Block] = ()
    source: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for values in self.outputs.values():
            for value in values:
                value.producer = self

    @property
    def added(self) -> bool:
        """Whether ampify put this op into the program."""
        return self.scope.startswith(ADDED_SCOPE)

    def operands(self) -> list[Value]:
        # Every pass asks this of every op, and a comprehension takes twice as long.
        found = []
        for values in self.inputs.values():
            found += values
        return found

    def results(self) -> list[Value]:
        found = []
        for values in self.outputs.values():
            found += values
        return found

    def input(self, port: str) -> Value | None:
        values = self.inputs.get(port)
        return values[0] if values else None

    def output(self, port: str) -> Value | None:
        values = self.outputs.get(port)
        return values[0] if values else None

    def set_output(self, port: str, *values: Value) -> None:
        self.outputs[port] = list(values)
        for value in values:
            value.producer = self

    def replace_operands(self, replace: Callable[[Value], Value]) -> None:
        self.inputs = {port: [replace(v) for v in values] for port, values in self.inputs.items()}


@dataclass(eq=False, slots=True)
class Block:
    ops: list[Op] = field(default_factory=list)
    args: list[Value] = field(default_factory=list)
    source: Any = field(default=None, repr=False)

    def walk(self) -> Iterator[Op]:
        """Every op, each one before those of its blocks."""
        for op in self.ops:
            yield op
            if op.blocks:  # few have any, and the test is cheaper than an empty loop
                for block in op.blocks:
                    yield from block.walk()

    def insert_after(self, added: Mapping[Op | None, list[Op]]) -> None:
        """Puts each list behind the op that is its key, or first where that is None."""
        behind = (new for op in self.ops for new in (op, *added.get(op, ())))
        self.ops[:] = [*added.get(None, ()), *behind]


@dataclass(eq=False, slots=True)
class Program:
    """`inputs` are the values that no op produces: stored tensors, and feeds without a feed op.

    A stored tensor that nothing reads is among them too, since the weight file still holds it.
    """

    format: Format
    body: Block = field(default_factory=Block)
    inputs: list[Value] = field(default_factory=list)
    source: Any = field(default=None, repr=False)

    def walk(self) -> Iterator[Op]:
        return self.body.walk()

    def blocks(self) -> list[Block]:
        return [self.body, *(block for op in self.walk() for block in op.blocks)]

    def values(self) -> list[Value]:
        found = list(self.inputs)
        for op in self.walk():
            for block in op.blocks:
                found += block.args
            for values in op.outputs.values():
                found += values
        return found

    def persistables(self) -> dict[str, Value]:
        """The first value of each tensor that outlives a run, by name."""
        found: dict[str, Value] = {}
        for value in self.values():
            if value.cell.persistable and value.form in ("dense", "rows"):
                found.setdefault(value.name, value)
        return found

    def feeds(self) -> list[Value]:
        ops = _in_column_order(self.body, "feed")
        if ops:
            return [value for op in ops for value in op.results()]
        unstored = (v for v in self.inputs if not (v.cell.persistable or v.cell.is_parameter))
        return [value for value in unstored if value.form == "dense"]

    def fetches(self) -> list[tuple[str, Value]]:
        """Each output with the name by which callers ask for it."""
        return [
            (str(op.attrs.get("name", value.name)), value)
            for op in _in_column_order(self.body, "fetch")
            for value in op.operands()
        ]

    def numbered(self) -> dict[Op, int]:
        """Each op's number. Added ops have none, so a conversion keeps the others' numbers."""
        return {op: n for n, op in enumerate(op for op in self.walk() if not op.added)}


def _in_column_order(block: Block, kind: str) -> list[Op]:
    ops = [op for op in block.ops if op.kind == kind]
    return sorted(ops, key=lambda op: col if isinstance(col := op.attrs.get("col"), int) else 0)
