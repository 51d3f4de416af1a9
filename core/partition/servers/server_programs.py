"""Copies the update's ops for the shards of one server."""

from collections.abc import Collection, Mapping
from itertools import groupby

from ...ir.build import OPTIMIZE, Builder
from ...ir.conventions import conventions
from ...ir.dataflow import touched, written
from ...ir.edit import Copier, empty_like
from ...ir.model import Op, Program, Value
from ...ir.slicing import needed_ops
from ...passes.lazy_adam import selected_rows
from ..embeddings import ROW_PLUMBING, open_height
from ..plan import gradient_feed, rows_feed
from .update import AnalysedUpdate, norm_ops

Shapes = Mapping[str, tuple[int, ...]]


def norm_name(position: int) -> str:
    return f"ampify.norm.{position}"


def update_program(like: Program, update: AnalysedUpdate, shapes: Shapes) -> Program:
    """Applies fed gradients to the parameters in `shapes`, which are stored in those shapes."""
    copier = _ShardCopier(like, update, shapes)
    for position, norm in enumerate(update.norms):
        copier.feed(norm, norm_name(position), norm.shape or ())
    makers = {norm.producer for norm in update.norms}
    for cond, run in groupby((op for op in update.ops if op not in makers), update.conditions.get):
        with copier.builder.into([]) as copies:
            copier.copy(list(run))
        if cond and copies:
            copier.builder.when(copier.value(cond), copies)
        else:
            copier.builder.ops += copies
    ops = copier.builder.ops
    return copier.finish([op for op in ops if any(v.cell.persistable for v in written(op))])


def norms_program(like: Program, update: AnalysedUpdate, shapes: Shapes) -> Program:
    """Returns this server's part of each norm, and changes nothing."""
    copier = _ShardCopier(like, update, shapes)
    copier.copy(norm_ops(update))
    builder, fetches = copier.builder, []
    for value in (v for op in builder.ops for v in op.results() if v.cell.persistable):
        value.cell = builder.cell(value.name)
    for position, norm in enumerate(update.norms):
        if update.owner[norm] in shapes:
            part = copier.values[norm]
            named = builder.call("assign", part.like(builder.cell(norm_name(position))), x=part)
            fetches.append(builder.fetch(named))
    return copier.finish(fetches)


def merge_program(
    like: Program, parameters: Mapping[str, Value], shapes: Shapes, tables: Collection[str]
) -> Program:
    """Adds the deltas of geo mode, which are fed as gradients are."""
    builder = Builder(empty_like(like), OPTIMIZE)
    for name, shape in shapes.items():
        dtype = str(parameters[name].dtype)
        stored = builder.input(name, dtype, shape, persistable=True)
        stored.cell.is_parameter = -1 not in shape
        if name in tables:
            rows = builder.input(rows_feed(name), "int64", [-1])
            delta = builder.input(gradient_feed(name), dtype, [-1, *shape[1:]])
            merged = builder.call("add", x=_gather(builder, stored, rows), y=delta)
            _scatter(builder, stored, rows, merged)
        else:
            delta = builder.input(gradient_feed(name), dtype, shape)
            builder.call("add", stored.again(), x=stored, y=delta)
    return builder.program


def _gather(builder: Builder, table: Value, rows: Value) -> Value:
    out = builder.value(f"{table.name}.rows", str(table.dtype), (-1, *(table.shape or ())[1:]))
    return builder.call("gather", out, x=table, index=rows, axis=0)


def _scatter(builder: Builder, table: Value, rows: Value, values: Value) -> Value:
    op = builder.op(
        "scatter", {"out": table.again()}, x=table, index=rows, updates=values, overwrite=True
    )
    op.type += conventions(builder.program).in_place  # or it would copy the whole table
    return op.results()[0]


