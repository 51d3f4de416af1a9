"""Takes back what an overflowing step changed outside its update, without a wait for the host."""

from collections.abc import Iterable

from ..ir.build import FORWARD, Builder
from ..ir.dataflow import written
from ..ir.dtypes import FP32
from ..ir.model import Op, Value


class Snapshot:
    """A copy of running statistics, which an overflow would leave infinite, and of counters."""

    def __init__(self, builder: Builder, passes: list[Op], counters: Iterable[Op] = ()) -> None:
        self.builder, body = builder, builder.program.body
        changes = {op: found for op in passes if (found := _statistics(op))}
        changes |= {op: written(op) for op in counters}
        stored = {v.cell: v for v in builder.program.inputs if _can_restore(v)}
        self.latest = {v.cell: v for found in changes.values() for v in found if v.cell in stored}
        # Batch norms are many, so that their vectors are copied as one.
        vectors = [stored[cell] for cell in self.latest if _is_vector(stored[cell])]
        others = [[stored[cell]] for cell in self.latest if not _is_vector(stored[cell])]
        with builder.in_role(FORWARD), builder.into([]) as saving:
            self.saved = [(group, self._joined(group)) for group in (vectors, *others) if group]
        if saving:
            position = next(n for n, op in enumerate(body.ops) if op in changes)
            body.ops[position:position] = saving

    def _joined(self, group: list[Value]) -> Value:
        if not group[1:]:
            return self.builder.call("assign", x=group[0])
        out = self.builder.value("ampify.statistics", FP32, (sum(v.size or 0 for v in group),))
        return self.builder.call("concat", out, x=group, axis=0)

    def restore_if(self, found: Value) -> None:
        for group, saved in self.saved:
            latest = [self.latest[value.cell] for value in group]
            if not group[1:]:
                select(self.builder, found, saved, latest[0], latest[0].again())
                continue
            chosen = select(self.builder, found, saved, self._joined(latest))
            results = {"out": [value.again() for value in group]}
            self.builder.op("split", results, x=chosen, sections=[v.size for v in group], axis=0)


def select(builder: Builder, flag: Value, x: Value, y: Value, out: Value | None = None) -> Value:
    """`x` if the one element of `flag` is true, and else `y`. Paddle's `where` cannot broadcast."""
    if x.shape != flag.shape:
        spread = builder.value("ampify.flags", "bool", x.shape or ())
        if x.shape:
            flag = builder.call("expand", spread, x=flag, shape=x.shape)
        else:
            flag = builder.call("any", spread, x=flag, axis=[0], keepdim=False)
    return builder.call("where", out or x.like(builder.cell(x.name)), condition=flag, x=x, y=y)


def _statistics(op: Op) -> list[Value]:
    if op.kind == "data_norm_grad":
        return [value for value in op.results() if value.cell.is_parameter]
    if "mean_out" not in op.outputs or op.attrs.get("is_test") or op.attrs.get("use_global_stats"):
        return []
    results = {value.cell: value for value in op.results()}
    read = (value for port in ("mean", "variance") for value in op.inputs.get(port, ()))
    return [results.get(value.cell, value) for value in read]


def _can_restore(value: Value) -> bool:
    is_number = value.form == "dense" and value.dtype in (FP32, "float64", "int32", "int64")
    return value.cell.persistable and is_number and bool(value.size)


def _is_vector(value: Value) -> bool:
    return value.dtype == FP32 and len(value.shape or ()) == 1
