"""New stored tensors: declared in a main program, and filled by its startup program."""

from ..ir.build import Builder
from ..ir.model import Cell, Program, Value


class State:
    """`initial` holds each new tensor with the number that fills it."""

    def __init__(self, main: Builder, startup: Program) -> None:
        self.main = main
        self.startup = Builder(startup)
        self.initial: dict[Value, float] = {}

    def declare(self, stem: str, dtype: str, shape: tuple[int, ...]) -> tuple[Value, Value]:
        """The tensor in the main program, and a value for the startup program to produce."""
        while True:
            name = self.main.cell(stem).name
            started = self.startup.value(name, dtype, shape, persistable=True)
            if started.name == name:
                break
        value = started.like(Cell(name, persistable=True))
        self.main.program.inputs.append(value)
        return value, started

    def create(self, stem: str, dtype: str, number: float, shape: tuple[int, ...] = (1,)) -> Value:
        """A stored tensor that one number fills."""
        value, started = self.declare(stem, dtype, shape)
        self.startup.full(number, out=started)
        self.initial[value] = number
        return value


def constants(program: Program) -> set[str]:
    """The stored tensors that the program does not change."""
    changed = {value.name for op in program.walk() for value in op.results()}
    return program.persistables().keys() - changed


def stored_inputs(program: Program) -> list[Value]:
    """The stored tensors that must have a value before the program runs."""
    read = {value for op in program.walk() for value in op.operands()}
    return [value for value in program.inputs if value.cell.persistable and value in read]
