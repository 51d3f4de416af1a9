"""Puts loss scaling around a program's own update, so that an overflowing step changes nothing."""

from collections.abc import Iterable
from itertools import groupby

from ..ir.build import FORWARD, OPTIMIZE, Builder
from ..ir.dataflow import touched, upstream, with_blocks, written
from ..ir.dtypes import FP32
from ..ir.model import Cell, Op, Value
from .pipeline import TrainingProgram
from .scaling import any_of, create_scaler, divided, scale_seeds, unless, unscale, update_scale


def guard_update(training: TrainingProgram) -> None:
    """Works by phases: updates that must be applied before a later pass reads the parameters."""
    if not training.scales:
        return
    builder, graph, options = training.state.main, training.graph, training.options
    body, update, gradients = training.main.body, graph.update, graph.gradients
    scaler = create_scaler(training.state, options)
    scale_seeds(builder, graph.seeds, scaler.scale)
    statistics = Statistics(builder, graph.forward)
    phases = _phases(body.ops, set(update), set(graph.backward), set(gradients))
    phases = phases or {_empty_phase(body.ops, graph.backward): []}
    members = {op for phase in phases.values() for op in phase}
    due = _first_readers(phases, gradients)
    # A feed's gradient moves no weight, so its overflow skips no step.
    deciding = {p.gradient for p in graph.parameters} | {v for op in update for v in touched(op)}
    flags: list[Value] = []
    builder.role = OPTIMIZE
    with builder.rewriting(body) as ops:
        for position, op in enumerate(body.ops):
            if op in phases:
                later = body.ops[position + 1 :]
                others = divided(builder, [g for g in due[op] if g not in deciding], scaler.scale)
                checked, flag = unscale(
                    builder, filter(deciding.__contains__, due[op]), scaler.scale
                )
                rewire([*phases[op], *later], others | checked)
                flags = [any_of(builder, [*flags, flag])]
                if op is next(reversed(phases)):
                    update_scale(builder, scaler, flags[0], options)
                    statistics.restore_if(flags[0])
                _guard(builder, flags[0], phases[op], later)
            elif op not in members:
                ops.append(op)
    if len(phases) > 1:
        training.warnings.append(
            "a backward pass reads parameters that an earlier optimizer has updated, so an "
            "overflow in that pass cannot take the earlier update back"
        )


def rewire(ops: Iterable[Op], replaced: dict[Value, Value]) -> None:
    for op in with_blocks(ops):
        op.replace_operands(lambda value: replaced.get(value, value))


def _empty_phase(ops: list[Op], backward: list[Op]) -> Op:
    """Marks the place of the update that a program lacks: after its gradients and their casts."""
    end = ops.index(backward[-1]) + 1
    while end < len(ops) and ops[end].added:
        end += 1
    ops.insert(end, Op("depend", "depend"))
    return ops[end]


def _first_readers(phases: dict[Op, list[Op]], gradients: list[Value]) -> dict[Op, list[Value]]:
    """The gradients that each phase is the first to read. The last also gets the unread ones."""
    first = {v: end for end in reversed(phases) for op in phases[end] for v in touched(op)}
    due: dict[Op, list[Value]] = {end: [] for end in phases}
    for gradient in gradients:
        due[first.get(gradient) or next(reversed(phases))].append(gradient)
    return due


def _phases(
    ops: list[Op], updating: set[Op], backward: set[Op], gradients: set[Value]
) -> dict[Op, list[Op]]:
    """The ops of each phase, under the last of them. Updates wait for the end wherever they can."""
    last_read: dict[Cell, int] = {}
    last_written: dict[Cell, int] = {}
    for position, op in enumerate(ops):
        if op not in updating:
            last_read.update((value.cell, position) for value in touched(op))
            last_written.update((value.cell, position) for value in written(op))
    places = {op: position for position, op in enumerate(ops)}

    def cannot_wait(run: list[Op]) -> bool:
        end = places[run[-1]]
        return any(
            any(last_read.get(value.cell, -1) > end for value in written(op))
            or any(last_written.get(v.cell, -1) > end for v in (*touched(op), *written(op)))
            for op in run
        )

    phases: dict[Op, list[Op]] = {}
    waiting: list[Op] = []
    staged = (op for op in ops if op in updating or op in backward)
    for is_update, group in groupby(staged, updating.__contains__):
        run = list(group)
        reads_gradients = any(not gradients.isdisjoint(touched(op)) for op in run)
        if not (is_update and (waiting or reads_gradients)):
            continue
        waiting += run
        if cannot_wait(run):
            phases[run[-1]], waiting = waiting, []
    return phases | {waiting[-1]: waiting} if waiting else phases


def _stores(op: Op) -> bool:
    return op.kind != "fetch" and any(value.cell.persistable for value in written(op))


def _guard(builder: Builder, found: Value, phase: list[Op], later: list[Op]) -> None:
    """What changes no stored tensor, such as a gradient norm, stays outside to be fetched."""
    first = next((n for n, op in enumerate(phase) if _stores(op)), len(phase))
    fetches = [op for op in phase[first:] if op.kind == "fetch"]
    inside = {op: None for op in phase[first:] if op.kind != "fetch"}
    wanted = (value for op in (*fetches, *later) for value in touched(op))
    outside = upstream(wanted, lambda op: op in inside and not _stores(op))
    builder.ops += [*phase[:first], *(op for op in inside if op in outside)]
    if inside:
        unless(builder, found, [op for op in inside if op not in outside])
    builder.ops += fetches


class Statistics:
    """A copy of batch norm's running statistics, which the forward pass updates in place.

    An overflow in that pass would leave them infinite for good.
    """

    def __init__(self, builder: Builder, forward: list[Op]) -> None:
        self.builder = builder
        norms = [op for op in forward if _keeps_statistics(op)]
        ports = (value for op in norms for value in op.inputs["mean"] + op.inputs["variance"])
        self.tensors = [value for value in dict.fromkeys(ports) if _is_statistic(value)]
        self.sizes = [value.size or 0 for value in self.tensors]
        self.saved = builder.value("ampify.statistics", FP32, (sum(self.sizes),))
        if self.tensors:
            body = builder.program.body
            with builder.in_role(FORWARD), builder.into([]) as saving:
                builder.call("concat", self.saved, x=self.tensors, axis=0)
            position = body.ops.index(norms[0])
            body.ops[position:position] = saving

    def restore_if(self, found: Value) -> None:
        if self.tensors:
            with self.builder.into([]) as restoring:
                results = {"out": [value.again() for value in self.tensors]}
                self.builder.op("split", results, x=self.saved, sections=self.sizes, axis=0)
            self.builder.when(found, restoring)


def _keeps_statistics(op: Op) -> bool:
    is_frozen = op.attrs.get("is_test") or op.attrs.get("use_global_stats")
    has_ports = op.inputs.get("mean") and op.inputs.get("variance") and "mean_out" in op.outputs
    return bool(has_ports) and not is_frozen


def _is_statistic(value: Value) -> bool:
    is_vector = value.dtype == FP32 and len(value.shape or ()) == 1 and bool(value.size)
    return value.cell.persistable and value.producer is None and is_vector
