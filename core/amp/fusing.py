"""Gives one precision to each pattern that the runtime fuses, and says where that could not be."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..ir.model import Op, Value
from ..ir.ports import category, has_trait
from ..targets import Fusion
from .plan import Plan, Reason
from .policy import Setting

_BY_LEVEL = ("level", "black-list")


def has_say(fusion: Fusion) -> bool:
    """Whether the pattern's ops are to be lowered together."""
    return fusion.obstacle is None and not fusion.is_avoided_by_swap


def settle(
    fusions: list[Fusion],
    settings: dict[Op, Setting],
    keep: Callable[[Mapping[Op, Setting]], dict[Op, Reason]],
    fixed: set[Value],
) -> tuple[dict[Op, Setting], dict[Op, Reason]]:
    """The settings with the patterns that can be lowered whole, and the ops that stay fp32.

    `keep` finds those ops for given settings. Where it keeps part of a pattern, the matmuls are
    still worth lowering; a pattern without any stays whole, in fp32.
    """
    wanted = list(filter(has_say, fusions))
    chosen = _marked(wanted, settings)
    kept = keep(chosen)
    blocked = {fusion: why for fusion in wanted if (why := _blocked(fusion, kept, fixed))}
    if blocked:
        chosen = _marked([fusion for fusion in wanted if fusion not in blocked], settings)
        kept = keep(chosen)
    for fusion in fusions:
        why = Reason("no-kernel", fusion.obstacle) if fusion.obstacle else blocked.get(fusion)
        if why and (fusion.obstacle or not any(category(op) == "white" for op in fusion.ops)):
            for op in fusion.ops:
                if kept.setdefault(op, why) is not why and fusion.obstacle:
                    kept[op] = kept[op]._replace(also=why)
    return chosen, kept


def _marked(fusions: list[Fusion], settings: dict[Op, Setting]) -> dict[Op, Setting]:
    return settings | {op: replace(settings[op], fused=f.name) for f in fusions for op in f.ops}


def _blocked(fusion: Fusion, kept: Mapping[Op, Reason], fixed: set[Value]) -> Reason | None:
    if cause := next((op for op in fusion.ops if op in kept), None):
        return Reason("fused", f"it is fused with {cause.type}, which stays float32", cause)
    tables = (op.input("weight") for op in fusion.ops if op.kind == "embedding")
    if table := next((table for table in tables if table in fixed), None):
        return Reason("fused", f"it is fused with a lookup in {table.name}, which stays float32")
    return None


def report_fusions(plan: Plan, fusions: list[Fusion], ruled: Mapping[Op, Reason]) -> None:
    plan.fusions = {f: _why_unfused(f, plan, ruled) for f in fusions if len(f.ops) > 1}
    for name, total in Counter(fusion.name for fusion in plan.fusions).items():
        if lost := [(f, why) for f, why in plan.fusions.items() if why and f.name == name]:
            fusion, why = lost[0]
            text = f"{name} is no longer fused in {len(lost)} of {total} places: {why}"
            # What no choice of precisions would have kept is no cause for alarm.
            (plan.notes if why == fusion.waived else plan.warnings).append(text)
    barred = {op for f in fusions for op in f.ops if op in ruled and ruled[op].text == f.obstacle}
    if count := sum(has_trait(op, "contraction") for op in barred):
        plan.notes.append(
            f"{count} of the matmuls stay float32, since the runtime would turn them into ops that "
            f"have no {plan.dtype} kernel; --dtype float16 lowers them"
        )


def _why_unfused(fusion: Fusion, plan: Plan, ruled: Mapping[Op, Reason]) -> str | None:
    if fusion.waived and plan.low_values:
        return fusion.waived
    high = [op for op in fusion.ops if op not in plan.low_ops and op in plan.reasons]
    if not high or plan.low_ops.isdisjoint(fusion.ops):
        return None
    # The level would have let the whole pattern be lowered, so it is the cause of last resort.
    cause = min(high, key=lambda op: (plan.reasons[op].code in _BY_LEVEL, op not in ruled))
    reason = plan.reasons[cause]
    why = f"{cause.type} stays float32, since {reason.text}"
    if reason.code == "large-value" and any(op.kind == "softmax" for op in fusion.ops):
        return f"{why}; if that is a mask, --clamp-masks makes it fit"
    return why
