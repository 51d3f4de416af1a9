"""What a split must equal: the original program on each trainer's batch, gradients averaged."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...analysis.graph import TrainingGraph
from ...data.batches import Batch
from ...execution.session import Rows, Session
from ...formats.tensors import Array
from ...ir.build import Builder
from ...ir.dataflow import touched, upstream, written
from ...ir.edit import Copier, empty_like
from ...ir.model import Op, Program, Value

_DROPOUT_RATES = ("p", "dropout", "dropout_prob", "dropout_probability")


def switch_off_dropout(program: Program) -> None:
    for op in program.walk():
        for name in _DROPOUT_RATES if "dropout" in op.kind else _DROPOUT_RATES[1:]:
            if op.inputs.pop(name, None) or isinstance(op.attrs.get(name), float):
                op.attrs[name] = 0.0


class Reference:
    """Runs the original's own ops, cut only between the backward pass and the update."""

    def __init__(self, program: Program, graph: TrainingGraph) -> None:
        self.session = Session()
        gradients = list({p.gradient: None for p in graph.parameters if p.gradient})
        update = set(graph.update)
        self._passes, copier = _part(program, [op for op in program.body.ops if op not in update])
        self._fetch = [copier.values[value] for value in (graph.seeds[0].loss, *gradients)]
        read = (value for op in graph.update for value in touched(op))
        needed = update | upstream(read, lambda op: set(gradients).isdisjoint(op.results()))
        ops = [op for op in program.body.ops if op in needed]
        self._update, copier = _part(program, ops, gradients)
        self._fed = [copier.values[gradient].name for gradient in gradients]
        self._changed = list(
            {v.name: None for op in ops for v in written(op) if v.cell.persistable}
        )
        _avoid_sparse_adam(self._update)

    def gradients(self, batch: Batch) -> tuple[float, list[Array | Rows]]:
        loss, *gradients = self.session.run(self._passes, batch, self._fetch)
        return float(np.mean(loss)), gradients

    def apply_mean(self, gradients: Sequence[list[Array | Rows]]) -> None:
        means = map(_mean, zip(*gradients, strict=True))
        self.session.run(self._update, dict(zip(self._fed, means, strict=True)), [])

    def apply_apart(self, gradients: Sequence[list[Array | Rows] | None]) -> None:
        """As geo mode does: each trainer updates a copy, unless it overflowed, then the mean."""
        before, ends = self.tensors(self._changed), []
        for own in gradients:
            self.session.update(before)
            if own is not None:
                self.apply_mean([own])
            ends.append(self.tensors(self._changed))
        for name, old in before.items():
            self.session.set(name, np.mean([end[name] for end in ends], axis=0).astype(old.dtype))

    def tensors(self, names: Sequence[str]) -> Mapping[str, Array]:
        return {name: self.session.get(name) for name in names}


def _part(program: Program, ops: list[Op], fed: Sequence[Value] = ()) -> tuple[Program, Copier]:
    copier, part = Copier(), empty_like(program)
    builder = Builder(part)
    for value in fed:
        copier.values[value] = given = value.like(builder.cell("ampify.mean"))
        copier.cells[value.cell] = given.cell
        part.inputs.append(given)
    part.body.ops += [copier.op(op) for op in ops if op.kind != "fetch"]
    part.inputs += [copier.values[value] for value in program.inputs if value in copier.values]
    return part, copier


def _avoid_sparse_adam(update: Program) -> None:
    """Unless lazy it is defined as dense Adam, and Paddle's CPU kernel is not repeatable."""
    builder = Builder(update)
    with builder.rewriting(update.body) as ops:
        for op in update.body.ops:
            rows = op.input("grad") if op.kind in ("adam", "adamw") else None
            if rows and rows.form == "rows" and not op.attrs.get("lazy_mode"):
                zeros = builder.full(0, str(rows.dtype), rows.shape or ())
                op.inputs["grad"] = [builder.call("add_n", inputs=[zeros, rows])]
            ops.append(op)


def _mean(terms: Sequence[Array | Rows]) -> Array | Rows:
    if sparse := [term for term in terms if isinstance(term, Rows)]:
        values = np.concatenate([term.values for term in sparse]) / len(terms)
        return Rows(np.concatenate([term.rows for term in sparse]), values, sparse[0].height)
    return np.asarray(sum(np.asarray(term) / len(terms) for term in terms))