class _ShardCopier(Copier):
    """Copies the update's ops into a new program, in which each parameter has its shard's shape."""

    def __init__(self, like: Program, update: AnalysedUpdate, shapes: Shapes) -> None:
        super().__init__()
        self.update, self.shapes = update, shapes
        self.builder = Builder(empty_like(like), OPTIMIZE)
        self.rows: dict[str, Value] = {}
        for name in shapes:
            if gradient := update.gradients.get(name):
                self.feed(gradient, gradient_feed(name), self._shape(gradient) or ())
                if gradient in update.compact:
                    self.rows[name] = self.builder.input(rows_feed(name), "int64", [-1])
        for name in update.stored():
            self.builder.cell(name)

    def feed(self, value: Value, name: str, shape: tuple[int, ...]) -> None:
        self.values[value] = self.builder.input(name, str(value.dtype), shape)

    def _shape(self, value: Value) -> tuple[int, ...] | None:
        name = self.update.owner.get(value)
        if name is None or value.shape != self.update.parameters[name].shape:
            return value.shape
        return (-1, *self.shapes[name][1:]) if value in self.update.compact else self.shapes[name]

    def value(self, value: Value) -> Value:
        if value not in self.values:
            copy = super().value(value)
            copy.shape = self._shape(value)
            if copy.shape != value.shape and -1 in (copy.shape or ()):
                open_height(copy)
                self.cells[value.cell] = copy.cell
            if value in self.update.owner and value.form != "none" and not value.cell.persistable:
                # One variable may hold a table's pushed rows first, and all its rows later.
                copy.cell, copy.form = self.builder.cell(f"{value.name}.shard"), "dense"
        return self.values[value]

    def copy(self, ops: list[Op]) -> None:
        for op in ops:
            name = self.update.op_owner.get(op)
            if name is None:
                self.builder.ops.append(self.op(op))
            elif name not in self.shapes:
                continue
            elif op.kind in ROW_PLUMBING:
                self.values[op.results()[0]] = self.value(op.operands()[0])
            elif op.kind == "adam" and op in self.update.by_row:
                self._lazy_adam(op, name)
            elif op in self.update.by_row:
                self._by_row(op, name)
            else:
                self._on_shard(op, name)

    def _lazy_adam(self, op: Op, name: str) -> None:
        """Only Paddle's sparse kernel will do: it corrects the moments' bias a step ahead."""
        copy = self.op(op)
        table, pushed = copy.inputs["param"][0], copy.inputs["grad"][0]
        copy.inputs["grad"] = [selected_rows(self.builder, table, self.rows[name], pushed)]
        self.builder.ops.append(copy)

    def _on_shard(self, op: Op, name: str) -> None:
        compact = self.update.compact
        given = [] if compact.intersection(op.results()) else op.operands()
        spread = {self.value(v): self._spread(v, name) for v in given if v in compact}
        copy = self.op(op)
        copy.replace_operands(lambda value: spread.get(value, value))
        self.builder.ops.append(copy)

    def _spread(self, value: Value, name: str) -> Value:
        """The pushed rows among zeros, as the whole shard."""
        if value.shape != self.update.parameters[name].shape:
            return self.value(value)
        if -1 in self.shapes[name]:
            table = self.value(self.update.parameters[name])
            zeros = self.builder.call("full_like", x=table, value=0.0, dtype=value.dtype)
        else:
            zeros = self.builder.full(0, str(value.dtype), self.shapes[name])
        return _scatter(self.builder, zeros, self.rows[name], self.value(value))

    def _by_row(self, op: Op, name: str) -> None:
        """Runs the optimizer on a copy of the pushed rows, and puts those back."""
        builder, rows, copy = self.builder, self.rows[name], self.op(op)
        whole = self.update.parameters[name].shape
        stored = {
            self.value(v): None for v in op.operands() if v.cell.persistable and v.shape == whole
        }
        gathered = {value.cell: (value, _gather(builder, value, rows)) for value in stored}
        copy.replace_operands(lambda v: gathered[v.cell][1] if v in stored else v)
        builder.ops.append(copy)
        for port, (result, *_) in [item for item in op.outputs.items() if item[1]]:
            if (cell := self.values[result].cell) in gathered:
                before, part = gathered[cell]
                copy.set_output(port, updated := part.again())
                self.values[result] = _scatter(builder, before, rows, updated)

    def finish(self, wanted: list[Op]) -> Program:
        """Drops what the `wanted` ops do not need, and declares the stored tensors."""
        ops, inputs = self.builder.ops, self.builder.program.inputs
        ops[:] = needed_ops(ops, [], kept=wanted)
        read = dict.fromkeys(value for op in ops for value in touched(op))
        stored = [value for value in read if value.producer is None and value.cell.persistable]
        inputs[:] = [value for value in inputs if value in read] + stored
        return self.builder.program
