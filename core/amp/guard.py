"""Puts loss scaling around a program's own update, so that an overflowing step changes nothing."""

from collections.abc import Callable, Iterable
from itertools import groupby

from ..ir.build import FORWARD, OPTIMIZE, Builder
from ..ir.dataflow import upstream
from ..ir.dtypes import FP32
from ..ir.model import Cell, Op, Value
from ..options import ConvertOptions
from ..training.anatomy import Anatomy
from ..training.stages import touched, with_blocks, written
from .scaling import Scaler, any_of, divided, scale_seeds, unless, unscale, update_scale


def add_loss_scaling(
    builder: Builder,
    anatomy: Anatomy,
    update: list[Op],
    gradients: list[Value],
    scaler: Scaler,
    options: ConvertOptions,
) -> int:
    """`update` and `gradients` are as master weights left them. Returns the number of phases.

    A phase is an update that must be applied before a later pass reads the parameters.
    """
    body = builder.program.body
    scale_seeds(builder, anatomy.seeds, scaler.scale)
    statistics = Statistics(builder, anatomy.forward)
    updating = set(update)
    phases = _phases(body.ops, updating, set(anatomy.backward), set(gradients))
    if not phases:
        last = Op("depend", "depend")
        fetches = (n for n, op in enumerate(body.ops) if op.kind == "fetch")
        body.ops.insert(
            max(next(fetches, len(body.ops)), _end_of(anatomy.backward, body.ops)), last
        )
        phases = {last: []}
    members = {op for phase in phases.values() for op in phase}
    deciding = {p.gradient for p in anatomy.parameters} | {v for op in update for v in touched(op)}
    pending, flags = dict.fromkeys(gradients), list[Value]()
    builder.role = OPTIMIZE
    with builder.into([]) as ops:
        for position, op in enumerate(body.ops):
            if op not in phases:
                if op not in members:
                    ops.append(op)
                continue
            phase, is_last = phases[op], op is next(reversed(phases))
            read = {value for member in phase for value in touched(member)}
            due = [gradient for gradient in pending if is_last or gradient in read]
            pending = {
                gradient: None for gradient in pending if not is_last and gradient not in read
            }
            # A feed's gradient moves no weight, so its overflow skips no step.
            unscaled = divided(builder, [g for g in due if g not in deciding], scaler.scale)
            checked, flag = unscale(builder, [g for g in due if g in deciding], scaler.scale)
            flags = [any_of(builder, [*flags, flag])]
            later = body.ops[position + 1 :]
            rewire([*phase, *later], unscaled | checked)
            if is_last:
                update_scale(builder, scaler, flags[0], options)
                statistics.restore_if(flags[0])
            _guard(builder, flags[0], phase, later)
    body.ops[:] = ops
    return len(phases)


def rewire(ops: Iterable[Op], replaced: dict[Value, Value]) -> None:
    for op in with_blocks(ops):
        op.replace_operands(lambda value: replaced.get(value, value))


def _end_of(backward: list[Op], ops: list[Op]) -> int:
    """The place after the backward pass, and after the casts that finish its gradients."""
    end = ops.index(backward[-1]) + 1
    while end < len(ops) and ops[end].added:
        end += 1
    return end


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
        if not is_update or not (waiting or _any_reads(run, gradients.__contains__)):
            continue
        waiting += run
        if cannot_wait(run):
            phases[run[-1]], waiting = waiting, []
    return phases | {waiting[-1]: waiting} if waiting else phases


def _any_reads(ops: list[Op], is_wanted: Callable[[Value], bool]) -> bool:
    return any(is_wanted(value) for op in ops for value in touched(op))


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
            body, role = builder.program.body, builder.role
            builder.role = FORWARD
            with builder.into([]) as saving:
                builder.call("concat", self.saved, x=self.tensors, axis=0)
            position = body.ops.index(norms[0])
            body.ops[position:position], builder.role = saving, role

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
