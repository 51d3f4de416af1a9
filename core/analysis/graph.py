"""What a saved training program is made of: loss, passes, parameters and optimizers."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct, field

from ..ir.dataflow import touched, upstream, with_blocks, written
from ..ir.model import Cell, Op, Program, Value
from ..ir.ports import is_gradient
from .op_roles import SCALING_KINDS, Seed, accumulates, find_seeds, is_optimizer, sort_ops
from .pairing import Pairing

# The remedy for a program that lacks a part of this.
AFTER_MINIMIZE = "Give the main program that was saved after the optimizer's minimize()."
_NOT_STATE = ("param", "grad", "learning_rate", "master_param", "skip_update")


class Parameter(Struct, frozen=True, eq=False):
    """A trained tensor. One that two optimizers update is listed twice."""

    value: Value
    # As the backward pass leaves it: accumulated, and neither clipped nor decayed.
    gradient: Value | None
    # A merged optimizer serves several parameters; `position` is this one's place on its ports.
    optimizer: Op | None = None
    position: int = 0
    # The optimizer's stored operands, by port.
    state: dict[str, Value] = field(default_factory=dict)
    # What the optimizer reads: a stored rate, or one that is computed from it.
    learning_rate: Value | None = None

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def is_sparse(self) -> bool:
        """Whether the gradient holds only some rows. PIR saves even a sparse table's as dense."""
        return self.gradient is not None and self.gradient.form == "rows"


class LossScaling(Struct, frozen=True):
    """The loss scaling that a program already has."""

    scale: Value | None
    checks: list[Op]
    update: Op | None


@dataclass(frozen=True)
class TrainingGraph:
    """Lists of ops are in program order, and hold ops of the outermost block only."""

    seeds: list[Seed]
    forward: list[Op]
    backward: list[Op]
    # All that follows from the gradients or serves the optimizers. Three of its parts come next.
    update: list[Op]
    clipping: list[Op]
    decay: list[Op]
    rate_ops: list[Op]
    forward_of: dict[Op, Op]
    parameters: list[Parameter]
    # All that the backward pass hands on: to the update, or as a feed's or parameter's gradient.
    gradients: list[Value]
    # The stored tensors that the learning rates come from.
    rates: list[Value]
    scaling: LossScaling | None

    @property
    def loss(self) -> Value | None:
        """The first loss. A program with several backward passes has a seed for each."""
        if not self.seeds:
            return None
        loss = self.seeds[0].loss
        # Paddle's own AMP scales the loss itself.
        scale, op = self.scaling and self.scaling.scale, loss.producer
        if scale and op and op.kind == "multiply" and op.inputs["y"][0].cell is scale.cell:
            return op.input("x")
        return loss

    @property
    def optimizers(self) -> list[Op]:
        return list({p.optimizer: None for p in self.parameters if p.optimizer})

    @property
    def trains(self) -> bool:
        """Whether anything, be it an op that ampify does not know, applies the gradients."""
        results = (value for op in self.update for value in written(op))
        return bool(self.optimizers) or any(value.cell.is_parameter for value in results)


def unapplied_gradients(graph: TrainingGraph) -> dict[str, Value]:
    """Each parameter's gradient as a program without an optimizer leaves it: unscaled."""
    unscaled: dict[Value, Value] = {}
    for op in (op for op in graph.update if op.added):
        if op.kind in ("scale", "multiply", "check_finite_and_unscale"):
            unscaled.update(zip(op.inputs["x"], op.outputs["out"], strict=False))
    return {p.name: unscaled.get(p.gradient, p.gradient) for p in graph.parameters if p.gradient}


def step_counters(program: Program, graph: TrainingGraph) -> list[Op]:
    """The forward ops that store what neither pass reads and no batch bears on, as a moving
    average's count of steps, with what only they need."""
    fed = set(program.feeds())
    for op in graph.forward:
        if not fed.isdisjoint(touched(op)):
            fed.update(written(op))
    free = {op for op in graph.forward if fed.isdisjoint(written(op))}
    passes = (op for op in (*graph.forward, *graph.backward) if op not in free)
    free -= upstream(value for op in passes for value in touched(op))
    stored = (value for op in free for value in op.results() if value.cell.persistable)
    counters = upstream(stored, free.__contains__)
    return [op for op in graph.forward if op in counters]


def is_training(program: Program) -> bool:
    ops = list(program.walk())
    one_of_each_type = {op.type: op for op in ops}.values()
    if any(map(is_gradient, one_of_each_type)):
        return True
    return any(is_optimizer(op) for op in ops if "param" in op.inputs)


