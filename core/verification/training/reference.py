"""The original program, made to repeat one step of its conversion."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...checkpoint.parameter_files import fused_parts
from ...data.batches import Batch
from ...execution.session import Rows, Tensor
from ...ir.build import Builder
from ...ir.edit import Copier, empty_like
from ...ir.model import Program, Value
from ...partition.placement import Placement
from ...passes.lazy_adam import avoid_sparse_adam
from ...training.gradients import Gradient, dense, scaled
from ...training.job import Gradients, Step
from ...training.model_files import TrainingModel
from ...training.roles.standalone import StandaloneTrainer

_DROPOUT_RATES = ("p", "dropout", "dropout_prob", "dropout_probability")


def switch_off_dropout(program: Program) -> None:
    for op in program.walk():
        for name in _DROPOUT_RATES if "dropout" in op.kind else _DROPOUT_RATES[1:]:
            if op.inputs.pop(name, None) or isinstance(op.attrs.get(name), float):
                op.attrs[name] = 0.0


class Reference(StandaloneTrainer):
    """Returns the original's own gradients, but runs its update on those that it is given."""

    def __init__(self, model: TrainingModel, device: str, hashed: Sequence[Placement] = ()) -> None:
        avoid_sparse_adam(model.main)
        super().__init__(model, device, keeps_gradients=True, hashed=hashed)
        # It is given the hash tables as arrays, and a fused parameter through its parts.
        fused = fused_parts(filter(None, [model.startup]))
        self.stored = {n: v for n, v in self.model.main.persistables().items() if n not in fused}
        self._cuts: dict[tuple[str, ...], tuple[Program, list[Value], dict[str, Value]]] = {}

    def step_with(self, batch: Batch, gradients: Gradients) -> Step:
        """Where `gradients` lacks a parameter's, the original's own is applied."""
        names = tuple(n for n in self._gradients if n in gradients and self.model.graph.trains)
        if names not in self._cuts:
            own = {name: self._runnable.values[self._gradients[name]] for name in names}
            self._cuts[names] = _with_fed(self._runnable.program, own, self._fetch)
        program, fetch, fed = self._cuts[names]
        scale = self._gradient_scale()
        feeds: dict[str, Tensor] = {
            value.name: _in_form(scaled(gradients[name], scale), value, name in self.tables.tensors)
            for name, value in fed.items()
        }
        return self._step(program, fetch, {**batch, **feeds})


def _with_fed(
    program: Program, gradients: Mapping[str, Value], fetch: list[Value]
) -> tuple[Program, list[Value], dict[str, Value]]:
    """A copy in which the readers of each gradient read a feed. Also its `fetch`, and the feeds."""
    copier, copy = Copier(), empty_like(program)
    builder, wanted = Builder(program), set(gradients.values())
    builder.ops = copy.body.ops
    copy.inputs += map(copier.value, program.inputs)
    own: dict[Value, Value] = {}
    fed: dict[Value, Value] = {}
    for op in program.body.ops:
        copy.body.ops.append(copier.op(op))
        for value in filter(wanted.__contains__, op.results()):
            own[value], fed[value] = copier.values[value], value.like(builder.cell("ampify.fed"))
            # Through a copy, since a reader may rename or overwrite what it is given.
            copier.values[value] = builder.call("assign", x=fed[value])
            if not value.cell.persistable:
                copier.cells[value.cell] = copier.values[value].cell
    copy.inputs += fed.values()
    feeds = {name: fed[value] for name, value in gradients.items()}
    return copy, [own.get(value) or copier.values[value] for value in fetch], feeds


def _in_form(gradient: Gradient, value: Value, is_hashed: bool) -> Gradient:
    if value.form != "rows":
        has_shape = value.size and not is_hashed
        return dense(gradient).reshape(value.shape or ()) if has_shape else dense(gradient)
    if isinstance(gradient, Rows):
        return gradient
    rows = np.flatnonzero(gradient.any(axis=1))
    return Rows(rows, gradient[rows], len(gradient))
