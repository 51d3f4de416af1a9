"""Gives a sparse table the lazy Adam that its program asks for.

PIR saves `sparse=True` on the lookup and `lazy_mode=True` on the optimizer, but between them a
gradient as large as the table, on which Adam moves every row. This pass makes that gradient
SelectedRows, as ProgramDesc has it.
"""

from collections.abc import Mapping

from ..analysis.graph import Parameter
from ..formats.pir.write import type_for_operands
from ..ir.build import BACKWARD, OPTIMIZE, Builder, native_type
from ..ir.conventions import conventions
from ..ir.dataflow import readers, upstream
from ..ir.model import Op, Program, Value
from .pipeline import TrainingProgram

Readers = Mapping[Value, list[Op]]


def make_adam_lazy(training: TrainingProgram) -> None:
    """Under weight decay a gradient has every row, and the update stays dense in both formats."""
    program = training.main
    if conventions(program).saves_sparse_gradients:
        return
    read_by = readers(program)
    for parameter in training.graph.parameters:
        if not _asks_for_lazy(parameter, read_by):
            continue
        lookups, clipping = _gradient_ops(parameter), _clipping(parameter)
        if not lookups or clipping is None:
            continue
        ops = [*lookups, *clipping]
        others = {reader for op in ops for reader in read_by[op.results()[0]]}
        norms = others - {*ops, parameter.optimizer}
        if all(op.kind == "squared_l2_norm" for op in norms):
            # A split's trainers sum the rows with the dense kernel, which spares the padding.
            _keep_rows(program, ops, norms, masks_padding=not training.is_split)
            training.invalidate()


def _asks_for_lazy(parameter: Parameter, read_by: Readers) -> bool:
    op = parameter.optimizer
    if not (op and op.kind == "adam" and op.attrs.get("lazy_mode")) or parameter.is_sparse:
        return False
    lookups = [reader for reader in read_by[parameter.value] if reader.kind == "embedding"]
    return bool(lookups) and all(lookup.attrs.get("sparse") for lookup in lookups)


def _gradient_ops(parameter: Parameter) -> list[Op]:
    """The lookups' gradient ops and their sums. None of them, if anything else adds to it."""
    if parameter.gradient is None:
        return []
    sums = upstream([parameter.gradient], lambda op: op.kind == "add_n")
    terms = [parameter.gradient, *(value for op in sums for value in op.operands())]
    makers = list(dict.fromkeys(value.producer for value in terms))
    found = [op for op in makers if op and op.kind in ("add_n", "embedding_grad")]
    return found if len(found) == len(makers) else []


def _clipping(parameter: Parameter) -> list[Op] | None:
    """The ops between the gradient and its optimizer, if each only scales it."""
    assert parameter.optimizer
    value, ops = parameter.optimizer.inputs["grad"][0], []
    while value is not parameter.gradient:
        op = value.producer
        if op is None or not _only_scales(op):
            return None
        ops.append(op)
        value = op.inputs["x"][0]
    return ops


def _only_scales(op: Op) -> bool:
    if op.kind == "multiply":
        return op.inputs["y"][0].size == 1
    return op.kind == "clip_by_norm" or (op.kind == "scale" and not op.attrs.get("bias"))


def _keep_rows(program: Program, ops: list[Op], norms: set[Op], masks_padding: bool) -> None:
    builder, changed = Builder(program), set(ops)
    with builder.rewriting(program.body) as rewritten:
        for op in program.body.ops:
            if op in changed:
                op.results()[0].form = "rows"
            if op in changed and op.kind == "embedding_grad":
                op.kind = "embedding_sparse_grad"
                op.type = native_type(op.kind, program.format)
                if masks_padding and op.attrs.get("padding_idx", -1) >= 0:
                    _mask_padding(builder, op)
            elif op in norms:
                op.inputs["x"] = [_distinct_rows(builder, op.inputs["x"][0])]
            op.type = type_for_operands(op)
            op.type = type_for_operands(op)
            rewritten.append(op)


def _mask_padding(builder: Builder, op: Op) -> None:
    """Paddle's sparse kernel, unlike its dense one, would give the padding row a gradient."""
    ids, gradient = op.inputs["x"][0], op.inputs["out_grad"][0]
    shape = ids.shape or ()
    with builder.in_role(BACKWARD):
        padding = builder.full(op.attrs["padding_idx"], str(ids.dtype))
        is_kept = builder.value("ampify.unpadded", "bool", shape)
        builder.call("not_equal", is_kept, x=ids, y=padding)
        mask = builder.value("ampify.mask", str(gradient.dtype), (*shape, 1))
        kept = builder.cast(is_kept, str(gradient.dtype))
        builder.call("unsqueeze", mask, x=kept, axis=[len(shape)])
        op.inputs["out_grad"] = [builder.call("multiply", x=gradient, y=mask)]


def _distinct_rows(builder: Builder, gradient: Value) -> Value:
    """A matrix with the gradient's norm: a row that the batch read twice is there once, summed."""
    with builder.in_role(OPTIMIZE):
        merged = builder.call("merge_selected_rows", x=gradient)
        # Declared with the table's shape, as ProgramDesc does, by which a split knows its norm.
        rows = builder.value("ampify.rows", str(gradient.dtype), gradient.shape or ())
        return builder.call("get_tensor_from_selected_rows", rows, x=merged)


def avoid_sparse_adam(program: Program) -> None:
    """Gives Adam that is not lazy a dense gradient, on which it is defined.

    Paddle's CPU kernel for a sparse one gives other weights, and is not repeatable.
    """
    builder = Builder(program)
    for block in program.blocks():
        with builder.rewriting(block) as ops:
            for op in block.ops:
                rows = op.input("grad") if op.kind in ("adam", "adamw") else None
                if rows and rows.form == "rows" and not op.attrs.get("lazy_mode"):
                    zeros = builder.call(
                        "full_like", x=op.inputs["param"][0], value=0.0, dtype=rows.dtype
                    )
                    op.inputs["grad"] = [builder.call("add_n", inputs=[zeros, rows])]
                ops.append(op)


def selected_rows(builder: Builder, table: Value, rows: Value, values: Value) -> Value:
    """The sparse gradient that has `values` in those rows, made by a lookup's gradient op."""
    sparse = Value(builder.cell(f"{table.name}.sparse"), values.dtype, table.shape, "rows")
    has_flag = conventions(builder.program).saves_sparse_gradients
    builder.op(
        "embedding_grad" if has_flag else "embedding_sparse_grad",
        {"weight_grad": sparse},
        x=rows,
        weight=table,
        out_grad=values,
        padding_idx=-1,
        **({"sparse": True} if has_flag else {}),
    )
    return sparse