def analyse(program: Program) -> TrainingGraph | None:
    """None for an inference program."""
    if not is_training(program):
        return None
    seeds = find_seeds(program)
    roles = sort_ops(program, seeds)
    forward, backward, update = (
        [op for op in program.body.ops if roles[op] == role]
        for role in ("forward", "backward", "update")
    )
    pairing = Pairing(forward, backward, seeds)
    inside = list(with_blocks(update))
    results = (value for op in backward for value in op.results() if value.form != "none")
    # data_norm_grad also writes its parameters.
    made = {value: None for value in results if not value.cell.is_parameter}
    of_inputs = _gradients_of_inputs(backward, pairing)
    handed_on = {value for op in update for value in touched(op)} | set(of_inputs)
    raw = {value: value for value in made}
    for op in (op for op in inside if op.kind in SCALING_KINDS):
        for before, after in zip(op.inputs.get("x", ()), op.outputs.get("out", ()), strict=False):
            if found := _raw(before, raw):
                raw[after] = found
    parameters = [p for op in inside if is_optimizer(op) for p in _updated_by(op, raw)]
    updated = {p.value.cell for p in parameters} | {v.cell for op in update for v in written(op)}
    parameters += [
        Parameter(value, gradient)
        for gradient, value in of_inputs.items()
        if value.cell.persistable and value.cell not in updated
    ]
    clipping, decay = _clipping_and_decay(inside, parameters)
    rates = [p.learning_rate for p in parameters if p.learning_rate]
    rate_ops = upstream(rates, lambda op: roles.get(op, "update") == "update")
    sources = [*rates, *(value for op in inside if op in rate_ops for value in op.operands())]
    return TrainingGraph(
        seeds,
        forward,
        backward,
        update,
        clipping=[op for op in update if op in clipping],
        decay=[op for op in update if op in decay],
        rate_ops=[op for op in update if op in rate_ops],
        forward_of=pairing.forward_of,
        parameters=parameters,
        gradients=[value for value in made if value in handed_on and value.is_float],
        rates=list({v.cell: v for v in sources if _is_stored_rate(v)}.values()),
        scaling=_loss_scaling(inside),
    )


def _is_stored_rate(value: Value) -> bool:
    return value.cell.persistable and value.is_float and value.producer is None


def _gradients_of_inputs(backward: list[Op], pairing: Pairing) -> dict[Value, Value]:
    """The finished gradients of feeds and stored tensors, each with its feed or tensor."""
    read = {value for op in backward for value in touched(op)}
    return {
        gradient: value
        for gradient, value in pairing.primal.items()
        if gradient.form != "none" and gradient not in read
        if value.producer is None or value.producer.kind == "feed"
    }


def _updated_by(op: Op, raw: dict[Value, Value]) -> Iterator[Parameter]:
    count = len(op.inputs["param"])
    for position, (value, read) in enumerate(
        zip(op.inputs["param"], op.inputs["grad"], strict=False)
    ):
        own = {
            port: values[position if len(values) == count else 0]
            for port, values in op.inputs.items()
            if values
        }
        state = {p: v for p, v in own.items() if p not in _NOT_STATE and v.cell.persistable}
        yield Parameter(value, _raw(read, raw), op, position, state, own.get("learning_rate"))


def _raw(gradient: Value, raw: dict[Value, Value]) -> Value | None:
    """Follows what an optimizer reads back through clipping and decay, to the backward pass."""
    pending, seen = [gradient], {gradient}
    while pending:
        value = pending.pop()
        if value in raw:
            return raw[value]
        op = value.producer
        if op is None or is_optimizer(op) or op.kind in SCALING_KINDS:
            continue
        # The clipping factor comes from every gradient, so look at operands of this size first.
        sources = sorted(op.operands(), key=lambda v: v.size != value.size)[::-1]
        pending.extend(v for v in sources if v not in seen)
        seen.update(sources)
    return None


def _clipping_and_decay(update: list[Op], parameters: list[Parameter]) -> tuple[set[Op], set[Op]]:
    members = {op for op in update if not (op.added or op.kind in SCALING_KINDS or accumulates(op))}
    read = [p.optimizer.inputs["grad"][p.position] for p in parameters if p.optimizer]
    between = upstream(read, lambda op: op in members and not is_optimizer(op))
    weights: set[Cell] = {p.value.cell for p in parameters}
    weights.update(v.cell for op in update for v in op.inputs.get("master_param", ()))
    decay: set[Op] = set()
    penalties: set[Value] = set()
    for op in (op for op in update if op in between):
        if any(value.cell in weights or value in penalties for value in op.operands()):
            decay.add(op)
            if op.kind not in ("add_n", "add"):
                penalties.update(op.results())
    fills = [v.producer for op in decay for v in op.operands()]
    decay.update(op for op in fills if op and op in between and not op.operands())
    return between - decay, decay


def _loss_scaling(update: list[Op]) -> LossScaling | None:
    checks, updates = ([op for op in update if op.kind == kind] for kind in SCALING_KINDS)
    scales = [op.input("scale") for op in checks] + [
        op.input("prev_loss_scaling") for op in updates
    ]
    return LossScaling(scales[0], checks, updates[0] if updates else None) if scales else None
