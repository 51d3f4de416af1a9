"""Loss scaling as ops: scale the seed, check and unscale the gradients, adjust the scale."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..analysis.graph import TrainingGraph
from ..analysis.op_roles import LINEAR_KINDS
from ..errors import InputError
from ..ir.build import BACKWARD, Builder
from ..ir.conventions import conventions
from ..ir.dataflow import touched, written
from ..ir.dtypes import FP32
from ..ir.model import Op, Value
from ..ir.ports import category, has_trait, is_gradient
from ..options.convert import LossScaleOptions
from .snapshot import select
from .state import State

# The report's key for each variable, and the variable's name.
VARIABLES = {
    "scale": "ampify.loss_scaling",
    "found_inf": "ampify.found_inf",
    "good_steps": "ampify.good_steps",
    "bad_steps": "ampify.bad_steps",
    "stop_update": "ampify.stop_update",
}
# What else may carry a gradient through the backward pass without changing its proportion.
_PROPORTIONAL = LINEAR_KINDS.union(
    """add subtract multiply divide matmul sum mean full full_like full_with_tensor fill_zeros_like
    shape shape64 scatter scatter_nd_add put_along_axis index_add merge_selected_rows
    get_tensor_from_selected_rows""".split()  # noqa: SIM905
)
_SUMS = ("batch_size_grad", "batch_sum_grad", "batch_square_sum_grad")
_UNSCALED = "Use --dtype bfloat16, which needs no scaling, or --loss-scaling none."


@dataclass(frozen=True)
class Scaler:
    """The stored tensors of loss scaling. A static scale has no counters and no flag."""

    scale: Value
    found_inf: Value
    good_steps: Value | None = None
    bad_steps: Value | None = None
    stop_update: Value | None = None


def create_scaler(state: State, options: LossScaleOptions) -> Scaler:
    scale = state.create(VARIABLES["scale"], FP32, options.init_loss_scaling)
    found_inf = state.create(VARIABLES["found_inf"], "bool", 0)
    if options.loss_scaling != "dynamic":
        return Scaler(scale, found_inf)
    good, bad = (state.create(VARIABLES[key], "int32", 0) for key in ("good_steps", "bad_steps"))
    return Scaler(scale, found_inf, good, bad, state.create(VARIABLES["stop_update"], "bool", 0))


def require_scalable(graph: TrainingGraph) -> None:
    """Refuses a backward pass whose results would not be in proportion to the scale."""
    if not graph.seeds:
        raise InputError("the loss cannot be scaled: its gradient seed was not found.", _UNSCALED)
    scaled = {seed.value for seed in graph.seeds}
    for op in graph.backward:
        if scaled.isdisjoint(touched(op)):
            continue
        stored = {v.cell for v in op.operands() if v.cell.persistable and v not in scaled}
        if any(value.cell in stored for value in op.results()):
            raise InputError(
                f"the loss cannot be scaled: {op.type} adds up gradients over several steps.",
                _UNSCALED,
            )
        is_known = is_gradient(op) or op.kind in _PROPORTIONAL or has_trait(op, "moves")
        if not (is_known or category(op) == "structure" or "reduce" in op.type):
            raise InputError(
                f"the loss cannot be scaled: the backward pass applies {op.type} to a gradient.",
                _UNSCALED,
            )
        if op.kind not in ("shape", "shape64", "full_like", "fill_zeros_like"):
            scaled.update(written(op))


def successor(builder: Builder, value: Value) -> Value:
    """Where an op may put a changed `value`. ProgramDesc's users know tensors by name."""
    if conventions(builder.program).declares_variables:
        return value.again()
    return value.like(builder.cell(value.name))


def batch_statistics(graph: TrainingGraph) -> list[Value]:
    """What data_norm hands to the optimizer as the gradients of its sums. No loss bears on it."""
    norms = (op for op in graph.backward if op.kind == "data_norm_grad")
    return [value for op in norms for port in _SUMS for value in op.outputs.get(port, ())]


def scale_seeds(builder: Builder, graph: TrainingGraph, scale: Value) -> None:
    """Scaling the seed, and not the loss, leaves the loss as users fetch it."""
    seeds = {*(seed.value for seed in graph.seeds), *batch_statistics(graph)}
    body = builder.program.body
    with builder.in_role(BACKWARD), builder.rewriting(body) as ops:
        for op in body.ops:
            ops.append(op)
            for port, results in op.outputs.items():
                if results and (seed := results[0]) in seeds and seed.form != "none":
                    if not seed.is_float:
                        cause = f"the backward pass starts from {seed.name}, which holds no floats."
                        raise InputError(cause, "The program is damaged; save it again.")
                    op.set_output(port, plain := successor(builder, seed))
                    _times(builder, plain, scale, seed)


