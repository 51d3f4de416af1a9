"""A sum of many terms of order 1 is as large as their number, as in linear attention."""

import math

import numpy as np

from ...ir.dtypes import FP16
from ...ir.model import Op, Value
from ...ir.ports import category, has_trait
from ..magnitudes import exact, scalar, summed_length
from ..plan import Reason
from .forward_pass import LONG, Findings, ForwardPass, kinds, out_of_range
from .layers import fan_in, is_layer, layer_gain, linear_of, reduced_length

# A shorter sum cannot overflow, even when a second one sums its results.
_LEAST_TERMS = 128
_REDUCTIONS = kinds("cumsum l1_norm nansum sum")
# These may make small terms of data, whose sum is then of order 1.
_SHRINKS = kinds("divide multiply p_norm scale softmax")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_RESETS = kinds("batch_norm exp log log10 log1p log2 log_softmax rms_norm sync_batch_norm")
_HUGE = 1e150


def long_sums(forward: ForwardPass) -> Findings:
    """From each long sum on, as far as the values are too large, or their inverses too small."""
    if not forward.may_overflow:
        return
    sums = forward.of_kind(lambda op: is_layer(op) or op.kind in _REDUCTIONS)
    candidates = (
        op for op in sums if op.kind in _REDUCTIONS or (fan_in(op) or LONG) >= _LEAST_TERMS
    )
    terms = {op: count for op in candidates if (count := _terms(op, forward)) >= _LEAST_TERMS}
    if not terms:
        return
    flow, limit = forward.flow, forward.limits[1]
    sizes: dict[Value, float] = {}
    origins: dict[Value, Op] = {}
    for op in flow.ops:
        sources, results = flow.sources[op], flow.results[op]
        if op not in terms and op.kind not in _SHRINKS and sizes.keys().isdisjoint(sources):
            continue
        size = min(max(_size(op, sizes, terms.get(op), forward), 1 / _HUGE), _HUGE)
        origin = next((origins[node] for node in sources if node in origins), None)
        origin = origin or (op if op in terms else None)
        if size != 1:
            sizes.update(dict.fromkeys(results, size))
        # An inverse is as far from float16's range as the sum itself. A share of a sum is not.
        is_inverse = size < 1 / limit and not _has_plain_factor(op, origins, forward)
        if origin and (size > 1 or is_inverse):
            origins.update(dict.fromkeys(results, origin))
        for node in (*sources, *results):
            if node in origins and (extent := max(sizes[node], 1 / sizes[node])) > limit:
                origin = origins[node]
                text = (
                    f"a sum of {terms[origin]:,.0f} terms in {origin.type} leads to about "
                    f"{out_of_range(extent, FP16)}"
                )
                yield op, Reason("long-sum", text, None if op is origin else origin)
                break


def _has_plain_factor(op: Op, origins: dict[Value, Op], forward: ForwardPass) -> bool:
    return any(node not in origins for node in forward.data(op))


def _terms(op: Op, forward: ForwardPass) -> float:
    """How many numbers of order 1 each result adds up. A learned layer's cancel, and count as 0."""
    data = forward.data(op)
    if not data:
        return 0
    if op.kind == "cumsum":
        return summed_length(op) or LONG
    if op.kind in _REDUCTIONS:
        return reduced_length(op) or LONG
    constants = [node for node in forward.nodes(op, *op.inputs) if node not in data]
    if not constants:
        return 0 if has_trait(op, "convolution") and not fan_in(op) else fan_in(op) or LONG
    count = fan_in(op) or 0
    if count < LONG:
        return 0
    if number := exact(constants[0]):
        return count * abs(number)
    linear, weights = linear_of(op, forward), forward.weights
    if not (linear and weights) or count * forward.peaks[linear.matrix.name] <= forward.limits[1]:
        return 0
    ones = np.ones(linear.matrix.inputs)
    return float(abs(weights.weighted(linear.matrix, ones, np.positive)).max())


def _size(op: Op, sizes: dict[Value, float], terms: float | None, forward: ForwardPass) -> float:
    """A typical element of the result, if no terms cancel."""
    data = forward.data(op)
    given = [sizes.get(node, 1.0) for node in data] or [1.0]
    if op.kind == "softmax":
        return 1 / (summed_length(op) or LONG)
    if has_trait(op, "saturates") or op.kind in _RESETS or not data:
        return 1.0
    if terms is not None:
        return terms * math.prod(given)
    if is_layer(op):
        if len(data) > 1:
            return (fan_in(op) or 1) * math.prod(given)
        # Only a gain below 1 is believed, since a peak overstates what many layers do.
        return max(given[0] * min(layer_gain(op, forward), 1), 1)
    if op.kind == "p_norm":
        order = max(scalar(op, "porder") or 2, 1)
        return float(given[0] * (reduced_length(op) or LONG) ** (1 / order))
    if op.kind in _POWERS or op.kind in ("pow", "elementwise_pow"):
        power = _POWERS.get(op.kind) or scalar(op, "y") or 1.0
        return float(given[0] ** min(max(power, -2), 2))
    if op.kind == "divide" and (divisor := forward.nodes(op, "y")) and divisor[0] in data:
        dividend = sizes.get(forward.nodes(op, "x")[0], 1.0)
        # Data that a sum is divided by is its count, or another sum like it.
        return dividend / sizes.get(divisor[0], max(dividend, 1.0))
    if op.kind in ("scale", "multiply", "divide"):
        # A factor above 1 is for `large_values` to follow.
        return math.prod(given) * (min(forward.factor(op, data[0]), 1) if len(data) == 1 else 1)
    return max(given) if category(op) else 1.0
