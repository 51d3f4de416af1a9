"""OpenVINO on a CPU."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...data.feeds import Feeds
from ...errors import AmpifyError
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.conventions import conventions
from ...ir.model import Program
from ..failures import last_lines
from .exporting import export_onnx
from .handover import FileInterface, LoadError, saved


@cache
def load_openvino() -> Any:
    # Importing OpenVINO reports the import to Intel, unless this package cannot be found.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


@contextmanager
def _loading() -> Iterator[Any]:
    core = load_openvino().Core()
    try:
        yield core
    except AmpifyError:
        raise
    except Exception as refusal:  # its front ends' errors share no other base
        raise LoadError(f"OpenVINO cannot load it: {last_lines(refusal)}") from refusal


@contextmanager
def _as_onnx(program: Program, weights: Weights) -> Iterator[str]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        exported = Path(folder, "model.onnx")
        export_onnx(program, weights, exported, {})
        yield str(exported)


@contextmanager
def _readable(program: Program, weights: Weights) -> Iterator[str]:
    """The path of the model in a format that OpenVINO reads."""
    if conventions(program).read_by_openvino:
        with saved(program, weights) as (path, _):
            yield path
    else:
        with _as_onnx(program, weights) as path:
            yield path


@dataclass(frozen=True)
class OpenVinoCpu:
    """With the hint at f32 the file decides each op's precision; bf16 is OpenVINO's own switch."""

    threads: int = 1
    precision_hint: str = "f32"

    @property
    def settings(self) -> dict[str, str]:
        return {
            "INFERENCE_PRECISION_HINT": self.precision_hint,
            "INFERENCE_NUM_THREADS": str(self.threads),
            "ENABLE_CPU_PINNING": "NO",
        }

    def describe(self) -> str:
        return f"OpenVINO {load_openvino().__version__.partition('-')[0]}"

    def has_bfloat16(self) -> bool:
        """Whether this CPU has instructions for it. OpenVINO claims it on any with AVX-512."""
        core = load_openvino().Core()
        return bool(core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "bf16")

    def export(
        self, program: Program, weights: Weights, path: Path, metadata: Mapping[str, str]
    ) -> None:
        """Writes `path`, an .xml, and the .bin beside it."""
        try:
            self._save(_readable(program, weights), path, metadata)
        except LoadError:
            if not conventions(program).read_by_openvino:
                raise
            # Its reader of ONNX knows ops that its reader of ProgramDesc does not.
            self._save(_as_onnx(program, weights), path, metadata)

    def _save(
        self, readable: AbstractContextManager[str], path: Path, metadata: Mapping[str, str]
    ) -> None:
        with readable as source, _loading() as core:
            model = core.read_model(source)
            for key, text in metadata.items():
                model.set_rt_info(text, ["framework", key])
            load_openvino().save_model(model, str(path), compress_to_fp16=False)

    def load(self, program: Program, weights: Weights) -> "_Runner":
        with _readable(program, weights) as source:
            return self.open(Path(source), program)

    def open(self, path: Path, program: Program) -> "_Runner":
        """Loads a file, to take the feeds of `program` and give its outputs."""
        with _loading() as core:
            model = core.compile_model(core.read_model(str(path)), "CPU", self.settings)
            return _Runner(program, model)

    def loading_code(self, file: str) -> str:
        return (
            "import openvino\n\n"
            f"settings = {json.dumps(self.settings, indent=4)}\n"
            f'model = openvino.Core().compile_model({file}, "CPU", settings)\n'
        )


class _Runner:
    def __init__(self, program: Program, model: Any) -> None:
        self._request = model.create_infer_request()
        known = {feed.name for feed in program.feeds()}
        feeds = {}
        for position, feed in enumerate(model.inputs):
            name = min(feed.names & known or feed.names, default=str(position))
            feeds[name] = feed.element_type.to_dtype().name
        self._interface = FileInterface(program, feeds, [output.names for output in model.outputs])

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            results = self._request.infer(list(self._interface.arrays(feeds).values()))
        except RuntimeError as refusal:
            raise ValueError(last_lines(refusal)) from refusal
        return self._interface.in_order([np.asarray(array) for array in results.to_tuple()])
