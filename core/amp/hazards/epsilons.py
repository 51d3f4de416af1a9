"""Constants that keep a division, a logarithm or a root from zero, and that rounding would lose."""

import math

from ...ir.dtypes import ROUNDING_ERROR
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..flow import Flow
from ..magnitudes import scalar
from ..plan import Reason
from .forward_pass import SUMS, Findings, ForwardPass
from .unbounded import readers_of_wide

ADDITIVE = SUMS | {"maximum", "fmax"}
_KEEPS_A_FLOOR = ADDITIVE | {"scale", "clip", "abs", "cast", "multiply", "mean", "sum", "square"}
_DIVISIONS = frozenset({"divide", "floor_divide", "remainder"})
_INVERSES = _DIVISIONS | {"elementwise_pow", "pow", "reciprocal", "rsqrt"}
_APPROACHES_ONE = frozenset({"sigmoid", "softmax", "tanh"})
_SHIFTS = frozenset({"scale", "subtract", "clip"})


def epsilons(forward: ForwardPass) -> Findings:
    if not forward.of_kind(lambda op: has_trait(op, "guarded")):
        return
    probabilities = _probabilities(forward.flow)
    floors, guarded = _floors(forward, probabilities)
    chain = set(floors) | probabilities
    for guard in guarded:
        nodes = [node for node in forward.flow.sources[guard] if node in floors] or [*floors][:1]
        text = f"{forward.dtype} would lose the {floors[nodes[0]]:.3g} that guards {guard.type}"
        yield guard, Reason("epsilon", text)
        for op, _ in list(forward.back_from(((node, guard) for node in nodes), chain)):
            chain.difference_update(forward.flow.results[op])
            yield op, Reason("epsilon", text, guard)
    inverses = [op for op in guarded if op.kind in _INVERSES]
    for op, source in readers_of_wide(inverses, forward.flow):
        text = f"it reads a result of {source.type} that only an epsilon bounds"
        yield op, Reason("epsilon", text, source)


def _probabilities(flow: Flow) -> set[Value]:
    """Rounded, these reach 1 long before an epsilon in `1 - p + eps` would begin to matter."""
    nodes: set[Value] = set()
    for op in flow.ops:
        is_shifted = op.kind in _SHIFTS and not nodes.isdisjoint(flow.sources[op])
        if is_shifted or op.kind in _APPROACHES_ONE:
            nodes.update(flow.results[op])
    return nodes


def _floors(forward: ForwardPass, probabilities: set[Value]) -> tuple[dict[Value, float], list[Op]]:
    """The nodes that only an epsilon keeps from zero, and the ops that rely on it."""
    flow, floors = forward.flow, dict[Value, float]()
    guarded = []
    for op in flow.ops:
        carried = [floors[node] for node in flow.sources[op] if node in floors]
        floor = _own_epsilon(op, forward, probabilities)
        at_risk = op.inputs.get("y" if op.kind in _DIVISIONS else "x", ())
        if has_trait(op, "guarded") and any(flow.groups.leader(v) in floors for v in at_risk):
            guarded.append(op)
            is_root = op.kind == "sqrt" or (op.kind == "pow" and (scalar(op, "y") or 0) > 0)
            if is_root and carried and forward.is_tiny(math.sqrt(min(carried))):
                floor = math.sqrt(min(carried))
        elif carried and (op.kind in _KEEPS_A_FLOOR or has_trait(op, "moves")):
            floor = min(carried)
        if floor is not None:
            floors.update(dict.fromkeys(flow.results[op], floor))
    return floors, guarded


def _own_epsilon(op: Op, forward: ForwardPass, probabilities: set[Value]) -> float | None:
    if op.kind in ADDITIVE or op.kind == "where":
        candidates: list[float | None] = [forward.sizes[node] for node in forward.flow.inputs[op]]
    elif op.kind in ("scale", "clip"):
        candidates = [forward.sizes.constant(op, "bias" if op.kind == "scale" else "min")]
        # A bound just off 1 guards log(1 - x), and rounds to 1 in either dtype.
        gap = abs((scalar(op, "bias" if op.kind == "scale" else "max") or 0) - 1)
        if 0 < gap < ROUNDING_ERROR[forward.dtype]:
            return gap
    else:
        return None
    is_near_one = not probabilities.isdisjoint(forward.flow.inputs[op])
    limit = ROUNDING_ERROR[forward.dtype] if is_near_one else forward.limits[0]
    return next((size for size in candidates if size and size < limit), None)
