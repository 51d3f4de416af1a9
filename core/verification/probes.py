"""Looks at every float tensor of a running program, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..data.feeds import Feeds, feed_shapes
from ..execution.emulation import MAIN_PORTS
from ..execution.executor import ExecutorRunner
from ..formats.tensors import Array
from ..ir.build import Builder
from ..ir.dataflow import readers
from ..ir.dtypes import FP32
from ..ir.edit import Copier
from ..ir.model import Op, Program, Value
from .measures import sample

# Where a run's tensors are more than this, the program runs again for each share of them.
_ELEMENTS_A_RUN = 2**26
_SAMPLE = 4096
_SAMPLE_A_TURN = 64
_FP32_MAX = float(np.finfo(np.float32).max)
# These only hand a tensor on, and exported branches hand on some that are unset.
_HANDS_ON = frozenset({"assign", "fetch", "select_input", "select_output", "share_data"})


@dataclass(frozen=True)
class Range:
    """Finite magnitudes above zero, over one run or several."""

    largest: float = 0.0
    smallest: float = math.inf
    # The largest in the run where that was least.
    lowest_peak: float = math.inf

    def __or__(self, other: "Range") -> "Range":
        return Range(
            max(self.largest, other.largest),
            min(self.smallest, other.smallest),
            min(self.lowest_peak, other.lowest_peak),
        )


@dataclass(frozen=True)
class Sight:
    """What one run showed of a tensor. The arrays have a row for each time that it was made."""

    range: Range
    has_nan: Array
    has_infinity: Array
    samples: Array


def watched_values(program: Program) -> list[Value]:
    read_by = readers(program)
    made = [
        value
        for op in program.walk()
        if not op.blocks and op.kind not in _HANDS_ON
        for port, values in op.outputs.items()
        for value in values
        if port in MAIN_PORTS or (read_by[value] and port != "xshape")
    ]
    values = dict.fromkeys((*program.feeds(), *made))
    return [value for value in values if value.is_float and value.form == "dense"]


class Tripwire:
    """Tells whether any tensor holds a NaN or an infinity, for one added sum each."""

    def __init__(self, runner: ExecutorRunner) -> None:
        self._runner, copier = runner, Copier()
        self._probed = copier.program(runner.runnable)
        builder = Builder(self._probed)
        self._total = builder.input("ampify.total", FP32, [1], persistable=True)
        watched = {copier.values[runner.value(v)] for v in watched_values(runner.program)}
        for block in self._probed.blocks():
            after: dict[Op | None, list[Op]] = {}
            sums: list[Value] = []
            for value in (v for op in block.ops for v in op.results() if v in watched):
                with builder.into(after.setdefault(value.producer, [])):
                    total = builder.value("ampify.sum", FP32, [])
                    whole = {"axis": [], "keepdim": False, "dtype": FP32}
                    sums.append(builder.call("sum", total, x=value, **whole))
            if sums:
                with builder.into(next(reversed(after.values()))):
                    total = builder.call("add", x=self._total, y=builder.call("add_n", inputs=sums))
                    builder.call("assign", self._total.again(), x=total)
            block.insert_after(after)

    def trips(self, feeds: Feeds) -> bool:
        self._runner.session.set(self._total.name, np.zeros(1, np.float32))
        self._runner.run(feeds, self._probed, [])
        return not np.isfinite(self._runner.session.get(self._total.name)).all()


class Observer:
    """Tensors of the top block are fetched whole. Those in loops and branches cannot be, so added
    ops append a summary of each to a trace, once a turn."""

    def __init__(self, runner: ExecutorRunner) -> None:
        self._runner, copier = runner, Copier()
        self._probed = copier.program(runner.runnable)
        top = {None, *runner.program.body.ops}
        watched = {v: copier.values[runner.value(v)] for v in watched_values(runner.program)}
        self._outer = {v: copy for v, copy in watched.items() if v.producer in top}
        inner = {copy: v for v, copy in watched.items() if v not in self._outer}
        self._traces = {inner[c]: name for c, name in _add_traces(self._probed, inner).items()}
        self._shares: list[list[Value]] = []
        self._planned_for = -1.0

    def observe(self, feeds: Feeds) -> dict[Value, Sight]:
        session, sights = self._runner.session, dict[Value, Sight]()
        size = sum(map(math.prod, feed_shapes(feeds).values()))
        if size > self._planned_for:
            session.forget(self._probed)
            self._shares, self._planned_for = list(self._share_out(feeds)), 1.5 * size
        for share in self._shares:
            fetch = [self._outer[value] for value in share]
            sights.update(
                zip(share, map(_sight, self._run(feeds, self._probed, fetch)), strict=True)
            )
        for value, name in self._traces.items():
            if len(turns := session.get(name)[1:]):
                sights[value] = _traced_sight(turns.reshape(-1, 3 + _SAMPLE_A_TURN))
        return sights

    def _run(self, feeds: Feeds, program: Program, fetch: list[Value]) -> list[Array]:
        self._runner.session.update(dict.fromkeys(self._traces.values(), np.zeros(1, np.float32)))
        return self._runner.run(feeds, program, fetch)

    def _share_out(self, feeds: Feeds) -> Iterator[list[Value]]:
        share: list[Value] = []
        total = 0
        for value, size in zip(self._outer, self._sizes(feeds), strict=True):
            if share and total + size > _ELEMENTS_A_RUN:
                yield share
                share, total = [], 0
            share.append(value)
            total += size
        yield share

    def _sizes(self, feeds: Feeds) -> list[int]:
        copier = Copier()
        program = copier.program(self._runner.runnable)
        builder, values = Builder(program), [self._runner.value(v) for v in self._outer]
        after: dict[Op | None, list[Op]] = {}
        shapes = []
        for value in (copier.values[v] for v in values):
            with builder.into(after.setdefault(value.producer, [])):
                shape = builder.value("ampify.shape", "int32", [len(value.shape or ())])
                shapes.append(builder.call("shape", shape, input=value))
        program.body.insert_after(after)
        sizes = [math.prod(shape.tolist()) for shape in self._run(feeds, program, shapes)]
        self._runner.session.forget(program)
        return sizes


def _sight(array: Array) -> Sight:
    array = array if array.dtype.itemsize > 2 else array.astype(np.float32)
    sizes = np.abs(np.ravel(array))
    largest = float(sizes.max(initial=0))
    has_nan, has_infinity = math.isnan(largest), False
    if not math.isfinite(largest):
        has_infinity = bool(np.isinf(sizes).any())
        sizes = sizes[np.isfinite(sizes)]
        largest = float(sizes.max(initial=0))
    # Magnitudes sort as their bits do, and one less than zero's bits is the largest of all.
    bits = sizes.view(f"u{sizes.itemsize}")
    smallest = float(sizes[np.argmin(bits - 1)]) if largest else math.inf
    found = Range(largest, smallest, largest or math.inf)
    return Sight(found, np.array([has_nan]), np.array([has_infinity]), sample(array, _SAMPLE)[None])


def _traced_sight(turns: Array) -> Sight:
    totals, largest, smallest = turns[:, :3].T
    peak = float(largest[np.isfinite(largest)].max(initial=0))
    least = float(smallest[smallest < _FP32_MAX].min(initial=math.inf))
    found = Range(peak, least, peak or math.inf)
    return Sight(found, np.isnan(totals), np.isinf(largest), turns[:, 3:])


def _add_traces(program: Program, values: dict[Value, Value]) -> dict[Value, str]:
    """Returns the name of the stored tensor that gathers each value's summaries."""
    builder, names = Builder(program), {}
    after: dict[Op | None, list[Op]] = {}
    for value in values:
        trace = builder.input("ampify.trace", FP32, [-1], persistable=True)
        with builder.into(after.setdefault(value.producer, [])):
            longer = builder.call("concat", x=[trace, *_summary(builder, value)], axis=0)
            builder.call("assign", trace.again(), x=longer)
        names[value] = trace.name
    for block in program.blocks()[1:]:
        block.insert_after(after)
    return names


