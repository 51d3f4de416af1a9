"""What a convolution or matmul does to the size of its input, as far as its weight shows."""

import math

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from .forward_pass import ForwardPass

# A trained weight's largest element is about this many times its typical one.
_PEAK_TO_TYPICAL = 3


def is_layer(op: Op) -> bool:
    return has_trait(op, "contraction")


def fan_in(op: Op) -> int | None:
    """How many products each element of the result sums, where the shapes say so."""
    if (kernel := op.input("filter")) is not None:
        return kernel.size // kernel.shape[0] if kernel.size and kernel.shape else None
    if op.kind == "einsum":
        return _einsum_fan_in(op)
    x = op.input("x") or op.input("input")
    if x is None or not x.shape:
        return None
    length = x.shape[-2 if op.attrs.get("transpose_x") and len(x.shape) > 1 else -1]
    return length if length > 0 else None


def einsum_terms(op: Op) -> tuple[list[str], str]:
    """The subscripts of each operand, and those of the result."""
    given, arrow, result = str(op.attrs.get("equation", "")).replace(" ", "").partition("->")
    return given.split(","), result if arrow else "".join(a for a in given if given.count(a) == 1)


def _einsum_fan_in(op: Op) -> int | None:
    terms, result = einsum_terms(op)
    lengths: dict[str, int] = {}
    for term, operand in zip(terms, op.inputs.get("x", ()), strict=False):
        first, _, last = term.partition("...")
        shape = operand.shape or ()
        lengths.update(zip(first, shape, strict=False))
        lengths.update(zip(last[::-1], shape[::-1], strict=False))
    summed = [length for axis, length in lengths.items() if axis not in result]
    return math.prod(summed) if min(summed, default=1) > 0 else None


def layer_gain(op: Op, forward: ForwardPass) -> float:
    """The size of the result over that of the input. 1 where no stored weight says."""
    weights: list[Value] = [v for v in op.operands() if v.cell.persistable and v.is_float]
    weight = max(weights, key=lambda value: value.size or 0, default=None)
    if weight is None or weight.name not in forward.peaks:
        return 1.0
    return forward.peaks[weight.name] * max(1, math.sqrt(fan_in(op) or 1) / _PEAK_TO_TYPICAL)
