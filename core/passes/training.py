"""Mixed precision for a training program: the passes, master weights and loss scaling, in turn."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..amp.plan import Plan, Reason
from ..analysis.anatomy import Anatomy
from ..ir.dtypes import LOW
from ..ir.model import Value
from ..options import ConvertOptions
from .guard import add_loss_scaling
from .lowering import has_mixed_precision, lower_passes
from .masters import UpdateRewriter, add_masters
from .scaling import create_scaler, require_scalable
from .state import State


@dataclass
class MixedTraining:
    plan: Plan
    # The parameters that are now stored low.
    lowered: list[Value] = field(default_factory=list)


def mix_training(
    anatomy: Anatomy, state: State, options: ConvertOptions, peaks: Mapping[str, float]
) -> MixedTraining:
    """Rewrites the main and the startup program of `state` in place."""
    program = state.main.program
    is_done = has_mixed_precision(program, anatomy)
    is_plain = not is_done and anatomy.scaling is None
    scales = is_plain and options.loss_scaling != "none"
    if scales:
        require_scalable(anatomy)
    stores_low = is_plain and options.level == "O2" and not options.no_params
    stores_low &= bool(anatomy.optimizers)
    plan = lower_passes(
        program, anatomy, options, peaks=peaks, low_gradients=stores_low, low_parameters=stores_low
    )
    state.main.reserve_names()
    mixed = MixedTraining(plan)
    update, gradients = anatomy.update, anatomy.gradients
    if stores_low:
        mixed.lowered = [v for v in program.inputs if v.cell.persistable and v in plan.low_values]
        masters = add_masters(anatomy, mixed.lowered, state)
        rates = {r.name: options.learning_rate or peaks.get(r.name, 0) for r in anatomy.rates}
        rewriter = UpdateRewriter(state.main, masters, options.master_grad, rates)
        rewriter.rewrite(anatomy)
        update, gradients = rewriter.update, [rewriter.widened.get(g, g) for g in gradients]
        fused = Reason("master-weight", "it updates a float32 master weight, and rounds it")
        plan.reasons |= {op: fused for op in anatomy.optimizers if op.inputs.get("master_param")}
    if scales:
        scaler = create_scaler(state, options)
        phases = add_loss_scaling(state.main, anatomy, update, gradients, scaler, options)
        if phases > 1:
            plan.warnings.append(
                "a backward pass reads parameters that an earlier optimizer has updated, so an "
                "overflow in that pass cannot take the earlier update back"
            )
    _explain(plan, anatomy, options, is_done, stores_low)
    return mixed


def _explain(
    plan: Plan, anatomy: Anatomy, options: ConvertOptions, is_done: bool, stores_low: bool
) -> None:
    if is_done:
        plan.warnings[:] = [
            "this program has mixed precision already, and is left as it is; "
            "to change its precision, convert the original"
        ]
        return
    if anatomy.scaling is not None:
        plan.warnings.append("this program scales its loss already, and keeps its own settings")
    elif not anatomy.optimizers and options.loss_scaling != "none":
        plan.notes.append(
            "the program has no optimizer: its gradients come out unscaled and in float32, "
            "and must not be applied when ampify.found_inf is true"
        )
    if options.level == "O2" and not stores_low:
        plan.notes.append("the parameters stay float32, and are cast in each step")
    elif options.master_grad and not any(g.dtype in LOW for g in anatomy.gradients):
        plan.notes.append("--master-grad changes nothing: the gradients are float32 already")
