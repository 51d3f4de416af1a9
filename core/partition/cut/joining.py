"""Puts the programs of the roles together again, as one trainer would run them."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.build import Builder
from ...ir.conventions import conventions
from ...ir.dataflow import touched
from ...ir.edit import Copier
from ...ir.model import Cell, Op, Program, Value
from ...ir.ports import is_gradient
from .cut_plan import CutPlan


class Joiner:
    """Inputs of one name are the same tensor. Other names are made distinct where they must be."""

    def __init__(self, programs: Sequence[Program]) -> None:
        first = programs[0]
        self._has_names = conventions(first).declares_variables
        # PIR numbers new values on from the highest in the source.
        sources = [program.source for program in programs if not self._has_names]
        source = max(sources, key=lambda own: own.last_id if own else 0, default=None)
        self.program = Program(first.format, source=source)
        self.builder = Builder(self.program)
        self.copiers = [Copier() for _ in programs]
        self._inputs: dict[str, Value] = {}

    def add_inputs(self, role: int, inputs: Sequence[Value]) -> None:
        copier = self.copiers[role]
        for value in inputs:
            if value.name not in self._inputs:
                self.builder.cell(value.name)
                self._inputs[value.name] = copier.value(value)
                self.program.inputs.append(copier.value(value))
            copy = copier.values[value] = self._inputs[value.name]
            copier.cells[value.cell] = copy.cell

    def add(self, role: int, op: Op) -> None:
        copier = self.copiers[role]
        for cell in (v.cell for v in op.results() if self._has_names and not v.cell.persistable):
            if cell not in copier.cells:
                copier.cells[cell] = Cell(self.builder.cell(cell.name).name, source=cell.source)
        self.program.body.ops.append(copier.op(op))


def side_by_side(programs: Sequence[Program]) -> Program:
    """Joins programs that hand each other nothing. The result has the outputs of them all."""
    joiner = Joiner(programs)
    for role, program in enumerate(programs):
        joiner.add_inputs(role, program.inputs)
    for role, program in enumerate(programs):
        for op in program.body.ops:
            joiner.add(role, op)
    return joiner.program


class JoinedParts(NamedTuple):
    program: Program
    # For each part, the copier that knows what became of its values.
    copiers: list[Copier]


def join_parts(plan: CutPlan, mains: Sequence[Program]) -> JoinedParts:
    """Raises ValueError if the parts wait for each other in a circle."""
    cut, joiner = plan.cut, Joiner(mains)
    crossing = {c.name for c in cut.crossings}
    sent: dict[Op, str] = {}
    for role, (part, main) in enumerate(zip(cut.parts, mains, strict=True)):
        joiner.add_inputs(role, [value for value in main.inputs if value.name not in crossing])
        fetches = sorted((op for op in main.body.ops if op.kind == "fetch"), key=_column)
        sent |= zip(reversed(fetches), reversed(cut.sent_by(part.name)), strict=False)
    queues = [deque(main.body.ops) for main in mains]
    arrived: dict[str, Value] = {}

    def advance(role: int, is_forward: bool) -> bool:
        """Copies the role's next ops, until one has to wait. Returns whether it copied any."""
        queue, copier, before = queues[role], joiner.copiers[role], len(queues[role])
        while queue and not (is_forward and is_gradient(queue[0])):
            fed = [v for v in touched(queue[0]) if v.producer is None and v.name in crossing]
            if any(value.name not in arrived for value in fed):
                break
            copier.values |= {value: arrived[value.name] for value in fed}
            if (op := queue.popleft()) in sent:
                arrived[sent[op]] = copier.value(op.operands()[0])
            elif op.kind != "fetch":
                joiner.add(role, op)
        return len(queue) < before

    # All forward ops go first, since scoring and export stop at the first gradient op.
    for is_forward in (True, False):
        while sum(advance(role, is_forward) for role in range(len(mains))):
            pass
    if any(queues):
        raise ValueError("its parts wait for each other")
    _add_outputs(plan, mains, joiner)
    order = {name: place for place, name in enumerate(cut.feeds)}
    joiner.program.inputs.sort(key=lambda value: order.get(value.name, len(order)))
    return JoinedParts(joiner.program, joiner.copiers)


def _column(fetch: Op) -> int:
    column = fetch.attrs.get("col")
    return column if isinstance(column, int) else 0


def _add_outputs(plan: CutPlan, mains: Sequence[Program], joiner: Joiner) -> None:
    """Those of an uncut trainer: the loss, the gradients and, with a loss scale, a flag."""
    losses: list[Value] = []
    gradients: dict[str, Value] = {}
    for part, main, copier in zip(plan.cut.parts, mains, joiner.copiers, strict=True):
        own = [copier.value(value) for _, value in main.fetches()]
        if part.has_loss:
            losses.append(own.pop(0))
        gradients |= zip(part.task.pushes, own, strict=False)
    outputs = losses + [gradients[name] for name in plan.tasks[0].pushes]
    if plan.loss_scale:
        outputs.append(joiner.builder.full(0, "bool"))
    for column, value in enumerate(outputs):
        joiner.builder.fetch(value, f"ampify.output.{column}")
