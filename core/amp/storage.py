"""The plan for a target that computes in fp32: which weights are stored low."""

from collections.abc import Collection, Mapping
from itertools import accumulate

from ..ir.dataflow import readers
from ..ir.dtypes import FP32, LARGEST, SMALLEST_NORMAL
from ..ir.model import Op, Program, Value
from ..ir.ports import category, has_trait
from .hazards.forward_pass import kinds
from .plan import Plan, Reason

_COMPUTES_FP32 = Reason("computes-fp32", "this target computes in float32")
# Biases and the like stay exact while they are at most this share of the bytes.
_VECTORS_SHARE = 0.15
# So do the smallest of the rest, up to the first share, and the second with the vectors.
# Their few errors do not average out: in an OCR model they make most of the whole error.
_SMALLEST_SHARE, _EXACT_SHARE = 0.02, 0.1
_STATISTICS = ("mean", "variance")
# These say that a layer's activations cannot be low, which is no matter to its weights.
_ACTIVATION_HAZARDS = kinds("epsilon large-value square statistics tiny-value unbounded")


def plan_storage(
    plan: Plan,
    program: Program,
    chosen: Mapping[Op, Reason],
    hazards: Mapping[Op, Reason],
    fixed: Collection[Value],
    peaks: Mapping[str, float],
) -> None:
    """`chosen` are the ops that the options keep whole. `low_ops` will read a rounded weight."""
    kept = {op: reason for op, reason in hazards.items() if _concerns_weights(op, reason)}
    kept |= chosen
    read_by = readers(program)
    stored_low: dict[Op, Reason] = {}
    stayed: dict[Op, Reason] = {}
    for weight in _worth_lowering(program, read_by):
        if weight in fixed:
            continue
        ops = read_by[weight]
        reason = next((kept[op] for op in ops if op in kept), None)
        if reason := reason or _out_of_range(weight, peaks, plan.dtype):
            stayed.update(dict.fromkeys(ops, reason))
        else:
            plan.low_values.add(weight)
            text = f"it computes in float32, from {weight.name} stored in {plan.dtype}"
            stored_low.update(dict.fromkeys(ops, Reason("stored-low", text)))
    plan.low_ops = set(stored_low)
    floats = (op for op in program.walk() if any(value.is_float for value in op.results()))
    plan.reasons = dict.fromkeys(floats, _COMPUTES_FP32) | stored_low | stayed


def _concerns_weights(op: Op, hazard: Reason) -> bool:
    is_layer = has_trait(op, "contraction") or op.kind == "embedding"
    return not (is_layer and hazard.code in _ACTIVATION_HAZARDS)


def _worth_lowering(program: Program, read_by: Mapping[Value, list[Op]]) -> list[Value]:
    written = {value.cell for op in program.walk() for value in op.results()}
    weights = [
        value
        for value in program.inputs
        if value.cell.persistable and value.dtype == FP32 and value.form == "dense"
        if value.cell not in written and (value.size or 0) > 1 and read_by[value]
    ]
    total = sum(value.nbytes for value in weights)
    worth = [value for value in weights if len(value.shape or ()) > 1]
    if sum(value.nbytes for value in worth) < (1 - _VECTORS_SHARE) * total:
        worth = [v for v in weights if len(v.shape or ()) > 1 or not _is_statistic(v, read_by[v])]
    exact = total - sum(value.nbytes for value in worth)
    room = min(_SMALLEST_SHARE * total, _EXACT_SHARE * total - exact)
    # Of two that are as large, the earlier layer's error passes through more of the model.
    order = {op: number for number, op in enumerate(program.walk())}
    worth.sort(key=lambda value: (value.nbytes, order[read_by[value][0]]))
    sizes = accumulate(value.nbytes for value in worth)
    return [value for value, so_far in zip(worth, sizes, strict=True) if so_far > room]


def _is_statistic(vector: Value, ops: list[Op]) -> bool:
    """A mean is subtracted from what lies close to it, and a quantiser's scale sets its bins."""
    return any(
        category(op) == "quantize" or any(op.input(port) is vector for port in _STATISTICS)
        for op in ops
    )


def _out_of_range(weight: Value, peaks: Mapping[str, float], dtype: str) -> Reason | None:
    peak = peaks.get(weight.name, 1.0)
    if peak > LARGEST[dtype]:
        return Reason("large-value", f"{weight.name} reaches {peak:.3g}, too large for {dtype}")
    if 0 < peak < SMALLEST_NORMAL[dtype]:
        return Reason("tiny-value", f"{weight.name} is at most {peak:.3g}, too small for {dtype}")
    return None
