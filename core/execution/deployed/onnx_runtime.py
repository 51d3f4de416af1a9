"""ONNX Runtime on a CPU."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ...data.feeds import Feeds
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Program
from ..failures import last_lines
from .exporting import export_onnx
from .handover import FileInterface, LoadError

_DTYPES = {"float": "float32", "double": "float64"}


@cache
def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


@dataclass(frozen=True)
class OnnxRuntime:
    threads: int = 1

    def describe(self) -> str:
        return f"ONNX Runtime {load_onnxruntime().__version__}"

    def export(
        self, program: Program, weights: Weights, path: Path, metadata: Mapping[str, str]
    ) -> None:
        export_onnx(program, weights, path, metadata)

    def load(self, program: Program, weights: Weights) -> "_Runner":
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            self.export(program, weights, path, {})
            return self.open(path, program)

    def open(self, path: Path, program: Program) -> "_Runner":
        """Loads a file, to take the feeds of `program` and give its outputs."""
        library = load_onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 4
        try:
            session = library.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as refusal:  # its errors share no other base
            raise LoadError(f"ONNX Runtime cannot load it: {last_lines(refusal)}") from refusal
        return _Runner(program, session)

    def loading_code(self, file: str) -> str:
        return (
            "import onnxruntime\n\n"
            "options = onnxruntime.SessionOptions()\n"
            f"options.intra_op_num_threads = {self.threads}\n"
            f'model = onnxruntime.InferenceSession({file}, options, ["CPUExecutionProvider"])\n'
        )


class _Runner:
    def __init__(self, program: Program, session: Any) -> None:
        self._session = session
        feeds = {feed.name: feed.type[len("tensor(") : -1] for feed in session.get_inputs()}
        self._interface = FileInterface(
            program,
            {name: _DTYPES.get(dtype, dtype) for name, dtype in feeds.items()},
            [{output.name} for output in session.get_outputs()],
        )

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            outputs = self._session.run(None, self._interface.arrays(feeds))
        except Exception as refusal:
            raise ValueError(last_lines(refusal)) from refusal
        return self._interface.in_order(outputs)
