"""Values that constants and weights push out of the dtype's range."""

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..plan import Reason
from .epsilons import ADDITIVE
from .forward_pass import Findings, ForwardPass, out_of_range

_IGNORES_TINY = frozenset({"sigmoid", "hardsigmoid", "softmax", "cos", "exp", "clip", "minimum"})


def large_values(forward: ForwardPass) -> Findings:
    flow, sizes, limit = forward.flow, forward.sizes, forward.limits[1]
    large = {node for node in forward.all_nodes if sizes[node] > limit}
    origins: dict[Value, Op] = {}
    for op in forward.of_kind(lambda op: bool(large) or op.kind == "scale"):
        cause = next((origins[node] for node in flow.sources[op] if node in origins), None)
        origins.update((node, cause or op) for node in flow.results[op] if node in large)
        nodes = (node for node in flow.inputs[op] + flow.results[op] if node in large)
        if (node := next(nodes, None)) is not None:
            what = f"{node.name} reaches about {out_of_range(sizes[node], forward.dtype)}"
        elif op.kind == "scale" and (factor := sizes.constant(op, "scale") or 0) > limit:
            what = f"its factor is {out_of_range(factor, forward.dtype)}"
        else:
            continue
        yield op, Reason("large-value", what, cause)


def tiny_values(forward: ForwardPass) -> Findings:
    """A tensor that is tiny throughout may vanish, unless something later makes it count."""
    flow, sizes = forward.flow, forward.sizes
    counts = {node for node in forward.outputs if forward.is_tiny(sizes[node])}
    least = forward.limits[0]
    all_tiny = {node for node in forward.all_nodes if 0 < sizes[node] < least}
    for op in reversed(forward.of_kind(lambda op: bool(all_tiny) or op.kind == "scale")):
        tiny = [node for node in flow.sources[op] if node in all_tiny]
        if op.kind == "scale" and forward.is_tiny(sizes.constant(op, "scale")):
            yield op, Reason("tiny-value", f"its factor is too small for {forward.dtype}")
        results = flow.results[op]
        if counts.isdisjoint(results) and not (tiny and _magnifies(op, forward)):
            continue
        counts.update(tiny)
        node = (tiny or [node for node in results if node in counts])[0]
        text = f"{node.name} is at most about {sizes[node]:.3g}, too small for {forward.dtype}"
        yield op, Reason("tiny-value", text)


def _magnifies(op: Op, forward: ForwardPass) -> bool:
    results = forward.flow.results[op]
    if op.kind == "batch_norm":
        return any(forward.sizes[scale] > 1 for scale in op.inputs.get("scale", ()))
    if op.kind == "scale":
        return (forward.sizes.constant(op, "scale") or 1) > 1
    if op.kind in ADDITIVE or op.kind in _IGNORES_TINY:
        return False
    if has_trait(op, "moves"):
        return False
    return not results or not all(forward.is_tiny(forward.sizes[node]) for node in results)
