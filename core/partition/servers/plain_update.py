"""Brings an update into the form that can be cut: one op for one parameter, in one block."""

from dataclasses import replace

from ...analysis.graph import AFTER_MINIMIZE, is_training, step_counters
from ...analysis.op_roles import is_optimizer
from ...errors import InputError
from ...ir.build import OPTIMIZE, Builder, native_type
from ...ir.conventions import conventions
from ...ir.dataflow import touched, upstream, written
from ...ir.edit import feeds_as_inputs, remove_ops, rewire
from ...ir.model import Cell, Format, Op, Value
from ...passes.lowering import has_mixed_precision
from ...passes.pipeline import TrainingProgram
from ...passes.plain import plain_form
from ...passes.training_passes import RATES
from .update import unsound

_PLAIN = {"merged_adam": "adam", "merged_momentum": "momentum"}
_LISTS = ("regularization_method", "regularization_coeff")


def prepare(training: TrainingProgram) -> None:
    """What comes before any split for ampify's own servers."""
    training.run(plain_form, drop_feeds_and_fetches, unmerge_optimizers, detach_statistics)
    training.run(_refuse_unsplittable, *RATES, drop_monitors, move_counters)


def _refuse_unsplittable(training: TrainingProgram) -> None:
    path, program = training.path, training.main
    if not (is_training(program) and training.graph.optimizers):
        raise InputError(
            f"{path} has no optimizer that ampify knows, so servers would have nothing to run.",
            AFTER_MINIMIZE,
        )
    if training.graph.scaling or has_mixed_precision(program, training.graph):
        raise InputError(
            f"{path} has mixed precision or loss scaling already.",
            "Split the float32 original: --servers adds mixed precision in the same step.",
        )
    if not training.graph.seeds:
        raise unsound("its loss was not found")


def drop_feeds_and_fetches(training: TrainingProgram) -> None:
    """A split adds feeds, and chooses its own outputs."""
    feeds_as_inputs(training.main)
    remove_ops(training.main, [op for op in training.main.body.ops if op.kind == "fetch"])
    training.invalidate()


def unmerge_optimizers(training: TrainingProgram) -> None:
    """Their parameters may live on different servers."""
    builder = Builder(training.main)
    for block in training.main.blocks():
        with builder.rewriting(block) as ops:
            for op in block.ops:
                if op.kind in _PLAIN and op.inputs.get("param"):
                    builder.scope = op.scope
                    for position in range(len(op.inputs["param"])):
                        _add_part(builder, op, position)
                else:
                    ops.append(op)
    training.invalidate()


def _add_part(builder: Builder, op: Op, position: int) -> None:
    inputs, outputs = (
        {port: values[position % len(values)] for port, values in ports.items() if values}
        for ports in (op.inputs, op.outputs)
    )
    attrs = {n: v for n, v in op.attrs.items() if n not in (*_LISTS, "op_role_var", "struct_name")}
    attrs |= {name: op.attrs[name][position] for name in _LISTS if op.attrs.get(name)}
    builder.op(_PLAIN[op.kind], outputs, **attrs | inputs)


def detach_statistics(training: TrainingProgram) -> None:
    """The servers' copy of data_norm's sums is the one that counts, and only optimizers move it."""
    program = training.main
    stored = {value.cell: value for value in program.inputs if value.cell.persistable}
    results = (v for op in program.body.ops if op.kind == "data_norm_grad" for v in op.results())
    if sums := {value: stored[value.cell] for value in results if value.cell in stored}:
        rewire(program.body.ops, sums)
        training.invalidate()
        training.notes.append(
            "data_norm's sums are parameters on the servers, which the optimizer updates as it "
            "does on a CPU; what its GPU kernel adds to them in place is dropped"
        )


def drop_monitors(training: TrainingProgram) -> None:
    """What looks at the update's results only to show them, as a weight's norm, has no role."""
    program, graph = training.main, training.graph
    forward, update = set(graph.forward), set(graph.update)
    changed, monitors = set[Cell](), set[Op]()
    for op in program.body.ops:
        if op in forward and any(value.cell in changed for value in touched(op)):
            monitors.add(op)
        if op in update or op in monitors:
            changed.update(value.cell for value in written(op))
    lasting = {op for op in monitors if any(value.cell.persistable for value in written(op))}
    kept = (op for op in program.body.ops if op not in monitors or op in lasting)
    monitors -= lasting | upstream(value for op in kept for value in touched(op))
    remove_ops(program, monitors)
    training.graph = replace(graph, forward=[op for op in graph.forward if op not in monitors])


def move_counters(training: TrainingProgram) -> None:
    """On the servers, a counter stands still in a step that any trainer's overflow skips."""
    graph, counters = training.graph, set(step_counters(training.main, training.graph))
    update = counters.union(graph.update)
    training.graph = replace(
        graph,
        forward=[op for op in graph.forward if op not in counters],
        update=[op for op in training.main.body.ops if op in update],
    )


def inline_branches(training: TrainingProgram) -> dict[Op, Value]:
    """Gradient merge has all optimizers in one branch. Returns the condition of each op in it."""
    program, graph = training.main, training.graph
    conditions: dict[Op, Value] = {}
    update = set(graph.update)
    candidates = graph.update if conventions(program).declares_variables else []
    for branch in candidates:
        if branch.kind != "if" or not any(map(is_optimizer, branch.blocks[0].ops)):
            continue
        ops, position = branch.blocks[0].ops, program.body.ops.index(branch)
        program.body.ops[position : position + 1] = ops
        latest = _lift(ops, {value.cell for value in branch.results()}, program.format)
        rewire(program.body.ops, {value: latest[value.cell] for value in branch.results()})
        conditions |= dict.fromkeys(ops, branch.inputs["cond"][0])
    update.update(conditions)
    training.graph = replace(graph, update=[op for op in program.body.ops if op in update])
    return conditions


def _lift(ops: list[Op], outer: set[Cell], format: Format) -> dict[Cell, Value]:
    """Has the ops of a branch stand outside it, and returns what they leave in each cell."""
    latest: dict[Cell, Value] = {}
    for op in ops:
        op.attrs["op_role"] = OPTIMIZE
        latest.update((value.cell, value) for value in op.operands())
        out = op.output("out")
        if op.kind == "full" and out and out.cell.persistable and out.cell in latest:
            # A sum that is cleared by its own shape is cleared on a shard as well.
            op.kind, op.type = "full_like", native_type("full_like", format)
            op.inputs, op.source = {"x": [latest[out.cell]]}, None
            op.attrs = {name: op.attrs[name] for name in ("value", "dtype", "op_role")}
        latest.update((value.cell, value) for value in op.results())
    # A variable that the branch declared goes with its block.
    cells = {cell: Cell(cell.name) for cell in latest if not (cell.persistable or cell in outer)}
    for value in (value for op in ops for value in op.results()):
        value.cell = cells.get(value.cell, value.cell)
    return latest
