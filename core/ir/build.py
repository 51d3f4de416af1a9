"""Making ops in terms that hold for both formats.

An attribute that PIR takes as an operand (`scale`, `shape`) may be given as a number or as a
value. An op whose result is `old.again()` overwrites that cell, and one whose result is in a
persistable cell stores it. The formats' writers spell each of these out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .. import ops as op_tables
from .conventions import conventions
from .dtypes import FP32, SHORT
from .model import ADDED_SCOPE, Block, Cell, Format, Op, Ports, Program, Value

# The bits of ProgramDesc's `op_role`.
FORWARD, BACKWARD, OPTIMIZE, RPC, LR_SCHEDULE, LOSS = 0, 1, 2, 4, 16, 256


def native_type(kind: str, format: Format) -> str:
    """The name under which `format` saves a new op of this kind."""
    if format == "pir":
        return op_tables.pir_name(kind) or kind
    return "conditional_block" if kind == "if" else op_tables.desc_type(kind) or kind


class Builder:
    """Appends ops to `ops`: the end of the program, unless `into` says otherwise."""

    def __init__(self, program: Program, role: int = FORWARD, scope: str = ADDED_SCOPE) -> None:
        self.program = program
        self.ops = program.body.ops
        self.role = role
        self.scope = scope
        self._conventions = conventions(program)
        self._taken = {value.name for value in program.values()}
        self._repeats: dict[str, int] = {}

    def reserve_names(self) -> None:
        """Takes note of the names that other builders have added to the program since."""
        self._taken.update(value.name for value in self.program.values())

    def cell(self, stem: str, persistable: bool = False) -> Cell:
        """A cell under `stem`, or under `stem.N` where that name is taken."""
        name = stem
        while name in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 0) + 1
            name = f"{stem}.{self._repeats[stem]}"
        self._taken.add(name)
        return Cell(name, persistable)

    def value(
        self, stem: str, dtype: str, shape: Sequence[int], persistable: bool = False
    ) -> Value:
        return Value(self.cell(stem, persistable), dtype, tuple(shape))

    def input(
        self, stem: str, dtype: str, shape: Sequence[int], persistable: bool = False
    ) -> Value:
        """A new feed, or a tensor that the program finds stored."""
        value = self.value(stem, dtype, shape, persistable)
        self.program.inputs.append(value)
        return value

    @contextmanager
    def into(self, ops: list[Op]) -> Iterator[list[Op]]:
        outer, self.ops = self.ops, ops
        try:
            yield ops
        finally:
            self.ops = outer

    @contextmanager
    def rewriting(self, block: Block) -> Iterator[list[Op]]:
        """Collects the ops that take the place of the block's own at the end."""
        with self.into([]) as ops:
            yield ops
        block.ops[:] = ops

    @contextmanager
    def in_role(self, role: int) -> Iterator[None]:
        outer, self.role = self.role, role
        try:
            yield
        finally:
            self.role = outer

    def op(self, kind: str, outputs: Mapping[str, Value | list[Value]], /, **arguments: Any) -> Op:
        """Arguments that are values, or lists of them, become inputs; the rest, attributes."""
        inputs: Ports = {}
        attrs: dict[str, Any] = {"op_role": self.role} if self._conventions.annotates_ops else {}
        for name, given in arguments.items():
            if isinstance(given, Value):
                inputs[name] = [given]
            elif isinstance(given, list) and given and isinstance(given[0], Value):
                inputs[name] = list(given)
            else:
                attrs[name] = tuple(given) if isinstance(given, list) else given
        results = {port: [v] if isinstance(v, Value) else list(v) for port, v in outputs.items()}
        op = Op(kind, native_type(kind, self.program.format), inputs, results, attrs, self.scope)
        self.ops.append(op)
        return op

    def call(self, kind: str, out: Value | None = None, /, **arguments: Any) -> Value:
        """An op with the one result `out`, by default a new value like the first operand."""
        if out is None:
            given = (v for a in arguments.values() for v in (a if isinstance(a, list) else [a]))
            first = next(v for v in given if isinstance(v, Value))
            out = first.like(self.cell(f"ampify.{kind}"))
        self.op(kind, {"out": out}, **arguments)
        return out

    def full(
        self,
        number: float,
        dtype: str = FP32,
        shape: Sequence[int] = (1,),
        out: Value | None = None,
    ) -> Value:
        out = out or self.value("ampify.full", dtype, shape)
        return self.call("full", out, shape=out.shape, value=float(number), dtype=out.dtype)

    def scale(
        self, x: Value, scale: float | Value = 1.0, bias: float = 0.0, out: Value | None = None
    ) -> Value:
        return self.call("scale", out, x=x, scale=scale, bias=bias, bias_after_scale=True)

    def cast(self, x: Value, dtype: str, out: Value | None = None) -> Value:
        out = out or x.like(self.cell(f"{x.name}.{SHORT.get(dtype, dtype)}"), dtype)
        source = {"in_dtype": x.dtype} if self._conventions.annotates_ops else {}
        return self.call("cast", out, x=x, dtype=dtype, **source)

    def fetch(self, x: Value, name: str | None = None) -> Op:
        """Makes `x` the program's next output. Only PIR can name it apart from its cell."""
        column = sum(op.kind == "fetch" for op in self.program.body.ops)
        named = {} if self._conventions.declares_variables else {"name": name or x.name}
        return self.op("fetch", {}, x=x, col=column, **named)

    def when(self, cond: Value, ops: list[Op]) -> Op:
        """Runs `ops` only if `cond` holds. They act on the outside by overwriting its cells."""
        op = self.op("if", {}, cond=cond)
        op.blocks = [Block(ops)]
        return op
