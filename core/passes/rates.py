"""The learning rates that a startup program fills in: reading, replacing and scheduling them."""

import math
from collections.abc import Mapping

from ..analysis.graph import TrainingGraph
from ..analysis.op_roles import constant, is_optimizer
from ..errors import InputError
from ..ir.build import LR_SCHEDULE
from ..ir.dataflow import touched, upstream
from ..ir.edit import rewire
from ..ir.model import Cell, Program, Value
from ..ir.ports import listed_numbers
from .pipeline import TrainingProgram
from .schedule import COUNTER, parse_schedule, recorded_schedule, scheduled_rate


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
    rates, number = training.graph.rates, training.update_options.learning_rate
    text = training.update_options.lr_schedule
    needs_base = text is None or parse_schedule(text).needs_base
    if number is None:
        refuse_zero_rate(rates if needs_base else [], training.numbers)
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


def add_schedule(training: TrainingProgram) -> None:
    """Makes every optimizer follow --lr-schedule."""
    text, graph = training.update_options.lr_schedule, training.graph
    if text is None:
        return
    if not (rates := _base_rates(graph)):
        cause = "--lr-schedule does not apply: no optimizer that ampify knows reads a rate."
        raise InputError(cause, "Leave the option out.")
    builder, program = training.state.main, training.main
    if COUNTER in program.persistables():
        if recorded_schedule([program], training.path.parent) == parse_schedule(text):
            return
        cause = f"--lr-schedule does not apply: {training.path} has another schedule already."
        raise InputError(cause, "Convert the original program.")
    counter = training.state.create(COUNTER, "int64", 0)
    updating = set(graph.update)
    replaced: dict[Value, Value] = {}
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            for rate in (v for v in touched(op) if op in updating and v in rates):
                if rate not in replaced:
                    replaced[rate] = scheduled_rate(builder, text, rate, counter)
            rewire([op] if op in updating else [], replaced)
            ops.append(op)
    with builder.in_role(LR_SCHEDULE), builder.into([]) as counting:
        builder.call("add", counter.again(), x=counter, y=builder.full(1, "int64"))
    last = [op for op in program.walk() if is_optimizer(op)][-1]
    next(block for block in program.blocks() if last in block.ops).insert_after({last: counting})
    training.invalidate()


def _base_rates(graph: TrainingGraph) -> set[Value]:
    """The stored rates where each stands alone, so that a parameter's own factor still applies."""
    read = {p.learning_rate for p in graph.parameters if p.learning_rate}
    stored, bases = set(graph.rates), set[Value]()
    for rate in read:
        sources = stored & {rate, *(value for op in upstream([rate]) for value in op.operands())}
        if len(sources) > 1:
            return read
        bases |= sources or {rate}
    return bases
