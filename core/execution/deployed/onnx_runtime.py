"""ONNX Runtime on a CPU, by way of paddle2onnx."""

import os
import re
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...data.feeds import Feeds
from ...errors import CheckError, RunError
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Format, Program
from ...targets.onnx import OPSET, REQUIREMENTS
from ..failures import last_lines
from .handover import saved, typed_arrays

# It runs in a process of its own, since it aborts on what it cannot convert. Given a file to
# write, release 2 would run an optimiser that installs packages.
_EXPORT = (
    "import sys, pathlib, paddle, paddle2onnx; paddle.disable_signal_handler(); "
    "pathlib.Path(sys.argv[3]).write_bytes("
    f"paddle2onnx.export(sys.argv[1], sys.argv[2], opset_version={OPSET}, verbose=False))"
)


@cache
def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxRuntime:
    def describe(self) -> str:
        return f"ONNX Runtime {load_onnxruntime().__version__}, by paddle2onnx {_exporter()}"

    def load(self, program: Program, weights: Weights) -> "_Runner":
        library = load_onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        with saved(program, weights) as (path, params):
            exported = _export(Path(path), params, program.format)
            try:
                session = library.InferenceSession(exported, options, ["CPUExecutionProvider"])
            except Exception as refusal:  # its errors share no other base
                cause = f"ONNX Runtime cannot load it: {last_lines(refusal)}"
                raise CheckError(cause, _other_exporter(program.format)) from refusal
        return _Runner(program, session)


def _exporter() -> str:
    if find_spec("paddle2onnx") is None:
        raise ModuleNotFoundError(name="paddle2onnx")
    return version("paddle2onnx")


def _other_exporter(format: Format) -> str:
    """What to install, if the installed release was made for the other format."""
    if _exporter().startswith("1.") == (format == "desc"):
        return ""
    return f"Run `pip install '{REQUIREMENTS[format]}'`: each release is made for one format."


def _export(path: Path, params: str, format: Format) -> Path:
    if (remedy := _other_exporter(format)) and format == "pir":
        raise RunError(f"paddle2onnx {_exporter()} cannot read a PIR program.", remedy)
    exported = path.with_suffix(".onnx")
    done = subprocess.run(
        [sys.executable, "-c", _EXPORT, path, params, exported],
        cwd=path.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode or not exported.stat().st_size:
        said = re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
        said = said[said.index("[ERROR]") :] if "[ERROR]" in said else said
        raise CheckError(f"paddle2onnx cannot export it: {last_lines(said)}", remedy)
    return exported


class _Runner:
    def __init__(self, program: Program, session: Any) -> None:
        self._program, self._session = program, session
        self._feeds = [feed.name for feed in session.get_inputs()]

    def run(self, feeds: Feeds) -> list[Array]:
        arrays = typed_arrays(self._program, feeds)
        try:
            return list(self._session.run(None, {name: arrays[name] for name in self._feeds}))
        except Exception as refusal:
            raise ValueError(last_lines(refusal)) from refusal
