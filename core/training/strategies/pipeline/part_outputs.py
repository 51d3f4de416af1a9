"""What each column of a part's program is for, in training and in an evaluation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ....ir.build import Builder
from ....ir.dataflow import touched, upstream
from ....ir.edit import Copier, remove_ops
from ....ir.model import Op, Program, Value
from ....partition.cut.cut_plan import Cut, Part
from ....partition.cut.cut_split import CutSplit
from ....partition.parties.party_split import PartySplit
from ....passes.pruning import forward_pass
from .turns import fetch_ops


@dataclass
class OutputColumns:
    """Each output's column, by what it is."""

    loss: int | None
    pushes: dict[str, int]
    sends: dict[str, int]
    # By their place among the scores and labels.
    watched: dict[int, int] = field(default_factory=dict)
    # Those that an evaluation needs.
    evaluated: set[int] = field(default_factory=set)


def with_watched(split: CutSplit, watched: Sequence[Value]) -> list[tuple[Program, OutputColumns]]:
    """A copy of each part's main program, which also returns its own of the joined program's
    `watched` values."""
    cut, mains = split.plan.cut, split.mains_of_parts()
    copiers = [Copier() for _ in mains]
    programs = [copier.program(main) for copier, main in zip(copiers, mains, strict=True)]
    columns = [_columns_of(cut, part) for part in cut.parts]
    crossing = {c.name for c in cut.crossings}
    homes = {
        joined: (role, own)
        for role, copier in enumerate(split.joined.copiers)
        for own, joined in copier.values.items()
        if own.producer or own.name not in crossing
    }
    for place, (role, own) in enumerate(map(homes.__getitem__, watched)):
        fetch = Builder(programs[role]).fetch(copiers[role].values[own], f"ampify.watched.{place}")
        columns[role].watched[place] = fetch.attrs["col"]
    _mark_evaluated(programs, columns)
    return list(zip(programs, columns, strict=True))


def own_watched(split: PartySplit, watched: Sequence[Value]) -> tuple[Program, OutputColumns]:
    """The same for a party that knows only its own part. It evaluates all that it sends forward."""
    cut, copier = split.plan.cut, Copier()
    program = copier.program(split.mains()[0])
    columns = _columns_of(cut, split.plan.part)
    homes = {joined: own for own, joined in split.joined.copiers[0].values.items()}
    for place, value in enumerate(watched):
        fetch = Builder(program).fetch(copier.values[homes[value]], f"ampify.watched.{place}")
        columns.watched[place] = fetch.attrs["col"]
    forward = {c.name for c in cut.crossings if not c.is_gradient}
    columns.evaluated = {column for name, column in columns.sends.items() if name in forward}
    columns.evaluated.update(columns.watched.values())
    if columns.loss is not None:
        columns.evaluated.add(columns.loss)
    return program, columns


def _columns_of(cut: Cut, part: Part) -> OutputColumns:
    pushes = {name: n for n, name in enumerate(part.task.pushes, part.has_loss)}
    sends = enumerate(cut.sent_by(part.name), part.has_loss + len(pushes))
    return OutputColumns(0 if part.has_loss else None, pushes, {name: c for c, name in sends})


def _mark_evaluated(programs: Sequence[Program], columns: Sequence[OutputColumns]) -> None:
    senders = {n: (role, c) for role, own in enumerate(columns) for n, c in own.sends.items()}
    pending = [(role, c) for role, own in enumerate(columns) for c in own.watched.values()]
    pending += [(role, own.loss) for role, own in enumerate(columns) if own.loss is not None]
    while pending:
        role, column = pending.pop()
        if column not in columns[role].evaluated:
            columns[role].evaluated.add(column)
            value = programs[role].fetches()[column][1]
            read = {value, *(v for op in upstream([value]) for v in touched(op))}
            pending += [senders[v.name] for v in read if not v.producer and v.name in senders]


def scoring_pass(main: Program, columns: Collection[int]) -> Program:
    """The forward pass of those outputs, in rising order, each fetched as soon as it is made."""
    outputs = main.fetches()
    program = forward_pass(main, [outputs[column][1] for column in sorted(columns)])
    remove_ops(program, fetches := fetch_ops(program))
    behind: dict[Op | None, list[Op]] = defaultdict(list)
    top = {None, *program.body.ops}
    for op in fetches:
        maker = op.operands()[0].producer
        behind[maker if maker in top else program.body.ops[-1]].append(op)
    program.body.insert_after(behind)
    return program
