"""The runtimes in which people deploy a model, where they run on a CPU. Each uses one thread."""

from ..runtime import Runtime
from .onnx_runtime import OnnxRuntime
from .openvino_cpu import OpenVinoCpu
from .predictor import Predictor

_RUNTIMES: dict[str, type[Runtime]] = {
    "cpu": Predictor,
    "openvino": OpenVinoCpu,
    "onnx": OnnxRuntime,
}


def runtime_for(target: str) -> Runtime | None:
    """None for a target that a CPU can only emulate."""
    return _RUNTIMES[target]() if target in _RUNTIMES else None
