"""OpenVINO on a CPU."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ...data.feeds import Feeds
from ...errors import CheckError
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Program
from ..failures import last_lines
from .handover import saved, typed_arrays


@cache
def load_openvino() -> Any:
    # Importing OpenVINO reports the import to Intel, unless this package cannot be found.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class OpenVinoCpu:
    """With the hint at f32 the file decides each op's precision; bf16 is OpenVINO's own switch."""

    def __init__(self, precision_hint: str = "f32") -> None:
        self.precision_hint = precision_hint

    def describe(self) -> str:
        return f"OpenVINO {load_openvino().__version__.partition('-')[0]}"

    def load(self, program: Program, weights: Weights) -> "_Runner":
        core = load_openvino().Core()
        settings = {"INFERENCE_PRECISION_HINT": self.precision_hint, "INFERENCE_NUM_THREADS": 1}
        settings["ENABLE_CPU_PINNING"] = False
        with saved(program, weights) as (path, _):
            try:
                return _Runner(program, core.compile_model(core.read_model(path), "CPU", settings))
            except Exception as refusal:  # its front end's errors share no other base
                raise CheckError(f"OpenVINO cannot load it: {last_lines(refusal)}") from refusal


class _Runner:
    def __init__(self, program: Program, model: Any) -> None:
        self._program, self._model = program, model
        self._request = model.create_infer_request()

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            results = self._request.infer(typed_arrays(self._program, feeds))
        except RuntimeError as refusal:
            raise ValueError(last_lines(refusal)) from refusal
        return [np.asarray(array) for array in results.to_tuple()]
