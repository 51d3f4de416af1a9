"""Looks at every float tensor of a running program, in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np

from ...data.feeds import Feeds, feed_shapes
from ...execution.executor import ExecutorRunner, Variant
from ...formats.tensors import Array
from ...ir.build import Builder
from ...ir.dataflow import readers
from ...ir.dtypes import FP32
from ...ir.model import Op, Program, Value
from ...ir.ports import MAIN_PORTS
from .measures import sample

# Up to about this many elements in all, the sizes of a run's tensors are estimated, not measured.
_FEW_ELEMENTS = 2**30
_MOST_UNCUT = 2**27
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


class Observer:
    """Tensors of the top block are fetched whole. Those in loops and branches cannot be, so added
    ops append a summary of each to a trace, once a turn.

    It is a `Runner`, so one run gives the outputs and the `sights`.
    """

    def __init__(self, runner: ExecutorRunner) -> None:
        self._runner, self._variant = runner, Variant(runner)
        top = {None, *runner.program.body.ops}
        watched = {value: self._variant.value(value) for value in watched_values(runner.program)}
        self._outer = {v: copy for v, copy in watched.items() if v.producer in top}
        inner = {copy: v for v, copy in watched.items() if v not in self._outer}
        self._traces = {inner[c]: name for c, name in _add_traces(self._variant, inner).items()}
        self._outputs = [self._variant.value(value) for _, value in runner.program.fetches()]
        self.sights: dict[Value, Sight] = {}
        self._sizes: dict[Value, int] = {}
        self._sized_for = -1.0

    def observe(self, feeds: Feeds) -> dict[Value, Sight]:
        self.run(feeds)
        return self.sights

    def run(self, feeds: Feeds) -> list[Array]:
        session, watched = self._runner.session, dict.fromkeys(self._outer.values())
        self._find_sizes(feeds)
        session.update(dict.fromkeys(self._traces.values(), np.zeros(1, np.float32)))
        seen, outputs = {}, {}
        for copy, array in self._variant.run(feeds, [*watched, *self._outputs], self._sizes):
            if copy in watched:
                seen[copy] = _sight(array)
            if copy in self._outputs:
                outputs[copy] = array
        self.sights = {value: seen[copy] for value, copy in self._outer.items()}
        for value, name in self._traces.items():
            if len(turns := session.get(name)[1:]):
                self.sights[value] = _traced_sight(turns.reshape(-1, 3 + _SAMPLE_A_TURN))
        return [outputs[copy] for copy in self._outputs]

    def _find_sizes(self, feeds: Feeds) -> None:
        """They say where to cut the program, so that few tensors are held at once."""
        shapes = feed_shapes(feeds).values()
        fed = sum(map(math.prod, shapes))
        if fed <= self._sized_for:
            return
        self._sized_for = 1.5 * fed
        longest = max((dim for shape in shapes for dim in shape), default=1)
        sizes = [_estimated_size(value, fed, longest) for value in self._outer]
        if sum(sizes) > _FEW_ELEMENTS:
            sizes = self._measure(feeds)
        if sum(sizes) > _MOST_UNCUT:
            self._runner.session.forget(self._variant.program)
            self._sizes = dict(zip(self._outer.values(), sizes, strict=True))

    def _measure(self, feeds: Feeds) -> list[int]:
        variant = Variant(self._runner)
        builder, after, shapes = variant.builder, dict[Op | None, list[Op]](), []
        for value in map(variant.value, self._outer):
            with builder.into(after.setdefault(value.producer, [])):
                shape = builder.value("ampify.shape", "int32", [len(value.shape or ())])
                shapes.append(builder.call("shape", shape, input=value))
        variant.program.body.insert_after(after)
        found = dict(variant.run(feeds, shapes))
        return [math.prod(found[shape].tolist()) for shape in shapes]


def _estimated_size(value: Value, fed: int, longest: int) -> int:
    """Takes each unknown dimension for a feed's `longest`, and together for all that is `fed`."""
    shape = value.shape or (-1,)
    unknown = sum(dim < 0 for dim in shape)
    known = math.prod(dim for dim in shape if dim >= 0)
    return known * max(int(longest**unknown), fed) if unknown else known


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


def _add_traces(variant: Variant, values: dict[Value, Value]) -> dict[Value, str]:
    """Returns the name of the stored tensor that gathers each value's summaries."""
    builder, names = variant.builder, {}
    after: dict[Op | None, list[Op]] = {}
    for value in values:
        trace = builder.input("ampify.trace", FP32, [-1], persistable=True)
        with builder.into(after.setdefault(value.producer, [])):
            longer = builder.call("concat", x=[trace, *_summary(builder, value)], axis=0)
            builder.call("assign", trace.again(), x=longer)
        names[value] = trace.name
    for block in variant.program.blocks()[1:]:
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