def _times(builder: Builder, x: Value, factor: Value, out: Value) -> Value:
    """A `scale` op would copy its factor to the host, and wait for it."""
    if factor.dtype != x.dtype:
        factor = builder.cast(factor, str(x.dtype))
    if x.shape == ():
        scalar = builder.value("ampify.factor", str(x.dtype), ())
        factor = builder.call("sum", scalar, x=factor, axis=[0], keepdim=False)
    return builder.call("multiply", out, x=x, y=factor)


def unscale(
    builder: Builder, gradients: Iterable[Value], scale: Value
) -> tuple[dict[Value, Value], Value]:
    """Appends the ops that unscale. Returns each new gradient, and whether any is not finite."""
    unscaled: dict[Value, Value] = {}
    groups: dict[str | None, list[Value]] = {}
    sparse = []
    for gradient in gradients:
        if gradient.form == "rows":
            # Paddle's check takes no SelectedRows, so it sees a copy of the rows.
            sparse.append(gradient)
            shape = (-1, *(gradient.shape or ())[1:])
            rows = builder.value(f"{gradient.name}.rows", str(gradient.dtype), shape)
            gradient = builder.call("get_tensor_from_selected_rows", rows, x=gradient)
        groups.setdefault(gradient.dtype, []).append(gradient)
    unscaled.update(divided(builder, sparse, scale))
    flags = []
    for dtype, group in groups.items():
        # The kernel reads the scale as float32, except beside float64 gradients.
        divisor = builder.cast(scale, dtype) if dtype == "float64" else scale
        results = [gradient.again() for gradient in group]
        flags.append(builder.value("ampify.overflow", "bool", (1,)))
        outputs = {"out": results, "found_infinite": [flags[-1]]}
        builder.op("check_finite_and_unscale", outputs, x=group, scale=divisor)
        unscaled.update(zip(group, results, strict=True))
    return unscaled, any_of(builder, flags)


def divided(builder: Builder, gradients: list[Value], scale: Value) -> dict[Value, Value]:
    """Unscales without a check."""
    if not gradients:
        return {}
    inverse = builder.call("reciprocal", x=scale)
    return {g: _times(builder, g, inverse, successor(builder, g)) for g in gradients}


def any_of(builder: Builder, flags: list[Value]) -> Value:
    joined = flags[0] if flags else builder.full(0, "bool")
    for flag in flags[1:]:
        joined = builder.call("logical_or", x=joined, y=flag)
    return joined


def update_scale(builder: Builder, scaler: Scaler, found: Value, options: LossScaleOptions) -> None:
    """Appends the ops that record whether the step overflowed, and adjust a dynamic scale."""
    builder.call("assign", scaler.found_inf.again(), x=found)
    if not (scaler.good_steps and scaler.bad_steps and scaler.stop_update):
        return
    state = (scaler.scale, scaler.good_steps, scaler.bad_steps)
    before = [builder.call("assign", x=value) for value in state]
    scale, good, bad = after = [value.again() for value in state]
    # The op zeroes its operands after an overflow. A skipped update needs none of that.
    spare = builder.full(0)
    builder.op(
        "update_loss_scaling",
        {
            "out": [spare.again()],
            "loss_scaling": scale,
            "out_good_steps": good,
            "out_bad_steps": bad,
        },
        x=[spare],
        found_infinite=found,
        prev_loss_scaling=scaler.scale,
        in_good_steps=scaler.good_steps,
        in_bad_steps=scaler.bad_steps,
        stop_update=False,
        incr_every_n_steps=options.incr_every_n_steps,
        decr_every_n_nan_or_inf=options.decr_every_n_nan_or_inf,
        incr_ratio=options.incr_ratio,
        decr_ratio=options.decr_ratio,
    )
    # As an operand of that op, the flag would be copied to the host.
    for old, new in zip(before, after, strict=True):
        select(builder, scaler.stop_update, old, new, new.again())


def unless(builder: Builder, found: Value, ops: list[Op]) -> Op:
    """Runs `ops` only after a step without overflow.

    A branch serves every optimizer. `SkipUpdate` exists for three, and with zeroed gradients
    momentum and weight decay would still move the weights.
    """
    return builder.when(builder.call("logical_not", x=found), ops)
