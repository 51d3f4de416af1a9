"""A batch norm's saved mean and variance are a record of its input on the training data."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..magnitudes import scalar
from ..plan import Reason
from .forward_pass import Findings, ForwardPass, largest_safe, out_of_range
from .layers import is_layer, layer_gain

_DEVIATIONS = 4
# A mean of this many deviations takes five of the bits that should tell values apart.
_OFF_CENTRE = 32
# Below this, a guess at the sizes further back would rest on the weights alone.
_REMARKABLE = 256
_NORMALISES = frozenset(
    {"batch_norm", "sync_batch_norm", "fused_batch_norm_act", "fused_bn_add_activation"}
)


class Spread(NamedTuple):
    """The largest mean and the largest standard deviation among a tensor's channels."""

    mean: float
    deviation: float

    @property
    def reach(self) -> float:
        return self.mean + _DEVIATIONS * self.deviation

    @property
    def is_off_centre(self) -> bool:
        return self.mean > _OFF_CENTRE * max(self.deviation, 1)

    def strains(self, dtype: str) -> bool:
        """Whether the tensor would overflow, or lose its differences to its mean."""
        return self.reach > largest_safe(dtype) or self.is_off_centre


def saved_spread(norm: Op, peaks: Mapping[str, float]) -> Spread:
    def peak(port: str) -> float:
        stored = norm.input(port)
        return peaks.get(stored.name, 0.0) if stored and stored.cell.persistable else 0.0

    return Spread(peak("mean"), math.sqrt(peak("variance")))


class _Known(NamedTuple):
    size: float
    reason: Reason
    # Whether the node has the large mean of a tensor that is off centre.
    is_shifted: bool = False


def strains(forward: ForwardPass) -> Findings:
    """From each norm backwards, as far as the sizes that its statistics imply are too large."""
    flow, limit = forward.flow, forward.limits[1]
    known: dict[Value, _Known] = {}
    for norm, node, spread in _normalised(forward):
        if spread.is_off_centre or spread.reach > _REMARKABLE:
            reason = Reason("statistics", _told(norm, node, spread, forward.dtype), norm)
            known[node] = _Known(spread.reach, reason, spread.is_off_centre)
            if spread.strains(forward.dtype):
                yield norm, Reason("statistics", reason.text)
    for op in reversed(forward.passes) if known else ():
        for size, reason, is_shifted in [known[n] for n in flow.results[op] if n in known]:
            if size > limit or is_shifted:
                yield op, reason
            gain = _gain(op, forward)
            for node in forward.data(op) if gain else ():
                if node not in known or known[node].size < size / gain:
                    known[node] = _Known(size / gain, reason, is_shifted and not is_layer(op))
    yield from _readers({n: found for n, found in known.items() if found.size > limit}, forward)


def _told(norm: Op, node: Value, spread: Spread, dtype: str) -> str:
    if spread.reach > largest_safe(dtype):
        what = f"reaches about {out_of_range(spread.reach, dtype)}"
    elif spread.is_off_centre:
        what = f"lies near {spread.mean:.3g} and varies too little for {dtype}"
    else:
        what = f"reaches about {spread.reach:.3g}, so what it comes from is too large for {dtype}"
    return f"the saved statistics of {norm.type} show that {node.name} {what}"


def _readers(large: dict[Value, _Known], forward: ForwardPass) -> Findings:
    """Whatever reads a tensor that overflows, until the values are bounded again."""
    for op in forward.passes if large else ():
        if found := next((large[n] for n in forward.flow.sources[op] if n in large), None):
            yield op, found.reason
            if (after := found.size * _gain(op, forward)) > forward.limits[1]:
                for node in forward.flow.results[op]:
                    large.setdefault(node, _Known(after, found.reason))


def _gain(op: Op, forward: ForwardPass) -> float:
    """The result's size over the input's. 0 for an op whose result says nothing of its input."""
    if op.kind in _NORMALISES or has_trait(op, "saturates") or op.kind.startswith("log"):
        return 0.0
    if is_layer(op):
        return layer_gain(op, forward)
    if _frozen_deviation(op, forward):
        return 0.0
    data = forward.data(op)
    return forward.factor(op, data[0]) if len(data) == 1 else 1.0


def _normalised(forward: ForwardPass) -> Iterator[tuple[Op, Value, Spread]]:
    has_roots = forward.has("pow", "sqrt", "rsqrt")
    for op in forward.of_kind(lambda op: has_roots or op.kind in _NORMALISES):
        if op.kind in _NORMALISES:
            yield from ((op, x, saved_spread(op, forward.peaks)) for x in forward.nodes(op, "x"))
        elif deviation := _frozen_deviation(op, forward):
            yield from ((op, x, Spread(0.0, deviation)) for x in forward.data(op))


def _frozen_deviation(op: Op, forward: ForwardPass, depth: int = 3) -> float | None:
    """For a frozen batch norm written out, `x * (scale / sqrt(variance + epsilon))`."""
    if forward.data(op) and op.kind not in ("multiply", "divide"):
        return None
    for node in filter(forward.is_constant, forward.flow.sources[op]):
        for maker in forward.makers(node):
            is_root = maker.kind == "pow" and abs(scalar(maker, "y") or 0) == 0.5
            if is_root or maker.kind in ("sqrt", "rsqrt"):
                variances = (v for v in forward.flow.sources[maker] if not v.size or v.size > 1)
                return next((math.sqrt(forward.sizes[v]) for v in variances), None)
            if depth and (found := _frozen_deviation(maker, forward, depth - 1)):
                return found
    return None
