"""ONNX, by way of paddle2onnx."""

from collections.abc import Iterator

from ..ir.model import Format, Program
from .translating import Translating

# Before opset 15, a low batch norm cannot have fp32 statistics.
OPSET = 16
# Release 1 reads only ProgramDesc. Release 2 translates that to PIR, and fails on real models.
REQUIREMENTS: dict[Format, str] = {"desc": "paddle2onnx==1.3.1", "pir": "paddle2onnx>=2.1"}

_KINDS = frozenset(
    """argmax atan batch_norm conv3d einsum erf hardshrink hardtanh instance_norm log_softmax
    logsigmoid mish pixel_shuffle prelu selu sign softsign square tril tril_triu unbind
    """.split()  # noqa: SIM905
)
_FORMAT_KINDS: dict[Format, frozenset[str]] = {
    "desc": _KINDS | {"bicubic_interp", "bilinear_interp", "matmul_with_flatten", "softplus"},
    "pir": _KINDS,
}


class Onnx(Translating):
    name = "onnx"
    runtime = "paddle2onnx and ONNX Runtime"
    translation = "translation in paddle2onnx"

    def further_kinds(self, format: Format, dtype: str) -> frozenset[str]:
        return _FORMAT_KINDS[format]

    def notes(self, program: Program) -> Iterator[str]:
        yield f"export it with {REQUIREMENTS[program.format]} and --opset_version {OPSET}"
