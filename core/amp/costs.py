"""Warns of the casts in a plan that cost much, or that the runtime may not keep."""

from collections.abc import Iterator

from .flow import Flow
from .plan import Context, Plan, Reason

_LARGE_WEIGHT_BYTES = 2**22
_OVERFLOWS = ("large-value", "long-sum", "norm-bound", "raw-input", "statistics")


def cast_warnings(plan: Plan, flow: Flow, context: Context) -> Iterator[str]:
    """For an inference program."""
    high = (node for node in flow.readers if node not in plan.low_values and node.cell.persistable)
    weights = [node for node in high if not plan.low_ops.isdisjoint(flow.readers[node])]
    if context.stores_low and (total := sum(w.nbytes for w in weights)) >= _LARGE_WEIGHT_BYTES:
        largest = max(weights, key=lambda weight: weight.nbytes)
        yield (
            f"{total / 1e6:.0f} MB of weights, such as {largest.name}, are cast on every run: "
            "an op that stays float32 reads them too"
        )
    guards = [op for op, reason in plan.reasons.items() if _guards_large_value(reason)]
    if guards and plan.low_ops and (mode := plan.target.deletes_casts(plan.format, plan.dtype)):
        yield (
            f"{mode} deletes the casts that keep {guards[0].type} in float32, where "
            f"{plan.reasons[guards[0]].text}; give {mode} the original instead"
        )


def _guards_large_value(reason: Reason) -> bool:
    # Calibration hands on what it saw as regions, which keep only their text.
    was_seen = reason.code == "region" and " reaches " in reason.text
    return was_seen or reason.code in _OVERFLOWS
