"""Lowers the forward and backward passes of a training program, and leaves its update alone."""

from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from ..amp.plan import Context, Plan, Reason
from ..amp.planner import is_converted, make_plan
from ..analysis.graph import TrainingGraph
from ..analysis.op_roles import is_optimizer, op_role
from ..ir.conventions import conventions
from ..ir.dataflow import touched, upstream, with_blocks, written
from ..ir.dtypes import LOW
from ..ir.model import Cell, Op, Program, Value
from ..ir.ports import category, is_gradient
from ..options.convert import PrecisionOptions
from .casts import apply_plan
from .counters import counter_ops, counter_path

_UPDATE = Reason("update", "the update runs in float32")


def lower_passes(
    program: Program,
    graph: TrainingGraph,
    options: PrecisionOptions,
    *,
    peaks: Mapping[str, float],
    low_gradients: bool,
    low_parameters: bool,
    pinned: Collection[Value],
) -> Plan:
    """Rewrites `program` in place. The ops and values of `graph` keep their identity.

    By default the update finds all that it reads as it was. With `low_gradients`, a parameter's
    gradient that is produced low stays so, and with `low_parameters` a parameter that only low
    ops read does; the caller must then adapt the update's ops.
    """
    _read_latest(graph, program)
    # Stand-ins without ports keep the update from the planner, and the ops' numbers as they are.
    stand_ins = {Op("depend", "depend", scope=op.scope): op for op in graph.update}
    places = {op: stand_in for stand_in, op in stand_ins.items()}
    pinned = {*pinned, *_pinned(program, graph, low_gradients, low_parameters)}
    program.body.ops[:] = [places.get(op, op) for op in program.body.ops]
    backward = list(with_blocks(graph.backward))
    context = Context(
        peaks,
        stores_low=low_parameters,
        kept=dict(_kept(program, graph)),
        pinned=pinned,
        backward=backward,
        forward_of=graph.forward_of,
    )
    plan = make_plan(program, options, context)
    apply_plan(program, plan)
    _move_role_vars(program)
    program.body.ops[:] = [stand_ins.get(op, op) for op in program.body.ops]
    floats = filter(_computes_floats, with_blocks(graph.update))
    return replace(plan, reasons=plan.reasons | dict.fromkeys(floats, _UPDATE))


def has_mixed_precision(program: Program, graph: TrainingGraph) -> bool:
    """Whether ampify, or Paddle's own AMP, has lowered this program already."""
    is_low = any(value.dtype in LOW for value in program.values())
    has_masters = any(op.inputs.get("master_param") for op in graph.optimizers)
    return is_converted(program) or (is_low and (graph.scaling is not None or has_masters))


def _computes_floats(op: Op) -> bool:
    return not op.blocks and any(value.is_float for value in op.results())


def _read_latest(graph: TrainingGraph, program: Program) -> None:
    """PIR goes on naming a parameter's first value after an update in place, but a cast of that
    value would be stale."""
    updating = set(graph.update)
    latest: dict[Cell, Value] = {}
    for op in () if conventions(program).declares_variables else program.body.ops:
        if op in updating:
            latest.update((v.cell, v) for v in op.results() if v.cell.persistable)
        elif latest:
            op.replace_operands(lambda value: latest.get(value.cell, value))


def _pinned(
    program: Program, graph: TrainingGraph, low_gradients: bool, low_parameters: bool
) -> Iterator[Value]:
    passes = graph.forward + graph.backward
    yield from (seed.loss for seed in graph.seeds)
    dense = [p for p in graph.parameters if not p.is_sparse]
    free = {p.gradient for p in dense} if low_gradients else set()
    update = list(with_blocks(graph.update))
    outcomes = {value for op in update for value in op.results()}
    read_later = [value for op in passes for value in touched(op) if value in outcomes]
    yield from read_later
    if low_parameters:
        # A master weight can stand in for a parameter only where a known optimizer writes it.
        bound = {v.cell for op in update if not is_optimizer(op) for v in written(op)}
        bound.update(v.cell for op in graph.update if op.blocks for v in written(op))
        bound.update(value.cell for value in read_later)
        changing = bound | {p.value.cell for p in graph.parameters}
        lowerable = {p.value.cell for p in dense if p.optimizer} - bound
        for value in program.inputs:
            is_frozen = value.cell.is_parameter and value.cell not in changing
            if value.cell in lowerable or is_frozen:
                free.add(value)
            elif value.cell.persistable:
                yield value
    yield from (v for v in graph.gradients if v not in free)
    yield from (v for op in update for v in op.operands() if v not in free)


def _kept(program: Program, graph: TrainingGraph) -> Iterator[tuple[Op, Reason]]:
    if has_mixed_precision(program, graph) and not is_converted(program):
        reason = Reason("converted", "the program has mixed precision of its own")
        yield from ((op, reason) for op in program.walk())
        return
    reason = Reason("loss", "it computes the loss, whose scaled gradient needs float32")
    tail = upstream((seed.loss for seed in graph.seeds), _is_scalar)
    tail.update(op for seed in graph.seeds for op in (seed.op, seed.loss.producer) if op)
    yield from ((op, reason) for op in tail)

    reason = Reason("sparse", "its gradient holds only some rows, which are updated in float32")
    for op in graph.backward:
        if op.attrs.get("sparse") or any(value.form == "rows" for value in op.results()):
            yield op, reason
            if partner := graph.forward_of.get(op):
                yield partner, reason
    yield from ((op, reason) for op in graph.forward if op.attrs.get("sparse"))

    reason = Reason("sparse", "it carries a table's counts of shows and clicks")
    yield from ((op, reason) for reader in counter_ops(program) for op in counter_path(reader))

    if any(op.blocks for op in graph.backward):
        # A block's gradient finds the tensors of each turn by their names.
        reason = Reason("backward-control-flow", "it lies in a loop or branch with a gradient")
        owners = (op for op in graph.forward + graph.backward if op.blocks)
        yield from ((op, reason) for op in with_blocks(owners))

    reason = Reason("unpaired", "the forward op of a gradient op of its kind was not found")
    lost = {op.kind for op in graph.backward if is_gradient(op) and op not in graph.forward_of}
    paired = set(graph.forward_of.values())
    for op in graph.forward:
        if f"{op.kind}_grad" in lost and op not in paired and category(op):
            yield op, reason


def _is_scalar(op: Op) -> bool:
    return any(value.size == 1 and value.is_float for value in op.results())


def _move_role_vars(program: Program) -> None:
    """`op_role_var` marks the op after which a gradient is ready: now perhaps a cast."""
    for op in program.body.ops:
        source, out = op.input("x"), op.output("out")
        maker = source.producer if source and op.added and op.kind == "cast" else None
        names = maker.attrs.get("op_role_var") if maker and op_role(maker) else None
        if maker and out and names:
            pairs = list(zip(names[::2], names[1::2], strict=False))
            if moved := [name for pair in pairs if pair[1] == out.name for name in pair]:
                op.attrs["op_role_var"] = tuple(moved)
                staying = (name for pair in pairs if pair[1] != out.name for name in pair)
                maker.attrs["op_role_var"] = tuple(staying)
