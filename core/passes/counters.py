"""`continuous_value_model` reads columns 0 and 1 of a row as the key's shows and clicks."""

from collections.abc import Mapping, Sequence

from ..ir.build import BACKWARD, Builder
from ..ir.dataflow import upstream
from ..ir.model import Op, Program

# Their result's first two columns are sums of their operand's.
_CARRIERS = frozenset(
    "add add_n assign cast lod_reset mean reshape sequence_pool squeeze sum unsqueeze".split()  # noqa: SIM905
)


def counter_path(op: Op) -> set[Op]:
    """The lookups whose counters a cvm op reads, and the ops between."""
    between = upstream(op.inputs["x"], lambda maker: maker.kind in _CARRIERS)
    read = (*op.inputs["x"], *(value for maker in between for value in maker.operands()))
    return between | {v.producer for v in read if v.producer and v.producer.kind == "embedding"}


def counter_ops(program: Program) -> list[Op]:
    return [op for op in program.body.ops if op.kind == "cvm" and op.input("x") and op.input("cvm")]


def counter_readers(program: Program, lookups: Mapping[str, Sequence[Op]]) -> dict[str, list[Op]]:
    """The cvm ops that read each table."""
    tables = {op: name for name, ops in lookups.items() for op in ops}
    found: dict[str, list[Op]] = {}
    for op in counter_ops(program):
        for name in {tables[maker] for maker in counter_path(op) if maker in tables}:
            found.setdefault(name, []).append(op)
    return found


def spare_counters(program: Program, lookups: Mapping[str, Sequence[Op]]) -> None:
    """Paddle's kernel gives the batch's shows and clicks as these tables' gradient, which would
    be clipped and applied. Makes it give zeros."""
    read = {op.inputs["x"][0] for ops in counter_readers(program, lookups).values() for op in ops}
    read |= {v for op in upstream(read, lambda op: op.kind == "cast") for v in op.operands()}
    builder = Builder(program, BACKWARD)
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            if op.kind == "cvm_grad" and op.input("x") in read:
                given = op.inputs["cvm"][0]
                zeros = builder.call("full_like", x=given, value=0.0, dtype=given.dtype)
                op.inputs["cvm"] = [zeros]
            ops.append(op)
