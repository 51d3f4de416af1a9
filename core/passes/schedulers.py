"""Paddle's learning-rate schedulers, each as a formula and as ops. Settings have Paddle's names."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass

from ..ir.build import Builder
from ..ir.model import Value


class RateOps:
    """Arithmetic on tensors of one element: counts in int64, and rates in the dtype of `base`."""

    def __init__(self, builder: Builder, base: Value) -> None:
        self.builder, self.scale, self.dtype = builder, builder.scale, str(base.dtype)
        self.base = self.of("multiply", builder.full(1, self.dtype), base)

    def of(self, kind: str, x: Value, y: Value | float | None = None) -> Value:
        if y is None:
            return self.builder.call(kind, x=x)
        y = y if isinstance(y, Value) else self.builder.full(y, str(x.dtype))
        return self.builder.call(kind, x=x, y=y)

    def real(self, count: Value) -> Value:
        return self.builder.cast(count, self.dtype)

    def between(self, low: float, high: Value, share: Value) -> Value:
        return self.scale(self.of("multiply", self.scale(high, bias=-low), share), bias=low)

    def before(self, count: Value, boundary: int, early: Value, late: Value) -> Value:
        builder = self.builder
        is_early = builder.value("ampify.early", "bool", (1,))
        builder.call("less_than", is_early, x=count, y=builder.full(boundary, "int64"))
        out = builder.value("ampify.rate", self.dtype, (1,))
        return builder.call("where", out, condition=is_early, x=early, y=late)


class Schedule(ABC):
    # Whether the rate is a multiple of the stored one, and whether it depends on that at all.
    is_proportional = False
    needs_base = True

    @abstractmethod
    def rate(self, base: float, updates: int) -> float:
        """The rate after that many updates, where the stored one is `base`."""

    @abstractmethod
    def emit(self, ops: RateOps, updates: Value) -> Value:
        """Appends the ops that compute `rate`."""


@dataclass
class _Staircase(Schedule):
    gamma: float
    decay_steps: int = 1
    is_proportional = True

    def _decays(self, ops: RateOps, updates: Value) -> Value:
        return ops.real(ops.of("floor_divide", updates, self.decay_steps))


class NaturalExp(_Staircase):
    @property
    def _exponent(self) -> float:
        return -self.gamma

    def rate(self, base: float, updates: int) -> float:
        return base * math.exp(self._exponent * (updates // self.decay_steps))

    def emit(self, ops: RateOps, updates: Value) -> Value:
        factor = ops.of("exp", ops.scale(self._decays(ops, updates), self._exponent))
        return ops.of("multiply", ops.base, factor)


class Exponential(NaturalExp):
    @property
    def _exponent(self) -> float:
        return math.log(self.gamma)


class InverseTime(_Staircase):
    def rate(self, base: float, updates: int) -> float:
        return base / (1 + self.gamma * (updates // self.decay_steps))

    def emit(self, ops: RateOps, updates: Value) -> Value:
        return ops.of("divide", ops.base, ops.scale(self._decays(ops, updates), self.gamma, 1.0))


@dataclass
class Noam(Schedule):
    d_model: int
    warmup_steps: int
    is_proportional = True

    def rate(self, base: float, updates: int) -> float:
        step = updates + 1
        return float(base * self.d_model**-0.5 * min(step**-0.5, step * self.warmup_steps**-1.5))

    def emit(self, ops: RateOps, updates: Value) -> Value:
        step = ops.scale(ops.real(updates), bias=1.0)
        lesser = ops.of("minimum", ops.of("rsqrt", step), ops.scale(step, self.warmup_steps**-1.5))
        return ops.of("multiply", ops.base, ops.scale(lesser, self.d_model**-0.5))


@dataclass
class Piecewise(Schedule):
    boundaries: list[int]
    values: list[float]
    needs_base = False

    def __post_init__(self) -> None:
        if self.boundaries != sorted(set(self.boundaries)):
            raise ValueError("the boundaries must rise")
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError("it needs one value more than it has boundaries")

    def rate(self, base: float, updates: int) -> float:
        return self.values[bisect_right(self.boundaries, updates)]

    def emit(self, ops: RateOps, updates: Value) -> Value:
        # The stored rate stays an operand, by which `analyse` knows it for one.
        rate = ops.scale(ops.base, 0.0, self.values[-1])
        for boundary, value in reversed([*zip(self.boundaries, self.values, strict=False)]):
            rate = ops.before(updates, boundary, ops.builder.full(value, ops.dtype), rate)
        return rate


@dataclass
class Cosine(Schedule):
    t_max: int
    eta_min: float = 0.0

    def rate(self, base: float, updates: int) -> float:
        share = (1 + math.cos(math.pi * updates / self.t_max)) / 2
        return self.eta_min + (base - self.eta_min) * share

    def emit(self, ops: RateOps, updates: Value) -> Value:
        # As the square of a sine of the steps left, it keeps its digits where it nears zero.
        position = ops.of("remainder", updates, 2 * self.t_max)
        left = ops.real(ops.of("subtract", position, self.t_max))
        share = ops.of("square", ops.of("sin", ops.scale(left, math.pi / 2 / self.t_max)))
        return ops.between(self.eta_min, ops.base, share)


@dataclass
class Polynomial(Schedule):
    decay_steps: int
    end_lr: float = 0.0001
    power: float = 1.0
    cycle: bool = False

    def rate(self, base: float, updates: int) -> float:
        span = self.decay_steps * (max(-(-updates // self.decay_steps), 1) if self.cycle else 1)
        share: float = (max(span - updates, 0) / span) ** self.power
        return self.end_lr + (base - self.end_lr) * share

    def emit(self, ops: RateOps, updates: Value) -> Value:
        span = ops.builder.full(self.decay_steps, "int64")
        if self.cycle:
            cycles = ops.of("floor_divide", ops.of("add", updates, self.decay_steps - 1), span)
            span = ops.of("multiply", span, ops.of("maximum", cycles, 1))
        left = ops.of("maximum", ops.of("subtract", span, updates), 0)
        share = ops.of("divide", ops.real(left), ops.real(span))
        return ops.between(self.end_lr, ops.base, ops.of("elementwise_pow", share, self.power))


@dataclass
class Constant(Schedule):
    def rate(self, base: float, updates: int) -> float:
        return base

    def emit(self, ops: RateOps, updates: Value) -> Value:
        return ops.base


@dataclass
class LinearWarmup(Schedule):
    """`then` counts its steps from the end of the warm-up, and by default starts at `end_lr`."""

    then: Schedule
    warmup_steps: int
    start_lr: float = 0.0
    end_lr: float | None = None

    def __post_init__(self) -> None:
        if self.end_lr is not None and self.end_lr <= self.start_lr:
            raise ValueError("end_lr must be above start_lr")
        self.needs_base = self.then.needs_base

    def rate(self, base: float, updates: int) -> float:
        later = self.then.rate(base, max(updates - self.warmup_steps, 0))
        if updates >= self.warmup_steps:
            return later
        end = later if self.end_lr is None else self.end_lr
        return self.start_lr + (end - self.start_lr) * updates / self.warmup_steps

    def emit(self, ops: RateOps, updates: Value) -> Value:
        since = ops.of("maximum", ops.of("subtract", updates, self.warmup_steps), 0)
        later = self.then.emit(ops, since)
        end = later if self.end_lr is None else ops.builder.full(self.end_lr, ops.dtype)
        share = ops.scale(ops.real(updates), 1 / self.warmup_steps)
        return ops.before(updates, self.warmup_steps, ops.between(self.start_lr, end, share), later)
