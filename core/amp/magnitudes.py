"""How large each tensor may be, as far as the program's constants and weights show.

Data is taken to be of order 1. The estimate errs towards 1: it is there to follow the few
constants that cannot survive, and calibration finds what only data shows.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from ..ir.dataflow import Groups
from ..ir.dtypes import FLOATS
from ..ir.model import Op, Value
from ..ir.ports import FILLS, listed_numbers, role
from ..ops import spec

# In place, these name the tensor that they fill, but do not read it.
_OVERWRITES = frozenset({"assign_value", "fill", "full"})
_SEQUENCES = frozenset({"arange", "range_v2", "linspace"})
_NORMALISES = frozenset(
    {"batch_norm", "sync_batch_norm", "exp", "log", "log2", "log10", "log1p", "shape", "shape64"}
)
# The commonest of the ops whose result is as large as their largest operand.
_AS_LARGEST = frozenset({"add", "concat", "relu", "reshape", "transpose"})
_HUGE = 1e150
# What Paddle's exporter fills a variable with while no branch has set it. Nothing computes with it.
_UNSET = 1.77113e27


def exact(value: Value) -> float | None:
    """The one number that fills the tensor, where the program says so."""
    op = value.producer
    while op is not None and (op.kind in ("cast", "assign", "reshape")) and (x := op.input("x")):
        op = x.producer
    if op is not None and op.kind == "assign_value":
        numbers = set(listed_numbers(op))
        return float(numbers.pop()) if len(numbers) == 1 else None
    if op is None or op.kind not in FILLS:
        return None
    given = op.input("value")
    source = given.producer if given else op
    number = source.attrs.get("value") if source and source.kind in FILLS else None
    return float(number) if isinstance(number, int | float) else None


def scalar(op: Op, name: str) -> float | None:
    """An attribute, or the constant operand that stands for it."""
    if operand := op.input(name):
        return exact(operand)
    number = op.attrs.get(name)
    return float(number) if isinstance(number, int | float) else None


def summed_length(op: Op) -> int | None:
    """How many elements a running sum adds up, where the program says so."""
    x, axis = op.input("x"), scalar(op, "axis")
    if x is None or op.attrs.get("flatten") or axis is None:
        return x.size if x else None
    shape = x.shape or ()
    length = shape[int(axis)] if -len(shape) <= axis < len(shape) else -1
    return length if length > 0 else None


def _peak(numbers: Iterable[object]) -> float:
    sizes = (abs(number) for number in numbers if isinstance(number, int | float))
    return max(
        (size for size in sizes if size < math.inf and abs(size / _UNSET - 1) > 1e-5), default=0.0
    )


class Assumptions(Struct, frozen=True):
    """How much an estimate makes of what it cannot know."""

    # Trained weights within this range count as 1, since their products say nothing.
    ordinary: tuple[float, float]
    # Beyond this range, a magnitude survives a convolution or matmul.
    extreme: tuple[float, float]
    # What integers that the program does not fix count as, and running sums of unknown length.
    positions: float = 1.0


class Magnitudes(dict[Value, float]):
    """Any value may be looked up."""

    def __init__(
        self, ops: list[Op], groups: Groups, peaks: Mapping[str, float], assumed: Assumptions
    ) -> None:
        self._leader, self._shared = groups.leader, groups.shared
        self._peaks, self._ordinary, self._extreme = peaks, assumed.ordinary, assumed.extreme
        self._integers = assumed.positions
        has_loops = any(op.kind == "while" for op in ops)
        # A second turn carries what a loop writes late to what it reads early.
        for op in ops * 2 if has_loops else ops:
            if not op.blocks:
                self._visit(op)

    def __missing__(self, value: Value) -> float:
        if value in self._shared:
            size = self.get(self._leader(value))
            return self._unwritten(value) if size is None else size
        size = self[value] = self._unwritten(value)
        return size

    def _unwritten(self, value: Value) -> float:
        if not value.is_float:
            return 1.0 if value.dtype == "bool" else self._integers
        peak = self._peaks.get(value.name, 1.0) if value.cell.persistable else 1.0
        return 1.0 if self._ordinary[0] <= peak <= self._ordinary[1] else peak

    def _visit(self, op: Op) -> None:
        for port, values in op.outputs.items():
            if role(op.kind, port) == "compute" or op.kind == "cast" or spec(op.kind) is None:
                for value in values:
                    size, node = min(self._estimate(op, value), _HUGE), value
                    if value in self._shared:
                        node = self._leader(value)
                        earlier = self._unwritten(node) if node.cell.persistable else 0.0
                        size = max(size, self.get(node, earlier))
                    self[node] = size

    def constant(self, op: Op, name: str) -> float | None:
        """The magnitude of one of the op's constants, if it has that one."""
        if operand := op.input(name):
            return self[operand]
        given = op.attrs.get(name)
        return None if given is None else _peak(given if isinstance(given, tuple) else [given])

    def _estimate(self, op: Op, result: Value) -> float:
        known, kind, is_float = spec(op.kind), op.kind, result.is_float
        traits = known.traits if known else ()
        if result.dtype == "bool" or "saturates" in traits or kind in _NORMALISES:
            return 1.0 if is_float or result.dtype == "bool" else self._integers
        if kind == "cast" or kind in _SEQUENCES:
            return max((self[value] for value in op.operands()), default=1.0)
        operands = [
            value
            for port, values in op.inputs.items()
            if known is None or role(kind, port) == "compute"
            for value in values
            if (value.dtype in FLOATS) == is_float and value.dtype != "bool"
        ]
        sizes = [] if kind in _OVERWRITES else list(map(self.__getitem__, operands))
        if sizes and kind in _AS_LARGEST:
            return max(sizes)
        if kind == "scale" and sizes:
            factor, bias = self.constant(op, "scale"), self.constant(op, "bias") or 0.0
            factor = 1.0 if factor is None else factor
            return max(
                sizes[0] * factor, bias * (1 if op.attrs.get("bias_after_scale", 1) else factor)
            )
        if kind in ("multiply", "divide") and len(sizes) == 2 and _is_deviation(operands[1]):
            ratio = sizes[0] * sizes[1] if kind == "multiply" else sizes[0] / max(sizes[1], 1)
            return max(ratio, min(sizes[0], 1.0))
        if kind == "multiply":
            return math.prod(sizes)
        if kind == "divide" and len(sizes) == 2:
            is_known = exact(operands[1]) is not None or (
                operands[1].size == 1 and operands[1].cell.persistable
            )
            # Positions over a range of wavelengths are as large as the shortest leaves them.
            shrinks = is_known or (sizes[1] > 1 and self._integers == 1)
            return sizes[0] / sizes[1] if sizes[1] and shrinks else sizes[0]
        if kind == "cumsum" and sizes and self._integers > 1:
            return sizes[0] * (summed_length(op) or self._integers)
        if "contraction" in traits:
            return self._contraction(op, operands)
        if kind in ("sqrt", "square", "pow") and sizes:
            power = {"sqrt": 0.5, "square": 2.0}.get(kind) or scalar(op, "y") or 1.0
            return float(sizes[0] ** min(power, 2.0)) if power > 0 else 1.0
        if kind == "rsqrt" and sizes and sizes[0] > 1:
            return 1.0 if self._integers > 1 else 1 / math.sqrt(sizes[0])
        if kind == "clip" and sizes:
            return _clipped(sizes[0], scalar(op, "min"), scalar(op, "max"))
        if kind in ("maximum", "minimum"):
            # A floor far below zero, or a ceiling far above it, never becomes the result.
            sign = 1 if kind == "minimum" else -1
            sizes = [self[v] for v in operands if (exact(v) or 0.0) * sign <= 0] or sizes
        takes_any = not sizes or "moves" in traits
        for name in known.constants if known else ():
            if (size := self.constant(op, name)) is not None and (takes_any or size > 1):
                sizes.append(size)
        return max(sizes) if sizes else 1.0 if is_float else self._integers

    def _contraction(self, op: Op, operands: list[Value]) -> float:
        biases = [*op.inputs.get("bias", ()), *op.inputs.get("residual_param", ())]
        size = self.constant(op, "alpha") or 1.0
        for value in operands:
            is_extreme = not self._extreme[0] <= self[value] <= self._extreme[1]
            if value not in biases and (value.cell.persistable or is_extreme):
                size *= self[value]
        return max([size, *map(self.__getitem__, biases)])


def _is_deviation(value: Value) -> bool:
    """Data that is normalised by a large one was large itself, and does not become tiny."""
    return value.producer is not None and value.producer.kind in ("sqrt", "rsqrt")


def _clipped(size: float, low: float | None, high: float | None) -> float:
    if low is None or high is None:
        return size
    return _peak([max(low, min(high, -size)), max(low, min(high, size))])
