"""Learning-rate schedules as ops, driven by one stored count of the updates applied."""

import math
from dataclasses import dataclass

from ..analysis.op_roles import is_optimizer
from ..errors import InputError, did_you_mean
from ..ir.build import LR_SCHEDULE, Builder
from ..ir.dataflow import touched, with_blocks
from ..ir.dtypes import FP32
from ..ir.model import Op, Program, Value
from .pipeline import TrainingProgram

COUNTER = "ampify.step"

_DECAY = ("gamma", "decay_steps")
_SETTINGS = {
    "exponential": _DECAY,
    "natural-exp": _DECAY,
    "inverse-time": _DECAY,
    "noam": ("d_model", "warmup_steps"),
}
_FORMS = (
    "Write exponential:gamma=G,decay_steps=D (likewise natural-exp and inverse-time), "
    "or noam:d_model=M,warmup_steps=W."
)
# ProgramDesc may hold a constant as a float32, which counts exactly this far.
_MOST_STEPS = 2**24


@dataclass(frozen=True)
class Schedule:
    kind: str
    gamma: float = 1.0
    decay_steps: float = 1
    d_model: float = 1
    warmup_steps: float = 1

    def rate(self, base: float, updates: int) -> float:
        """The rate after that many updates, where the stored one is `base`."""
        return base * self.at(updates)

    def at(self, updates: int) -> float:
        step, decays = updates + 1, updates // self.decay_steps
        if self.kind == "noam":
            return float(self.d_model**-0.5 * min(step**-0.5, step * self.warmup_steps**-1.5))
        if self.kind == "inverse-time":
            return 1 / (1 + self.gamma * decays)
        return math.exp(self._exponent * decays)

    @property
    def _exponent(self) -> float:
        return math.log(self.gamma) if self.kind == "exponential" else -self.gamma

    def factor(self, builder: Builder, counter: Value) -> Value:
        """Appends the ops for what multiplies the rate, after `counter` updates."""
        if self.kind == "noam":
            step = builder.scale(builder.cast(counter, FP32), bias=1.0)
            rising = builder.scale(step, self.warmup_steps**-1.5)
            lesser = builder.call("minimum", x=builder.call("rsqrt", x=step), y=rising)
            return builder.scale(lesser, self.d_model**-0.5)
        period = builder.full(self.decay_steps, "int64")
        decays = builder.cast(builder.call("floor_divide", x=counter, y=period), FP32)
        if self.kind == "inverse-time":
            return builder.call("reciprocal", x=builder.scale(decays, self.gamma, bias=1.0))
        return builder.call("exp", x=builder.scale(decays, self._exponent))


def parse_schedule(text: str) -> Schedule:
    def refuse(why: str, hint: str = "") -> InputError:
        return InputError(f"{text!r} is not a valid lr-schedule: {why}.", hint + _FORMS)

    name, _, rest = text.partition(":")
    kind = name.strip().lower().replace("_", "-")
    if kind not in _SETTINGS:
        raise refuse(f"there is no schedule {name!r}", did_you_mean(kind, _SETTINGS))
    numbers: dict[str, float] = {}
    for setting in filter(str.strip, rest.split(",")):
        key, _, given = setting.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key not in _SETTINGS[kind] or key in numbers:
            raise refuse(f"{kind} takes {' and '.join(_SETTINGS[kind])}, once each")
        try:
            numbers[key] = number = float(given)
        except ValueError:
            raise refuse(f"{key} is not a number") from None
        if not 0 < number <= _MOST_STEPS or (key != "gamma" and not number.is_integer()):
            whole = "" if key == "gamma" else "whole "
            raise refuse(f"{key} must be a {whole}number above 0, and at most {_MOST_STEPS:,}")
    if missing := [key for key in _SETTINGS[kind] if key not in numbers and key != "decay_steps"]:
        raise refuse(f"it lacks {missing[0]}")
    return Schedule(kind, **numbers)


def _scheduled(builder: Builder, rate: Value, factor: Value) -> Value:
    if rate.dtype != factor.dtype:
        factor = builder.cast(factor, str(rate.dtype))
    out = builder.value(f"{rate.name}.scheduled", str(rate.dtype), (1,))
    return builder.call("multiply", out, x=rate, y=factor)


def add_schedule(training: TrainingProgram) -> None:
    """Makes every optimizer follow --lr-schedule."""
    if training.options.lr_schedule is None:
        return
    schedule, graph = parse_schedule(training.options.lr_schedule), training.graph
    read = {p.learning_rate: None for p in graph.parameters if p.learning_rate}
    if not read:
        cause = "--lr-schedule does not apply: no optimizer that ampify knows reads a rate."
        raise InputError(cause, "Leave the option out.")
    builder, program = training.state.main, training.main
    if COUNTER in program.persistables():
        training.warnings.append("this program has a schedule already, so --lr-schedule is ignored")
        return
    counter = training.state.create(COUNTER, "int64", 0)
    builder.role = LR_SCHEDULE
    # From the stored rate, the schedule also reaches a decay that is computed from it.
    rates = set(graph.rates if len(graph.rates) == 1 else read)
    updating = set(graph.update)
    replaced: dict[Value, Value] = {}
    factor = None
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            for rate in (v for v in touched(op) if op in updating and v in rates):
                if rate not in replaced:
                    factor = factor or schedule.factor(builder, counter)
                    replaced[rate] = _scheduled(builder, rate, factor)
            for reader in with_blocks([op] if op in updating else []):
                reader.replace_operands(lambda value: replaced.get(value, value))
            ops.append(op)
    with builder.into([]) as counting:
        builder.call("add", counter.again(), x=counter, y=builder.full(1, "int64"))
    _insert_after_last_optimizer(program, counting)
    training.invalidate()


def _insert_after_last_optimizer(program: Program, ops: list[Op]) -> None:
    last = [op for op in program.walk() if is_optimizer(op)][-1]
    block = next(block for block in program.blocks() if last in block.ops)
    position = block.ops.index(last) + 1
    block.ops[position:position] = ops
