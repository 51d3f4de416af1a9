"""Paddle Inference on a CPU, with its default settings."""

from typing import Any

import numpy as np

from ...data.feeds import Feeds
from ...errors import CheckError
from ...formats.arrays import Lod
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Program
from ..failures import paddle_cause
from ..session import load_paddle
from .handover import saved, typed_arrays


class Predictor:
    def __init__(self, uses_onednn: bool = True) -> None:
        self.uses_onednn = uses_onednn

    def describe(self) -> str:
        return f"Paddle Inference {load_paddle().__version__}"

    def load(self, program: Program, weights: Weights) -> "_Runner":
        inference = load_paddle().inference
        with saved(program, weights) as files:
            config = inference.Config(*files)
            config.disable_glog_info()
            if not self.uses_onednn:
                config.disable_mkldnn()
            try:
                return _Runner(program, inference.create_predictor(config))
            except (RuntimeError, ValueError, IndexError) as refusal:
                cause = f"Paddle Inference cannot load it: {paddle_cause(str(refusal))}"
                raise CheckError(cause) from refusal


class _Runner:
    def __init__(self, program: Program, predictor: Any) -> None:
        self._program, self._predictor = program, predictor

    def run(self, feeds: Feeds) -> list[Array]:
        predictor = self._predictor
        for name, array in typed_arrays(self._program, feeds).items():
            handle = predictor.get_input_handle(name)
            handle.copy_from_cpu(array)
            if isinstance(given := feeds[name], Lod):
                handle.set_lod([list(level) for level in given.offsets])
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        return [np.array(handle.copy_to_cpu()) for handle in handles]
