"""A runtime that translates Paddle's ops into its own, and gets only some of them right if low."""

from abc import abstractmethod
from functools import cache

from ..ir.model import Format, Op
from ..ir.ports import PortRole, role
from .target import Target

# The kinds that OpenVINO, paddle2onnx and ampify's own exporter all translate in low precision.
_TRANSLATED = frozenset(
    """bmm conv2d conv2d_transpose depthwise_conv2d depthwise_conv2d_transpose legacy_matmul matmul

    abs add add_n ceil clip cos divide exp floor log max maximum mean min minimum multiply round
    rsqrt scale sin sqrt subtract sum equal greater_than less_than topk

    elu gelu hardsigmoid hardswish leaky_relu relu relu6 sigmoid silu softshrink tanh tanh_shrink
    dropout layer_norm nearest_interp pool2d softmax

    concat embedding expand expand_as flatten flip gather gather_nd index_select reshape roll slice
    split split_with_num squeeze stack strided_slice tile transpose unsqueeze unstack where
    """.split()  # noqa: SIM905
)
_NORMS = ("layer_norm", "instance_norm")


class Translating(Target):
    """A translator often gives an op fp32 constants of its own, and then rejects a low input.

    So a kind is lowered only if it is listed, and tests/core/targets runs every listed kind.
    """

    # As in "has no float16 ...".
    translation: str

    @abstractmethod
    def further_kinds(self, format: Format, dtype: str) -> frozenset[str]: ...

    def kinds(self, format: Format, dtype: str) -> frozenset[str]:
        return _TRANSLATED | self.further_kinds(format, dtype)

    def missing_kernel(self, op: Op, format: Format, dtype: str) -> str | None:
        is_listed = op.kind in self.kinds(format, dtype) and not _gains_a_factor(op)
        return None if is_listed else self.translation

    @staticmethod
    @cache
    def role(kind: str, port: str) -> PortRole:
        return "compute" if kind in _NORMS and port in ("scale", "bias") else role(kind, port)


def _gains_a_factor(op: Op) -> bool:
    if op.kind == "dropout":
        return op.attrs.get("mode") != "upscale_in_train"
    return op.kind == "legacy_matmul" and op.attrs.get("alpha", 1.0) != 1.0
