"""Any runtime on a CPU: weights are stored low, and every op computes in fp32."""

from collections.abc import Iterator

from ..ir.dtypes import BF16
from ..ir.model import STORED_SCOPE, Format, Op, Program
from .target import Target


class Cpu(Target):
    name = "cpu"
    runtime = "any runtime on a CPU (smaller weights, computed in float32)"
    computes_low = False

    def missing_kernel(self, op: Op, format: Format, dtype: str) -> str | None:
        return None if op.scope == STORED_SCOPE else "CPU kernel"

    def warnings(self, program: Program) -> Iterator[str]:
        if any(value.dtype == BF16 for value in program.inputs):
            yield (
                "paddle2onnx 1.3.1 reads no bfloat16; float16 weights are as small, "
                "and eight times as exact"
            )
