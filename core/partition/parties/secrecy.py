"""Takes out of a party's programs every name that is another party's."""

from dataclasses import replace

from ...errors import InputError
from ...ir.build import Builder
from ...ir.conventions import conventions
from ...ir.model import Program
from ..cut.cut_split import CutSplit
from ..cut.cutter import Cutter

# The first pairs parameters with gradients, and the second quotes the model's source.
_TELLING = ("op_role_var", "op_callstack")


def forget_others(split: CutSplit, cutter: Cutter) -> None:
    """PIR names only feeds and stored tensors, which the cut has shared out already."""
    if not conventions(cutter.sides[0].program).declares_variables:
        return
    for part, side in zip(split.plan.cut.parts, cutter.sides, strict=True):
        received = (c for c in split.plan.cut.crossings if c.target == part.name)
        _rename(side.program, {_stem(c.tensor): c.name for c in received if not c.is_gradient})
        for file in split.plan.files(part.name):
            _strip(split.programs[file])


def _stem(name: str) -> str:
    return name.removesuffix(".f16").removesuffix(".bf16")


def _rename(program: Program, foreign: dict[str, str]) -> None:
    """A tensor's gradients and casts are named after it."""
    builder = Builder(program)
    for cell in {value.cell: None for value in program.values() if not value.cell.persistable}:
        for name, neutral in foreign.items():
            if cell.name == name or cell.name.startswith((f"{name}@", f"{name}.")):
                cell.name = builder.cell(neutral + cell.name.removeprefix(name)).name
                break


def _strip(program: Program) -> None:
    if any(op.blocks and op.type.endswith("_grad") for op in program.walk()):
        raise InputError(
            "a loop or branch has a gradient, which needs the variables of every party declared.",
            "Save the program as one without such a loop, or convert it without --party.",
        )
    # The source declares every variable of the whole program.
    program.source = None
    for op in program.walk():
        if op.source:
            op.source = replace(op.source, attrs=dict.fromkeys(_TELLING) | op.source.attrs)
        op.attrs = {name: held for name, held in op.attrs.items() if name not in _TELLING}
