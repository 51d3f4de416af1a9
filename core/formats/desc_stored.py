"""Low weights that a ProgramDesc declares as fp32.

If any weight is declared low, the Predictor on a CPU drops all of its passes, and oneDNN with them.
Every loader takes a weight's dtype from the weight file, as it must for PaddleSlim's int8 ones. So
such a weight is declared fp32, and its only reader is an `assign` whose result has the true dtype:
`assign` has one kernel for all dtypes, whereas the new IR picks a cast's by the declaration.
In the IR the weight has its true dtype.
"""

from collections.abc import Iterator

from ..ir.model import STORED_SCOPE, Program, Value


def stored_weights(program: Program) -> Iterator[tuple[Value, Value]]:
    """Each such weight, with the copy that is declared truly."""
    for op in program.body.ops:
        if op.kind == "assign" and op.scope == STORED_SCOPE:
            weight, copy = op.input("x"), op.output("out")
            if weight and copy and weight.cell.persistable:
                yield weight, copy
