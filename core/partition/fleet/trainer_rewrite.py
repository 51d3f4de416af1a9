"""Rewrites a training program so that it pulls rows and pushes gradients, and updates nothing."""

from collections import defaultdict
from collections.abc import Mapping

from ...analysis.graph import TrainingGraph
from ...ir.build import BACKWARD, FORWARD, Builder
from ...ir.dtypes import FP32
from ...ir.edit import drop_unread_inputs
from ...ir.model import ADDED_SCOPE, Op, Value
from ..embeddings import ROW_PLUMBING, Embedding
from .fleet_plan import FleetPlan
from .remote_lookups import LookupRewriter, RowGradient, concatenated, deduplicated, row_gradient
from .remote_ops import push_rows, send
from .server_rules import applied_gradient


class TrainerRewrite:
    """Call `cut`, then `push`. What the builder appends in between comes before the pushes."""

    def __init__(self, builder: Builder, graph: TrainingGraph, plan: FleetPlan) -> None:
        self._builder = builder
        self._graph = graph
        self._plan = plan
        self._parameters = {p.name: p for p in graph.parameters if p.optimizer}
        self._rows: dict[str, RowGradient] = {}

    def cut(self, embeddings: Mapping[str, Embedding], clipping_and_decay: list[Op]) -> None:
        """Keeps forward, backward and `clipping_and_decay`, without the sparse tables."""
        parts = self._cut_passes(embeddings)
        self._builder.role = BACKWARD
        adjusted = {value for op in clipping_and_decay for value in op.operands()}
        for name in (name for name in embeddings if name in self._parameters):
            parameter = self._parameters[name]
            gradient = concatenated(self._builder, parts[name])
            if parameter.gradient is not None and parameter.gradient in adjusted:
                _make_dense(parameter.gradient)
                ids = deduplicated(self._builder, gradient, parameter.gradient)
                gradient = RowGradient(ids, applied_gradient(parameter))
            self._rows[name] = gradient
        self._builder.ops.extend(map(_on_dense_rows, clipping_and_decay))

    def push(self, factor: Value | None, share: Value | None, extra: dict[str, Value]) -> None:
        """Sends every gradient times `factor`, a sparse one also times `share`, and `extra`."""
        builder = self._builder
        for table in (table for table in self._plan.sparse if table.name in self._rows):
            gradient = self._rows[table.name]
            rows = self._scaled(gradient.rows, factor, share)
            push_rows(builder, table.id, table.width, gradient.ids, rows)
        for table in self._plan.dense:
            gradients = [extra.get(name) or self._dense(name, factor) for name in table.tensors]
            send(builder, table.id, gradients)
        drop_unread_inputs(builder.program)

    def _cut_passes(self, embeddings: Mapping[str, Embedding]) -> dict[str, list[RowGradient]]:
        builder, update = self._builder, set(self._graph.update)
        tables = {table.name: table for table in self._plan.sparse}
        owner = {op: tables[n] for n, e in embeddings.items() for op in e.lookups + e.gradient_ops}
        ops = [op for op in builder.ops if op not in update]
        builder.ops.clear()
        lookups = LookupRewriter(builder)
        parts: dict[str, list[RowGradient]] = defaultdict(list)
        for op in ops:
            builder.role = FORWARD if op.kind == "embedding" else BACKWARD
            if op not in owner:
                builder.ops.append(op)
            elif op.kind == "embedding":
                lookups.replace(op, owner[op])
            elif op.kind == "embedding_grad":
                parts[owner[op].name].append(row_gradient(builder, op, owner[op]))
        return parts

    def _dense(self, name: str, factor: Value | None) -> Value:
        parameter = self._parameters[name]
        gradient = applied_gradient(parameter)
        if gradient.form == "rows":
            zeros = self._builder.full(0, FP32, parameter.value.shape or ())
            gradient = self._builder.call("add_n", inputs=[zeros, gradient])
        return self._scaled(gradient, factor)

    def _scaled(self, gradient: Value, *factors: Value | None) -> Value:
        for factor in filter(None, factors):
            gradient = self._builder.scale(gradient, factor)
        return gradient


def _make_dense(value: Value) -> None:
    value.form, value.shape = "dense", (-1, *(value.shape or ())[1:])


def _on_dense_rows(op: Op) -> Op:
    """The op, where a sparse gradient has become a matrix of distinct rows."""
    if any(value.form == "rows" for value in op.operands()):
        return op
    for value in (value for value in op.results() if value.form == "rows"):
        _make_dense(value)
    if op.kind not in ROW_PLUMBING:
        return op
    return Op("assign", "assign", op.inputs, op.outputs, {"op_role": BACKWARD}, ADDED_SCOPE)
