"""Values that constants and weights push out of the dtype's range."""

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..plan import Reason
from .epsilons import ADDITIVE
from .survey import Findings, Survey

_IGNORES_TINY = frozenset({"sigmoid", "hardsigmoid", "softmax", "cos", "exp", "clip", "minimum"})


def large_values(survey: Survey) -> Findings:
    flow, sizes, limit = survey.flow, survey.sizes, survey.limits[1]
    origins: dict[Value, Op] = {}
    for op in flow.ops:
        cause = next((origins[node] for node in flow.sources(op) if node in origins), None)
        origins.update((node, cause or op) for node in flow.results(op) if sizes[node] > limit)
        nodes = (node for node in flow.inputs[op] + flow.results(op) if sizes[node] > limit)
        if (node := next(nodes, None)) is not None:
            what = f"{node.name} reaches about {sizes[node]:.3g}"
        elif op.kind == "scale" and (factor := sizes.constant(op, "scale") or 0) > limit:
            what = f"its factor is {factor:.3g}"
        else:
            continue
        yield op, Reason("large-value", f"{what}, too large for {survey.dtype}", cause)


def tiny_values(survey: Survey) -> Findings:
    """A tensor that is tiny throughout may vanish, unless something later makes it count."""
    flow, sizes = survey.flow, survey.sizes
    counts = {node for node in survey.outputs if survey.is_tiny(sizes[node])}
    for op in reversed(flow.ops):
        tiny = [node for node in flow.sources(op) if survey.is_tiny(sizes[node])]
        if op.kind == "scale" and survey.is_tiny(sizes.constant(op, "scale")):
            yield op, Reason("tiny-value", f"its factor is too small for {survey.dtype}")
        results = flow.results(op)
        if counts.isdisjoint(results) and not (tiny and _magnifies(op, survey)):
            continue
        counts.update(tiny)
        node = (tiny or [node for node in results if node in counts])[0]
        text = f"{node.name} is at most about {sizes[node]:.3g}, too small for {survey.dtype}"
        yield op, Reason("tiny-value", text)


def _magnifies(op: Op, survey: Survey) -> bool:
    results = survey.flow.results(op)
    if op.kind == "batch_norm":
        return any(survey.sizes[scale] > 1 for scale in op.inputs.get("scale", ()))
    if op.kind == "scale":
        return (survey.sizes.constant(op, "scale") or 1) > 1
    if op.kind in ADDITIVE or op.kind in _IGNORES_TINY:
        return False
    if has_trait(op, "moves"):
        return False
    return not results or not all(survey.is_tiny(survey.sizes[node]) for node in results)