def _summary(builder: Builder, value: Value) -> list[Value]:
    """The sum, largest and smallest of the magnitudes, and the first elements."""

    def vector(kind: str, length: int = -1, /, **arguments: object) -> Value:
        return builder.call(kind, builder.value(f"ampify.{kind}", FP32, [length]), **arguments)

    wide = value if value.dtype == FP32 else builder.cast(value, FP32)
    # The padding fills a short tensor's sample, and spares the reductions an empty one.
    padding = builder.full(0, shape=[_SAMPLE_A_TURN])
    padded = vector("concat", x=[vector("reshape", x=wide, shape=[-1]), padding], axis=0)
    sizes = vector("abs", x=padded)
    zeros = builder.scale(vector("sign", x=sizes), -_FP32_MAX, bias=_FP32_MAX)
    whole = {"axis": [0], "keepdim": True}
    ends = {"starts": [0], "ends": [_SAMPLE_A_TURN], "infer_flags": [1], "decrease_axis": []}
    return [
        vector("sum", 1, x=sizes, dtype=FP32, **whole),
        vector("max", 1, x=sizes, **whole),
        vector("min", 1, x=vector("add", x=sizes, y=zeros), **whole),
        vector("slice", _SAMPLE_A_TURN, input=padded, axes=[0], **ends),
    ]
