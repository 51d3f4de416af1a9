"""Puts loss scaling around a program's own update, so that an overflowing step changes nothing."""

from itertools import groupby

from ..analysis.graph import step_counters
from ..analysis.op_roles import OUTPUT_KINDS
from ..ir.build import OPTIMIZE, Builder
from ..ir.dataflow import touched, upstream, written
from ..ir.edit import rewire
from ..ir.model import Cell, Op, Value
from .pipeline import TrainingProgram
from .scaling import any_of, create_scaler, divided, scale_seeds, unless, unscale, update_scale
from .snapshot import Snapshot


def guard_update(training: TrainingProgram) -> None:
    """Works by phases: updates that must be applied before a later pass reads the parameters."""
    if not training.scales:
        return
    builder, graph, options = training.state.main, training.graph, training.scaling
    body, update, gradients = training.main.body, graph.update, graph.gradients
    scaler = create_scaler(training.state, options)
    scale_seeds(builder, graph, scaler.scale)
    phases = _phases(body.ops, set(update), set(graph.backward), set(gradients))
    phases = phases or {_empty_phase(body.ops, graph.backward): []}
    members = {op for phase in phases.values() for op in phase}
    _defer_readers(body.ops, phases)
    # A count of steps that stands before the passes is not in any phase.
    counters = [*step_counters(training.main, graph), *(op for op in update if op not in members)]
    snapshot = Snapshot(builder, graph.forward + graph.backward, counters)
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
                    snapshot.restore_if(flags[0])
                _guard(builder, flags[0], phases[op], later)
            elif op not in members:
                ops.append(op)
    if len(phases) > 1:
        training.warnings.append(
            "a backward pass reads parameters that an earlier optimizer has updated, so an "
            "overflow in that pass cannot take the earlier update back"
        )


def _defer_readers(ops: list[Op], phases: dict[Op, list[Op]]) -> None:
    """A phase runs where its last op stood, so what reads its results meanwhile must follow it."""
    for end, phase in phases.items():
        start, stop, own = ops.index(next(iter(phase), end)), ops.index(end) + 1, set(phase)
        changed: set[Cell] = set()
        readers: dict[Op, None] = {}
        for op in ops[start:stop]:
            if op not in own and any(value.cell in changed for value in touched(op)):
                readers[op] = None
            if op in own or op in readers:
                changed.update(value.cell for value in written(op))
        ops[start:stop] = [*(op for op in ops[start:stop] if op not in readers), *readers]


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
    return op.kind not in OUTPUT_KINDS and any(value.cell.persistable for value in written(op))


def _guard(builder: Builder, found: Value, phase: list[Op], later: list[Op]) -> None:
    """What changes no stored tensor, such as a gradient norm, stays outside to be fetched."""
    first = next((n for n, op in enumerate(phase) if _stores(op)), len(phase))
    outputs = [op for op in phase[first:] if op.kind in OUTPUT_KINDS]
    rest = {op: None for op in phase[first:] if op.kind not in OUTPUT_KINDS}
    wanted = [value for op in (*outputs, *later) for value in touched(op)]
    early = upstream(wanted, lambda op: op in rest and not _stores(op))
    for op in rest:
        if any(v.producer in rest and v.producer not in early for v in touched(op)):
            early.discard(op)
    needed = upstream((v for op in filter(_stores, rest) for v in touched(op)), rest.__contains__)
    late = upstream(wanted, lambda op: op in rest and not (op in needed or _stores(op))) - early
    inside = {op: None for op in rest if op not in early and op not in late}
    builder.ops += [*phase[:first], *(op for op in rest if op in early)]
    # What the update computes on its way between two stored tensors is zero in a skipped step.
    for value in dict.fromkeys((*wanted, *(v for op in rest if op in late for v in touched(op)))):
        if value.producer in inside and not value.cell.persistable and value.size:
            builder.full(0, out=value.again())
    if inside:
        unless(builder, found, list(inside))
    builder.ops += [*(op for op in rest if op in late), *outputs]
