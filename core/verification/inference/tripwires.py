"""Cheap checks for NaN and infinity inside a running program, from a few added ops."""

import math
from collections.abc import Container, Iterator

from ...data.feeds import Feeds
from ...execution.executor import ExecutorRunner, Variant
from ...ir.build import Builder
from ...ir.dtypes import FP32
from ...ir.model import Op, Program, Value
from .probes import watched_values

SOFTMAXES = ("softmax", "log_softmax", "gumbel_softmax")
# More would have to be carried from one of the program's segments to the next.
_SUMS_AT_ONCE = 16
# In float32, a sum of masks at its least number would overflow by itself.
_WIDE = "float64"


class Tripwire:
    """Tells whether any tensor holds a NaN or an infinity, for one added sum each."""

    def __init__(self, runner: ExecutorRunner, excused: Container[Value]) -> None:
        self._variant = variant = Variant(runner)
        builder = variant.builder
        self._total = builder.input("ampify.total", _WIDE, [1], persistable=True)
        watched = {variant.value(v) for v in watched_values(runner.program) if v not in excused}
        for block in variant.program.blocks():
            after: dict[Op | None, list[Op]] = {}
            values = [value for op in block.ops for value in op.results() if value in watched]
            for start in range(0, len(values), _SUMS_AT_ONCE):
                sums = []
                for value in values[start : start + _SUMS_AT_ONCE]:
                    with builder.into(ops := after.setdefault(value.producer, [])):
                        sums.append(_sum(builder, value))
                with builder.into(ops):
                    _add_to(builder, self._total, builder.call("add_n", inputs=sums))
            block.insert_after(after)

    def trips(self, feeds: Feeds) -> bool:
        return not math.isfinite(self._variant.totals(feeds, [self._total])[0])


class SoftmaxRows:
    """Counts the rows that reach each softmax with no finite maximum.

    They have no softmax. Paddle's CPU kernel gives a uniform row, where a GPU's may give NaN.
    """

    def __init__(self, runner: ExecutorRunner) -> None:
        self._variant = variant = Variant(runner)
        builder, self._counters = variant.builder, dict[Op, Value]()
        before: dict[Op, list[Op]] = {}
        for op, copy in zip(softmaxes(runner.program), softmaxes(variant.program), strict=True):
            self._counters[op] = builder.input("ampify.rows", _WIDE, [1], persistable=True)
            with builder.into(before.setdefault(copy, [])):
                _add_to(builder, self._counters[op], _rows_without_maximum(builder, copy))
        for block in variant.program.blocks():
            block.ops[:] = [new for op in block.ops for new in (*before.get(op, ()), op)]

    def counts(self, feeds: Feeds) -> dict[Op, int]:
        totals = self._variant.totals(feeds, [*self._counters.values()])
        return dict(zip(self._counters, map(int, totals), strict=True))


def softmaxes(program: Program) -> Iterator[Op]:
    return (op for op in program.walk() if op.kind in SOFTMAXES)


def _rows_without_maximum(builder: Builder, softmax: Op) -> Value:
    x, axis = softmax.inputs["x"][0], softmax.attrs.get("axis", -1)
    shape = [-1] * len(x.shape or ())
    peaks = builder.value("ampify.max", str(x.dtype), shape)
    builder.call("max", peaks, x=x, axis=[axis], keepdim=True)
    is_finite = builder.call("isfinite", builder.value("ampify.finite", "bool", shape), x=peaks)
    return _sum(builder, builder.scale(builder.cast(is_finite, FP32), -1.0, bias=1.0))


def _sum(builder: Builder, value: Value) -> Value:
    total = builder.value("ampify.sum", _WIDE, [])
    return builder.call("sum", total, x=value, axis=[], keepdim=False, dtype=_WIDE)


def _add_to(builder: Builder, stored: Value, amount: Value) -> None:
    builder.call("assign", stored.again(), x=builder.call("add", x=stored, y=amount))
