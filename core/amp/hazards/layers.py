"""What a convolution or matmul does to the size of its input, as far as its weight shows."""

import math
from typing import NamedTuple

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..weight_sums import Matrix
from .forward_pass import ForwardPass

# A trained weight's largest element is about this many times its typical one.
_PEAK_TO_TYPICAL = 3
_TRANSPOSES = {
    "x": ("transpose_x", "trans_x"),
    "y": ("transpose_y", "trans_y"),
    "w": (),
    "weight": ("transpose_weight",),
}


class Linear(NamedTuple):
    matrix: Matrix
    bias: Value | None


def is_layer(op: Op) -> bool:
    return has_trait(op, "contraction")


def fan_in(op: Op) -> int | None:
    """How many products each element of the result sums, where the shapes say so."""
    if (kernel := op.input("filter")) is not None:
        return kernel.size // kernel.shape[0] if kernel.size and kernel.shape else None
    if op.kind == "einsum":
        return _einsum_fan_in(op)
    x, y = op.input("x") or op.input("input"), op.input("y")
    length = -1
    if x is not None and x.shape:
        length = x.shape[-2 if op.attrs.get("transpose_x") and len(x.shape) > 1 else -1]
    if length < 0 and y is not None and y.shape:
        length = y.shape[-1 if op.attrs.get("transpose_y") or len(y.shape) == 1 else -2]
    return length if length > 0 else None


def reduced_length(op: Op) -> int | None:
    """How many elements a sum or a mean takes into each of its results, where the shapes say so."""
    x, out = op.input("x"), op.output("out")
    if x is None or out is None or not x.shape or out.shape is None:
        return None
    if x.size and out.size:
        return x.size // out.size
    if x.shape.count(-1) > out.shape.count(-1):
        return None
    before, after = (math.prod(dim for dim in value if dim > 0) for value in (x.shape, out.shape))
    return before // after or None


def linear_of(op: Op, forward: ForwardPass) -> Linear | None:
    """For a matmul or a plain convolution with a stored weight whose values are known."""
    if forward.weights is None or not is_layer(op):
        return None
    for port, values in op.inputs.items():
        for position, value in enumerate(values):
            weight, is_transposed = _stored(value)
            is_known = weight.cell.persistable and weight.name in forward.weights and weight.size
            if is_known and (matrix := _matrix(op, port, position, weight, is_transposed)):
                return Linear(matrix, op.input("input" if op.kind == "addmm" else "bias"))
    return None


def _stored(value: Value) -> tuple[Value, bool]:
    """What is copied or transposed into `value`, and whether its last two axes change places."""
    is_transposed = False
    while (maker := value.producer) and not value.cell.persistable and (x := maker.input("x")):
        # Paddle saves a conv1d as a conv2d whose filter is unsqueezed.
        if maker.kind not in ("assign", "cast", "transpose", "unsqueeze"):
            break
        is_transposed ^= tuple(maker.attrs.get("perm", ())) == (1, 0)
        value = x
    return value, is_transposed


def _matrix(op: Op, port: str, position: int, weight: Value, is_transposed: bool) -> Matrix | None:
    shape = weight.shape or ()
    if port == "filter":
        is_plain = op.kind in ("conv2d", "conv3d") and op.attrs.get("groups", 1) == 1
        if not is_plain or len(shape) < 3:
            return None
        return Matrix(weight.name, shape[1], shape[0], False, math.prod(shape[2:]))
    if len(shape) != 2 or port not in _TRANSPOSES:
        return None
    if op.kind == "einsum":
        terms, result = einsum_terms(op)
        is_inputs_first = terms[position % len(terms)][:1] not in result
    else:
        is_inputs_first = (port != "x") != any(map(op.attrs.get, _TRANSPOSES[port]))
    is_inputs_first ^= is_transposed
    inputs, outputs = shape if is_inputs_first else shape[::-1]
    return Matrix(weight.name, inputs, outputs, is_inputs_first)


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
