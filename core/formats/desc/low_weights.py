"""Low weights that a ProgramDesc declares as fp32.

If any weight is declared low, the Predictor on a CPU drops all of its passes, and oneDNN with them.
Every loader takes a weight's dtype from the weight file, as it must for PaddleSlim's int8 ones. So
such a weight is declared fp32, and its only reader hands it on under its true dtype. A cast cannot
be that reader, since the new IR picks its kernel by the declaration. In ampify's IR the weight has
its true dtype.
"""

from collections.abc import Iterator

from ...ir.dtypes import BF16, FP16
from ...ir.model import STORED_SCOPE, Program, Value

# paddle2onnx 2 writes `assign` as adding a float32 zero, and `share_data` has no bfloat16 kernel.
READERS = {FP16: "share_data", BF16: "assign"}


def stored_weights(program: Program) -> Iterator[tuple[Value, Value]]:
    """Each such weight, with the copy that is declared truly."""
    for op in program.body.ops:
        if op.scope == STORED_SCOPE:
            weight, copy = op.input("x"), op.output("out")
            if weight and copy and weight.cell.persistable:
                yield weight, copy
