"""Paddle on a GPU: its kernels, and what the Predictor's default passes make of a program."""

from collections.abc import Iterator, Mapping

from ..ir.dtypes import BF16, FP16
from ..ir.model import ADDED_SCOPE, Format, Op, Program
from ..ops import has_kernel, needs_cudnn
from .gpu_fusions import gpu_fusions
from .target import Fusion, Target

# These kernels take their scale and bias in fp32 or in the input's own dtype.
_EITHER_DTYPE = {"layer_norm": ("scale", "bias", "scale_grad", "bias_grad")}
_CAST_DELETERS = {("desc", FP16): "Paddle-TensorRT"}


class Gpu(Target):
    name = "gpu"
    runtime = "Paddle on a GPU"

    @property
    def scope(self) -> str:
        return ADDED_SCOPE  # as it was before there were other targets

    def missing_kernel(self, op: Op, format: Format, dtype: str) -> str | None:
        return None if has_kernel(op.type, format, dtype) else "GPU kernel"

    def reads_shape(self, op: Op, format: Format, dtype: str) -> bool:
        return has_kernel(op.type, format, dtype)

    def switches(self, op: Op, format: Format, dtype: str) -> Mapping[str, str]:
        if op.attrs.get("use_cudnn") is False and needs_cudnn(op.type, format, dtype):
            return {"use_cudnn": f"only cuDNN has its {dtype} kernel"}
        return {}

    def takes_either(self, op: Op, port: str) -> bool:
        return port in _EITHER_DTYPE.get(op.kind.removesuffix("_grad"), ())

    def fusions(self, program: Program, dtype: str, stores_low: bool) -> Iterator[Fusion]:
        return gpu_fusions(program, dtype, stores_low)

    def deletes_casts(self, format: Format, dtype: str) -> str | None:
        return _CAST_DELETERS.get((format, dtype))

    def folds_batch_norm(self, format: Format, dtype: str) -> bool:
        return dtype == BF16  # the Predictor's own folding knows only float32 and float16

    def notes(self, program: Program) -> Iterator[str]:
        if BF16 in {value.dtype for value in program.values()}:
            yield "bfloat16 needs a GPU of compute capability 8.0 or more (Ampere or later)"
