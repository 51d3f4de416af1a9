"""ONNX. The program is written too, and paddle2onnx can still export it."""

from ..ir.model import Format, Program
from .translating import Translating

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
    runtime = "ONNX Runtime, or whatever else reads ONNX"
    translation = "translation to ONNX"

    def further_kinds(self, format: Format, dtype: str) -> frozenset[str]:
        return _FORMAT_KINDS[format]

    def exported_file(self, program: Program) -> str:
        return "model.onnx"
