"""OpenVINO on a CPU, which runs each op in the precision that the file gives it."""

from collections.abc import Iterator

from ..ir.conventions import conventions
from ..ir.dtypes import FP16
from ..ir.model import Format, Program
from .translating import Translating

_KINDS = frozenset({"assign", "bicubic_interp", "bilinear_interp", "group_norm", "softplus"})
_FLOAT16_KINDS = _KINDS | {"full", "full_like"}


class OpenVino(Translating):
    name = "openvino"
    runtime = "OpenVINO on a CPU"
    translation = "translation in OpenVINO"

    def further_kinds(self, format: Format, dtype: str) -> frozenset[str]:
        kinds = _FLOAT16_KINDS if dtype == FP16 else _KINDS
        # PIR arrives through ampify's ONNX exporter, whose swish has no float32 constant.
        return kinds | {"swish"} if format == "pir" else kinds

    def folds_batch_norm(self, format: Format, dtype: str) -> bool:
        """A low batch norm would need its statistics low too, so one that is left stays fp32."""
        return True

    def exported_file(self, program: Program) -> str | None:
        return None if conventions(program).read_by_openvino else "model.xml"

    def notes(self, program: Program) -> Iterator[str]:
        yield "set INFERENCE_PRECISION_HINT to f32, so that this file decides each op's precision"
        if any(value.dtype == FP16 for value in program.values()):
            yield "on x86 OpenVINO computes float16 ops in float32; for speed, use --dtype bfloat16"
        else:
            yield "bfloat16 is faster only on a CPU that has AVX-512 BF16 or AMX"
