"""Any runtime on a CPU: weights are stored low, and every op computes in fp32."""

from collections.abc import Iterator

from ..errors import InputError
from ..ir.dtypes import BF16
from ..ir.model import STORED_SCOPE, Format, Op, Program
from ..options import ConvertOptions
from .target import Target


class Cpu(Target):
    name = "cpu"
    runtime = "any runtime on a CPU (smaller weights, computed in float32)"
    computes_low = False

    def missing_kernel(self, op: Op, format: Format, dtype: str) -> str | None:
        return None if op.scope == STORED_SCOPE else "CPU kernel"

    def refuse(self, program: Program, options: ConvertOptions) -> None:
        if options.no_params:
            cause = "--target cpu changes only how weights are stored, and --no-params writes none."
            raise InputError(cause, "Leave --no-params out.")
        if not options.keep_io_types:
            cause = "--target cpu computes in float32, so its feeds and outputs stay float32."
            raise InputError(cause, "Leave --no-keep-io-types out.")

    def warnings(self, program: Program) -> Iterator[str]:
        if any(value.dtype == BF16 for value in program.inputs):
            yield (
                "paddle2onnx 1.3.1 reads no bfloat16; float16 weights are as small, "
                "and eight times as exact"
            )
