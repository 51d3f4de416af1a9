"""Program slices: the ops that some values are computed from, and nothing else."""

from collections.abc import Collection, Iterable, Sequence

from .dataflow import touched, written
from .edit import Copier, empty_like, remove_ops
from .model import Cell, Op, Program, Value


def needed_ops(ops: Sequence[Op], values: Iterable[Value], kept: Collection[Op] = ()) -> list[Op]:
    """Those of `ops`, in their order, that compute `values`, are `kept`, or feed a kept one."""
    live, roots, needed = set(values), set(kept), []
    # A branch or an array write may leave a cell as it was, so its earlier writers count too.
    partly_written: set[Cell] = set()
    for op in reversed(ops):
        made = written(op)
        if op in roots or any(value in live or value.cell in partly_written for value in made):
            needed.append(op)
            live.update(touched(op))
            partly_written.difference_update(value.cell for value in made)
            partly_written.update(v.cell for v in made if op.blocks or v.form == "array")
    return needed[::-1]


def sliced(
    program: Program, values: Sequence[Value], kept: Collection[Op] = ()
) -> tuple[Program, list[Value]]:
    """A new program of the needed ops and the inputs that they read, and its copies of `values`."""
    copier, part = Copier(), empty_like(program)
    part.body.ops += map(copier.op, needed_ops(program.body.ops, values, kept))
    copies = [copier.value(value) for value in values]
    part.inputs += [copier.values[value] for value in program.inputs if value in copier.values]
    return part, copies


def remove_makers(program: Program, values: Iterable[Value], kept: Iterable[Value]) -> None:
    """Removes the ops that compute `values`, but for those that the `kept` values need too."""
    ops = program.body.ops
    remove_ops(program, set(needed_ops(ops, values)).difference(needed_ops(ops, kept)))
