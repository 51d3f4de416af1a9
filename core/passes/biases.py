"""Spares a CPU the broadcasts of a layer's bias, which Paddle works through number by number.

Its gradient op walks down the columns, and takes a third as long as the layer's matmul.
"""

from collections import Counter

from ..ir.build import BACKWARD, Builder
from ..ir.dataflow import readers
from ..ir.dtypes import FP32
from ..ir.edit import remove_ops, rewire
from ..ir.model import Op, Program, Value


def fuse_biases(program: Program) -> None:
    counts = Counter(value.cell for value in program.values())
    # An op that reads one of these may be moved, since nothing overwrites them.
    steady = {value for value in program.values() if counts[value.cell] == 1}
    _sum_gradients(program, steady)
    _add_within_matmuls(program, steady)


def _adds_bias(op: Op, steady: set[Value]) -> bool:
    x, bias = op.input("x"), op.input("y")
    if not (x and bias and x.shape and bias.size and x.dtype == bias.dtype == FP32):
        return False
    is_last = op.attrs.get("axis", -1) in (-1, len(x.shape) - 1) and x.shape[-1:] == bias.shape
    is_plain = len(x.shape) > 1 and not any(v.lod_level for v in op.operands())
    return is_last and is_plain and steady.issuperset((x, *op.results()))


def _sum_gradients(program: Program, steady: set[Value]) -> None:
    builder, same = Builder(program, BACKWARD), dict[Value, Value]()
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            is_stored = any(value.cell.persistable for value in op.results())
            if op.kind != "add_grad" or is_stored or not _adds_bias(op, steady):
                ops.append(op)
                continue
            given, of_x, of_bias = op.inputs["out_grad"][0], *map(op.output, ("x_grad", "y_grad"))
            if of_x:
                same[of_x] = same.get(given, given)
            if of_bias and of_bias.form == "dense":
                axes = list(range(len(op.inputs["x"][0].shape or ()) - 1))
                builder.call("sum", of_bias, x=given, axis=axes, keepdim=False)
    rewire(program.body.ops, same)


def _add_within_matmuls(program: Program, steady: set[Value]) -> None:
    builder, read_by, fused = Builder(program), readers(program), []
    top = set(program.body.ops)
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            maker = op.inputs["x"][0].producer if op.kind == "add" and op.input("x") else None
            is_layer = maker in top and _adds_bias(op, steady)
            if not (maker and is_layer and _is_plain_product(maker)):
                ops.append(op)
                continue
            (x,), (weight,), (product,) = maker.inputs["x"], maker.inputs["y"], maker.results()
            can_move = steady.issuperset((x, weight)) or ops[-1] is maker
            if read_by[product] != [op] or not can_move:
                ops.append(op)
                continue
            rank, bias = len(x.shape or ()), op.inputs["y"][0]
            builder.call(
                "fc", *op.results(), input=x, w=weight, bias=bias, in_num_col_dims=rank - 1
            )
            fused.append(maker)
    remove_ops(program, fused)


def _is_plain_product(op: Op) -> bool:
    x, weight = op.input("x"), op.input("y")
    if op.kind != "matmul" or not (x and weight):
        return False
    is_matrix = weight.size and len(weight.shape or ()) == 2 <= len(x.shape or ())
    return bool(is_matrix) and not (op.attrs.get("transpose_x") or op.attrs.get("transpose_y"))
