"""The runtimes in which people deploy a model, where they run on a CPU."""

from ..runtime import Runtime
from .onnx_runtime import OnnxRuntime
from .openvino_cpu import OpenVinoCpu
from .predictor import Predictor

__all__ = ["FILE_RUNTIMES", "OnnxRuntime", "OpenVinoCpu", "Predictor", "runtime_for"]

# The runtimes that read a file of their own, by that file's suffix.
FILE_RUNTIMES: dict[str, type[OnnxRuntime | OpenVinoCpu]] = {
    ".onnx": OnnxRuntime,
    ".xml": OpenVinoCpu,
}

_RUNTIMES: dict[str, type[Runtime]] = {
    "cpu": Predictor,
    "openvino": OpenVinoCpu,
    "onnx": OnnxRuntime,
}


def runtime_for(target: str) -> Runtime | None:
    """On one thread. None for a target that a CPU can only emulate."""
    return _RUNTIMES[target]() if target in _RUNTIMES else None
