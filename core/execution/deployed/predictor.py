"""Paddle Inference on a CPU, with its default settings."""

from typing import Any

import numpy as np

from ...data.feeds import Feeds
from ...errors import CheckError
from ...formats.arrays import Lod
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.conventions import conventions
from ...ir.model import Program
from ..failures import paddle_cause
from ..session import load_paddle
from .handover import saved, typed_arrays

# oneDNN caches a Predictor's weights under its address. Once a ProgramDesc loop or branch has run,
# Paddle no longer clears that cache, and a later Predictor at the same address reads freed weights.
STILL_LOADED: list[object] = []


def must_stay_loaded(program: Program) -> bool:
    return conventions(program).declares_variables and any(op.blocks for op in program.body.ops)


class Predictor:
    """With oneDNN, its default, Paddle 3.3.1 cannot run some PIR ops, nor on Windows a ProgramDesc
    convolution. The first run finds that out, so it must be the original's; what is loaded after
    it has the same setting.
    """

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self.uses_onednn: bool | None = None

    def describe(self) -> str:
        without = ", without oneDNN, which fails on the original" * (self.uses_onednn is False)
        return f"Paddle Inference {load_paddle().__version__}{without}"

    def load(self, program: Program, weights: Weights) -> "_Runner":
        return _Runner(self, program, weights)

    def loading_code(self, *paths: str) -> str:
        """For a program and its weight file, or for the folder of a model with one for each."""
        without_onednn = "config.disable_mkldnn()\n" if self.uses_onednn is False else ""
        return (
            "from paddle import inference\n\n"
            f"config = inference.Config({', '.join(paths)})\n"
            f"config.set_cpu_math_library_num_threads({self.threads})\n"
            f"{without_onednn}"
            "model = inference.create_predictor(config)\n"
        )


class _Runner:
    def __init__(self, runtime: Predictor, program: Program, weights: Weights) -> None:
        self._runtime, self._program, self._weights = runtime, program, weights
        self._feeds = program.feeds()
        self._load()

    def _load(self) -> None:
        inference = load_paddle().inference
        self._has_onednn = self._runtime.uses_onednn is not False
        with saved(self._program, self._weights) as files:
            config = inference.Config(*files)
            config.disable_glog_info()
            config.set_cpu_math_library_num_threads(self._runtime.threads)
            if not self._has_onednn:
                config.disable_mkldnn()
            try:
                self._predictor: Any = inference.create_predictor(config)
            except (RuntimeError, ValueError, IndexError) as refusal:
                cause = f"Paddle Inference cannot load it: {paddle_cause(str(refusal))}"
                raise CheckError(cause) from refusal
        if self._has_onednn and must_stay_loaded(self._program):
            STILL_LOADED.append(self._predictor)

    def run(self, feeds: Feeds) -> list[Array]:
        runtime = self._runtime
        if self._has_onednn and runtime.uses_onednn is False:
            self._load()
        try:
            outputs = self._outputs(feeds)
        except RuntimeError as refusal:
            if not isinstance(refusal, NotImplementedError) and "OneDnnContext" not in str(refusal):
                raise
            if runtime.uses_onednn is not None:
                raise ValueError(str(refusal)) from refusal
            runtime.uses_onednn = False
            return self.run(feeds)
        runtime.uses_onednn = self._has_onednn
        return outputs

    def _outputs(self, feeds: Feeds) -> list[Array]:
        predictor = self._predictor
        for name, array in typed_arrays(self._feeds, feeds).items():
            handle = predictor.get_input_handle(name)
            handle.copy_from_cpu(array)
            if isinstance(given := feeds[name], Lod):
                handle.set_lod([list(level) for level in given.offsets])
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        return [np.array(handle.copy_to_cpu()) for handle in handles]
