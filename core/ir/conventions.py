"""What a format can and cannot say, as the layers above the readers and writers need it."""

from typing import NamedTuple

from .model import Format, Program


class Conventions(NamedTuple):
    title: str
    suffix: str
    # Ops and callers find a tensor by its variable, which is declared once and with one dtype.
    declares_variables: bool
    # Whether the name scope of paddle.static.amp.fp16_guard survives saving.
    saves_guards: bool
    # Whether an elementwise op can align its second operand with any axis of the first.
    broadcasts_from_axis: bool
    # What ends the type of an op that overwrites its operand.
    in_place: str
    runs_on_fleet: bool
    read_by_openvino: bool
    # Whether an op states its `op_role`, and a cast the dtype that it reads.
    annotates_ops: bool
    # Whether a sparse embedding's gradient is saved as SelectedRows, and not as a whole table.
    saves_sparse_gradients: bool


CONVENTIONS: dict[Format, Conventions] = {
    "desc": Conventions(
        "ProgramDesc",
        ".pdmodel",
        declares_variables=True,
        saves_guards=True,
        broadcasts_from_axis=True,
        in_place="",
        runs_on_fleet=True,
        read_by_openvino=True,
        annotates_ops=True,
        saves_sparse_gradients=True,
    ),
    "pir": Conventions(
        "PIR",
        ".json",
        declares_variables=False,
        saves_guards=False,
        broadcasts_from_axis=False,
        in_place="_",
        runs_on_fleet=False,
        read_by_openvino=False,
        annotates_ops=False,
        saves_sparse_gradients=False,
    ),
}


def conventions(program: Program) -> Conventions:
    return CONVENTIONS[program.format]
