"""The plan for a target that computes in fp32: which weights are stored low."""

from collections.abc import Collection, Mapping

from ..ir.dataflow import readers
from ..ir.dtypes import FP32, LARGEST, SMALLEST_NORMAL
from ..ir.model import Op, Program, Value
from ..ir.ports import category, has_trait
from .plan import Plan, Reason

_COMPUTES_FP32 = Reason("computes-fp32", "this target computes in float32")
# Biases and the like stay exact while they are at most this share of the bytes.
_VECTORS_SHARE = 0.15
_STATISTICS = ("mean", "variance")
# These say that a layer's activations cannot be low, which is no matter to its weights.
_ACTIVATION_HAZARDS = ("large-value", "tiny-value", "epsilon", "unbounded", "statistics", "square")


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
    matrices = [value for value in weights if len(value.shape or ()) > 1]
    if sum(v.nbytes for v in matrices) >= (1 - _VECTORS_SHARE) * sum(v.nbytes for v in weights):
        return matrices
    return [v for v in weights if len(v.shape or ()) > 1 or not _is_statistic(v, read_by[v])]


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
