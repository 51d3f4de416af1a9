"""Which of a program's updates Paddle's servers can make, and why they cannot make the others."""

import math

from ...analysis.graph import Parameter, TrainingGraph
from ...analysis.op_roles import constant, is_optimizer
from ...errors import InputError
from ...ir.dataflow import touched, upstream, written
from ...ir.dtypes import FP32
from ...ir.model import Op, Value
from .fleet_plan import Rule

_OPTIMIZERS = {"sgd": "sgd", "adam": "adam", "merged_adam": "adam"}
_ADAM_SETTINGS = ("beta1", "beta2", "epsilon")
# With these alone, it makes no difference whether trainers' gradients are averaged first.
_LINEAR = frozenset({"add", "add_n", "assign", "scale"})


def refusal(what: str, why: str) -> InputError:
    return InputError(
        f"--runtime fleet cannot {what}: {why}.", "Use --runtime ray, which can do that."
    )


def rule_for(parameter: Parameter, stored_rates: dict[str, float]) -> Rule:
    op, name = parameter.optimizer, parameter.name
    assert op is not None
    if op.kind not in _OPTIMIZERS:
        raise refusal(f"update {name} with {op.type}", "Paddle's servers have only SGD and Adam")
    if parameter.value.dtype != FP32:
        raise refusal(f"hold {name} in {parameter.value.dtype}", "Paddle's tables are float32")
    rate = _rate(parameter.learning_rate, stored_rates)
    if rate is None:
        why = "the program computes it, and Paddle's servers have a fixed one"
        raise refusal(f"follow the learning rate of {name}", why)
    if _OPTIMIZERS[op.kind] == "sgd":
        return Rule("sgd", rate)
    return _adam(parameter, op, rate)


def _adam(parameter: Parameter, op: Op, rate: float) -> Rule:
    if op.attrs.get("amsgrad") or op.inputs.get("skip_update"):
        extra = "AMSGrad" if op.attrs.get("amsgrad") else "skipped updates"
        raise refusal(f"update {parameter.name} with {extra}", "the servers' Adam lacks that")
    fixed = Rule("adam", rate)
    settings = {}
    for name in _ADAM_SETTINGS:
        number = constant(op, name)
        if number is None:
            raise refusal(f"read Adam's {name} from a tensor", "Paddle's servers have a fixed one")
        if not parameter.is_sparse and not math.isclose(number, getattr(fixed, name), rel_tol=1e-6):
            why = f"for dense parameters, Paddle's servers always use {getattr(fixed, name):g}"
            raise refusal(f"run Adam with {name}={number:g}", why)
        settings[name] = number
    return Rule("adam", rate, **settings) if parameter.is_sparse else fixed


def _rate(value: Value | None, stored: dict[str, float]) -> float | None:
    """A stored rate, or a parameter's own multiple of one."""
    if value is None or value.producer is None:
        return stored.get(value.name) if value else None
    op = value.producer
    if op.kind == "full":
        return constant(op, "value")
    if op.kind != "scale" or op.attrs.get("bias"):
        return None
    base, factor = _rate(op.input("x"), stored), constant(op, "scale")
    return None if base is None or factor is None else base * factor


def applied_gradient(parameter: Parameter) -> Value:
    """What the optimizer reads: the gradient after clipping and decay."""
    assert parameter.optimizer is not None
    return parameter.optimizer.inputs["grad"][parameter.position]


def clipping_and_decay(graph: TrainingGraph, parameters: list[Parameter]) -> list[Op]:
    """The update's ops that stay on the trainers. Refuses any other that stores something."""
    update = set(graph.update)
    kept = upstream(map(applied_gradient, parameters), lambda op: op in update)
    for op in graph.update:
        stored = [value.name for value in written(op) if value.cell.persistable]
        if op.blocks or (stored and not is_optimizer(op)) or (is_optimizer(op) and op in kept):
            what = f"the update's {op.type} op" + (f", which changes {stored[0]}" if stored else "")
            raise refusal(f"run {what}", "Paddle's servers run no ops")
    return [op for op in graph.update if op in kept]


def check_commutes_with_mean(ops: list[Op], graph: TrainingGraph) -> None:
    gradients = set(graph.gradients)
    for op in ops:
        if gradients.isdisjoint(touched(op)):
            continue
        if op.kind not in _LINEAR:
            raise InputError(
                "--runtime fleet cannot clip gradients in sync mode with several trainers: "
                f"{op.type} must see their mean, and Paddle's servers run no ops.",
                "Use --runtime ray, or --mode async, where each gradient is an update of its own.",
            )
        gradients.update(written(op))
