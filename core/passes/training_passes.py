"""The passes that every training program goes through, split or not."""

from dataclasses import replace

from ..amp.plan import Reason
from ..ir.dtypes import FP16, LOW
from ..ir.edit import remove_ops
from .lazy_adam import make_adam_lazy
from .lowering import has_mixed_precision, lower_passes
from .masters import UpdateRewriter, add_masters
from .pipeline import TrainingProgram
from .rates import add_schedule, set_learning_rate
from .scaling import require_scalable
from .table_optimizer import set_table_optimizer


def lower(training: TrainingProgram) -> None:
    """Lowers forward and backward, and adapts the update to that or leaves it to the servers."""
    program, graph, options, sent = training.main, training.graph, training.precision, training.sent
    is_done = has_mixed_precision(program, graph)
    is_plain = not is_done and graph.scaling is None
    training.scales = is_plain and training.scaling.scales
    if training.scales:
        require_scalable(graph)
    stores_low = is_plain and options.level == "O2" and bool(graph.optimizers)
    stores_low &= options.target != "cpu"
    stores_low &= bool(sent) or not options.no_params
    # The servers' float32 parameters are the master weights of O2. Frozen ones have no master.
    frozen = [v for v in program.inputs if sent and v.cell.persistable and v.name not in sent]
    plan = lower_passes(
        program,
        graph,
        options,
        peaks=training.peaks,
        low_gradients=stores_low or bool(sent),
        low_parameters=stores_low,
        pinned=[*frozen, *training.pinned],
    )
    training.state.main.reserve_names()
    training.reasons, training.has_low_ops = plan.reasons, bool(plan.low_ops)
    training.notes += plan.notes
    training.warnings += [] if is_done else plan.warnings
    if sent:
        remove_ops(program, graph.update)
        return
    _explain(training, is_done, stores_low)
    if stores_low:
        training.lowered = [
            v for v in program.inputs if v.cell.persistable and v in plan.low_values
        ]
        _add_master_weights(training)


RATES = (set_learning_rate, set_table_optimizer, make_adam_lazy, add_schedule)


def _add_master_weights(training: TrainingProgram) -> None:
    graph, options, state = training.graph, training.update_options, training.state
    masters = add_masters(graph, training.lowered, state)
    rates = {r.name: options.learning_rate or training.peaks.get(r.name, 0) for r in graph.rates}
    # Unscaled in float16, a gradient below 6e-8 would vanish, which scaling is there to prevent.
    is_scaled_fp16 = training.scales and training.precision.dtype == FP16
    rewriter = UpdateRewriter(state.main, masters, options.master_grad or is_scaled_fp16, rates)
    rewriter.rewrite(graph)
    gradients = [rewriter.widened.get(gradient, gradient) for gradient in graph.gradients]
    training.graph = replace(graph, update=rewriter.update, gradients=gradients)
    fused = Reason("master-weight", "it updates a float32 master weight, and rounds it")
    training.reasons |= {op: fused for op in graph.optimizers if op.inputs.get("master_param")}


def _explain(training: TrainingProgram, is_done: bool, stores_low: bool) -> None:
    graph, options = training.graph, training.update_options
    if is_done:
        training.warnings.append(
            "this program has mixed precision already, and is left as it is; "
            "to change its precision, convert the original"
        )
        return
    if graph.scaling is not None:
        training.warnings.append("this program scales its loss already, and keeps its own settings")
    elif not graph.optimizers and training.scaling.scales:
        training.notes.append(
            "the program has no optimizer: its gradients come out unscaled and in float32, "
            "and must not be applied when ampify.found_inf is true"
        )
    if training.precision.level == "O2" and not stores_low:
        training.notes.append("the parameters stay float32, and are cast in each step")
    elif options.master_grad and not any(g.dtype in LOW for g in graph.gradients):
        training.notes.append("--master-grad changes nothing: the gradients are float32 already")
