"""Counts and amounts that are fed as they are. A layer learns tiny weights for such a column."""

import numpy as np

from ...ir.dtypes import FP16
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..plan import Reason
from ..weight_sums import WeightSums
from .forward_pass import SUMS, Findings, ForwardPass, kinds
from .layers import is_layer, linear_of

_KEEPS_SIZE = SUMS | kinds(
    """abs cast clip dropout max maximum mean minimum multiply pool2d relu scale sequence_pool
    share_data sum"""
)
# Such weights imply a typical value of 10,000 or more.
_TINY = 1e-4
# Counts have long tails, so this is enough where it is no accident: the column has several
# weights, and another column's are many times as large.
_SMALL, _SEVERAL, _MANY_TIMES = 1e-3, 4, 30
# Weight decay takes the weights of a column that is always zero below this.
_DEAD = 1e-15


def raw_inputs(forward: ForwardPass) -> Findings:
    """Keeps the layer, and whatever else handles its input on the way from the feed."""
    if forward.dtype != FP16 or forward.weights is None:
        return
    flow = forward.flow
    fed = {node for node in forward.all_nodes if _is_fed(node) and not forward.is_constant(node)}
    for op in flow.ops if fed else ():
        if fed.isdisjoint(flow.sources[op]):
            continue
        if least := _least_weight(op, forward):
            yield from _kept(op, least, fed, forward)
        if (op.kind in _KEEPS_SIZE or has_trait(op, "moves")) and op.kind != "embedding":
            fed.update(flow.results[op])


def _is_fed(node: Value) -> bool:
    maker = node.producer
    if maker is not None and maker.kind == "cast":
        return any(value.dtype != "bool" and not value.is_float for value in maker.operands())
    return maker is None or maker.kind == "feed"


def _least_weight(op: Op, forward: ForwardPass) -> float | None:
    """The largest of an input's weights, for the input where that is least, if it is tiny."""
    weights = forward.weights
    assert weights is not None
    if linear := linear_of(op, forward):
        peaks, count = (
            weights.input_peaks(linear.matrix),
            linear.matrix.outputs * linear.matrix.taps,
        )
    elif op.kind in ("multiply", "divide") and (name := _stored_vector(op, weights)):
        with np.errstate(all="ignore"):
            peaks, count = abs(weights.vector(name)) ** (1 if op.kind == "multiply" else -1), 1
    else:
        return None
    least = float(peaks[peaks > _DEAD].min(initial=1))
    stands_out = count >= _SEVERAL and least * _MANY_TIMES < peaks.max()
    return least if least < (_SMALL if stands_out else _TINY) else None


def _stored_vector(op: Op, weights: WeightSums) -> str | None:
    """The name of an operand that has one number for each column."""
    stored = (value for value in op.operands() if value.cell.persistable and value.name in weights)
    return next((value.name for value in stored if value.size in (value.shape or ())), None)


def _kept(layer: Op, least: float, fed: set[Value], forward: ForwardPass) -> Findings:
    flow = forward.flow
    text = (
        f"{layer.type} weighs a fed column by at most {least:.2g}, so that column holds "
        f"about {1 / least:.1g} and may be too large for {FP16}"
    )
    yield layer, Reason("raw-input", text)
    path = [op for op, _ in forward.back_from(((n, layer) for n in flow.sources[layer]), fed)]
    nodes = (node for op in (layer, *path) for node in flow.sources[op] if node in fed)
    readers = [op for node in nodes for op in flow.readers.get(node, ()) if not is_layer(op)]
    yield from ((op, Reason("raw-input", text, layer)) for op in (*path, *readers))
