"""Reading and replacing the learning rates that a startup program fills in."""

import math
from collections.abc import Mapping

from ..analysis.op_roles import constant
from ..errors import InputError
from ..ir.model import Cell, Program, Value
from ..ir.ports import listed_numbers
from .pipeline import TrainingProgram


def last_values(startup: Program) -> dict[str, Value]:
    """What the program leaves in each tensor that it stores, by name."""
    return {v.name: v for op in startup.body.ops for v in op.results() if v.cell.persistable}


def filled_numbers(startup: Program) -> dict[str, float]:
    """The number in each stored tensor that the program fills with one."""
    fills = {name: v.producer for name, v in last_values(startup).items() if v.producer}
    numbers = {name: constant(op, "value") for name, op in fills.items() if op.kind == "full"}
    return {name: number for name, number in numbers.items() if number is not None}


def assigned_peaks(startup: Program) -> dict[str, float]:
    """The largest finite magnitude in each stored tensor whose numbers the program lists."""
    peaks = {}
    for name, value in last_values(startup).items():
        if (op := value.producer) and op.kind == "assign_value" and value.is_float:
            peaks[name] = max(map(abs, filter(math.isfinite, listed_numbers(op))), default=0.0)
    return peaks


def refuse_zero_rate(rates: list[Value], saved: Mapping[str, float]) -> None:
    for rate in rates:
        if saved.get(rate.name) == 0:
            raise InputError(
                f"the saved learning rate {rate.name} is 0, so the program would learn nothing. "
                "Paddle saves that for Noam decay and warm-up, and drops the schedule.",
                "Give the base rate with --learning-rate, and the schedule with --lr-schedule.",
            )


def set_learning_rate(training: TrainingProgram) -> None:
    rates, number = training.graph.rates, training.options.learning_rate
    if number is None:
        refuse_zero_rate(rates, training.numbers)
        return
    if len(rates) > 1:
        training.warnings.append(f"--learning-rate replaced all {len(rates)} rates")
    if not rates:
        raise InputError(
            "--learning-rate does not apply: no optimizer in this program reads a stored rate.",
            "Leave the option out.",
        )
    startup, started = training.state.startup, last_values(training.startup)
    for rate in rates:
        old = started.get(rate.name)
        fill = old.producer if old else None
        if fill is None or fill.kind != "full" or fill.operands():
            startup.full(number, out=old.again() if old else rate.like(Cell(rate.name, True)))
        elif constant(fill, "value") != number:
            fill.attrs["value"] = number
