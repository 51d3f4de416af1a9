"""Follows a quantity whose absolute error counts, a coordinate or a phase, back to its layers.

A layer's rounding is relative to its result. So it is harmless where that result is only a short
step from a base that is added later, as in optical flow, and counts where it is the whole.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...ir.model import Op, Value
from .forward_pass import NOTICEABLE, SUMS, ForwardPass
from .layers import is_layer, layer_gain

# These place boxes relative to anchors, in fp32, so what they read is relative too.
_DECODERS = frozenset({"box_coder", "generate_proposals", "yolo_box"})
_ONLY_RANKS = frozenset({"scores", "multi_level_scores"})
# A branch of this many layers is kept whole, even where that is most of the model.
_SMALL_BRANCH = 3


class Need(NamedTuple):
    """What an error in a node does to the op that needs it exact."""

    # Pixels or radians for each unit of the node.
    gain: float
    # How many of those the quantity spans.
    span: float
    cause: Op
    # Whether a base is added to the node on the way.
    is_step: bool = False
    # Whether a layer lies on the way.
    is_hidden: bool = False


def traced(forward: ForwardPass, wanted: Mapping[Value, Need]) -> Iterator[tuple[Op, Op]]:
    """The ops to keep, each with the op that needs it."""
    if not wanted:
        return
    flow, needs = forward.flow, dict(wanted)
    kept: dict[Op, Need] = {}
    for op in reversed(forward.passes):
        need = max((needs[n] for n in flow.results[op] if n in needs), key=_urgency, default=None)
        if need is None or op.kind in _DECODERS or not _counts(op, need, forward, kept):
            continue
        kept[op] = need
        for node in forward.nodes(op, *(port for port in op.inputs if port not in _ONLY_RANKS)):
            before = _need_before(op, node, need, forward)
            needs[node] = max(before, needs.get(node, before), key=_urgency)
    # Where the whole model computes coordinates, keeping all of it would be no conversion.
    layers, branch = sum(map(is_layer, flow.ops)), sum(map(is_layer, kept))
    is_small = branch < layers and branch <= max(_SMALL_BRANCH, layers / 2)
    yield from ((op, need.cause) for op, need in kept.items() if is_small or not need.is_hidden)


def _urgency(need: Need) -> tuple[bool, bool, float]:
    return not need.is_hidden, not need.is_step, need.gain


def _counts(op: Op, need: Need, forward: ForwardPass, kept: Mapping[Op, Need]) -> bool:
    flow = forward.flow
    if need.is_hidden:
        # Features that the rest of the model reads too are not coordinates.
        readers = (reader for node in flow.results[op] for reader in flow.readers.get(node, ()))
        if not all(reader in kept or reader is op for reader in readers):
            return False
    if not is_layer(op) or not forward.data(op) or not (need.is_step or need.is_hidden):
        return True
    return need.gain * layer_gain(op, forward) > NOTICEABLE


def _need_before(op: Op, node: Value, need: Need, forward: ForwardPass) -> Need:
    sizes = forward.face_values
    others = [other for other in forward.flow.sources[op] if other is not node]
    if is_layer(op):
        is_hidden = need.is_hidden or any(v.cell.is_parameter for v in op.operands())
        return need._replace(gain=need.gain * layer_gain(op, forward), is_hidden=is_hidden)
    if op.kind in SUMS:
        bases = (not forward.is_constant(n) or sizes[n] * need.gain > need.span / 8 for n in others)
        return need._replace(is_step=need.is_step or any(bases))
    factor = forward.factor(op, node)
    if op.kind == "divide" and any(other.size != 1 for other in others):
        # Only the largest of several divisors is known, and the others are sizes of the image.
        factor = max(factor, 1 / need.span)
    return need._replace(gain=need.gain * factor)
