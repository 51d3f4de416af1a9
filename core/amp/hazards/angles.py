"""Arguments of a sine or cosine, whose phase is lost once they are large."""

from ...ir.dtypes import ROUNDING_ERROR
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..magnitudes import summed_length
from ..plan import Reason
from .forward_pass import INTEGERS, LONG, NOTICEABLE, Findings, ForwardPass
from .layers import fan_in, is_layer
from .tracing import Need, traced

# Beyond this error in an angle, the rounding of everything before it matters too.
_LARGEST_ANGLE_ERROR = 0.1
# A matmul that sums no more products than this multiplies positions by frequencies.
_MOST_AXES = 3


def large_angles(forward: ForwardPass) -> Findings:
    flow = forward.flow
    periodic = forward.of_kind(lambda op: has_trait(op, "periodic"))
    angles = [(node, op) for op in periodic for node in flow.inputs[op]]
    if not angles:
        return
    sizes, positional = forward.face_values, _positional(forward)
    large = {node for op in flow.ops for node in flow.results[op] if sizes[node] > NOTICEABLE}
    angles = [(n, op) for n, op in angles if sizes[n] > NOTICEABLE or n in positional]
    constants = {n for op in flow.ops for n in flow.results[op] if forward.is_constant(n)}
    path = list(forward.back_from(angles, large | positional | constants))
    # Compounded over many layers the face values mean nothing, so ask the cautious estimate.
    amplified = _LARGEST_ANGLE_ERROR / ROUNDING_ERROR[forward.dtype]
    everything_before = [(n, op) for n, op in angles if forward.sizes[n] > amplified]
    for op, sine in (
        *((op, op) for _, op in angles),
        *path,
        *traced(forward, _positions(path, forward)),
        *forward.back_from(everything_before),
    ):
        text = f"it computes an angle for {sine.type} that may be too large for {forward.dtype}"
        yield op, Reason("large-angle", text, None if op is sine else sine)


def _positional(forward: ForwardPass) -> set[Value]:
    """What comes of feeds, integers or running sums by no learned layer, and so has any size."""
    flow = forward.flow
    written = {node for op in flow.ops for node in flow.results[op]}
    found = {node for op in flow.ops for node in forward.data(op) if node not in written}
    for op in forward.passes:
        is_learned = is_layer(op) and (fan_in(op) or LONG) > _MOST_AXES
        follows = not (is_learned or has_trait(op, "saturates"))
        if _counts(op) or (follows and not found.isdisjoint(flow.sources[op])):
            found.update(flow.results[op])
    return found


def _counts(op: Op) -> bool:
    if op.kind == "cast":
        return any(value.dtype in INTEGERS for value in op.operands())
    return op.kind in ("cumsum", "arange", "range_v2") or _is_outer_product(op)


def _is_outer_product(op: Op) -> bool:
    return is_layer(op) and fan_in(op) == 1


def _positions(path: list[tuple[Op, Op]], forward: ForwardPass) -> dict[Value, Need]:
    """What is multiplied by frequencies, or summed into a phase, which adds up its errors too."""
    return {
        node: Need((summed_length(op) or LONG) if op.kind == "cumsum" else 1, LONG, sine)
        for op, sine in path
        if op.kind == "cumsum" or _is_outer_product(op)
        for node in forward.data(op)
    }
