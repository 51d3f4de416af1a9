"""Stores weights low, and widens each one by a cast before the first op that reads it."""

from ..amp.plan import Plan
from ..formats.desc.low_weights import READERS
from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dataflow import touched, with_blocks
from ..ir.dtypes import FP32
from ..ir.model import STORED_SCOPE, Program, Value


def widen_weights(program: Program, plan: Plan) -> None:
    """No cast lies in a loop or a branch, so that a runtime folds each one as it loads."""
    builder = Builder(program, scope=plan.target.scope)
    wide: dict[Value, Value] = {}
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            for weight in touched(op):
                if weight in plan.low_values and weight not in wide:
                    weight.dtype = plan.dtype
                    wide[weight] = _widened(builder, weight)
            for inner in with_blocks([op]):
                inner.replace_operands(lambda value: wide.get(value, value))
            ops.append(op)


def _widened(builder: Builder, weight: Value) -> Value:
    wide = weight.like(builder.cell(f"{weight.name}.f32"), FP32)
    if conventions(builder.program).declares_variables:
        stored = weight.like(builder.cell(f"{weight.name}.stored"))
        builder.op(READERS[str(weight.dtype)], {"out": stored}, x=weight).scope = STORED_SCOPE
        weight = stored
    return builder.cast(weight, FP32, out=wide)
