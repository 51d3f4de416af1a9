"""A program as an ONNX file: by ampify's own exporter, or by paddle2onnx for ops that it lacks."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ...errors import InputError
from ...formats.weights import Weights
from ...ir.model import Format, Program
from ..failures import last_lines
from .handover import saved

# Release 1 reads only ProgramDesc. Release 2 translates that to PIR, and fails on real models.
_PADDLE2ONNX: dict[Format, str] = {"desc": "paddle2onnx==1.3.1", "pir": "paddle2onnx>=2.1"}
# It runs in a process of its own, since it aborts on what it cannot convert. Given a file to
# write, release 2 would run an optimiser that installs packages.
_PADDLE2ONNX_SCRIPT = (
    "import sys, pathlib, paddle, paddle2onnx; paddle.disable_signal_handler(); "
    "pathlib.Path(sys.argv[3]).write_bytes("
    "paddle2onnx.export(sys.argv[1], sys.argv[2], opset_version=16, verbose=False))"
)


def check_exportable(program: Program) -> None:
    """Refuses what its ops alone show that `export_onnx` would."""
    from ...formats.onnx import UntranslatableError, check_ops

    try:
        check_ops(program)
    except UntranslatableError as missing:
        _require_paddle2onnx(program.format, missing)


def export_onnx(
    program: Program, weights: Weights, path: Path, metadata: Mapping[str, str]
) -> None:
    """Raises InputError if the program has no form in ONNX."""
    from ...formats.onnx import UntranslatableError, add_metadata, write_onnx

    try:
        write_onnx(program, weights, path, metadata)
    except UntranslatableError as missing:
        _require_paddle2onnx(program.format, missing)
        if complaint := run_paddle2onnx(program, weights, path):
            cause = f"ampify has no ONNX form for {missing}, and paddle2onnx failed: {complaint}"
            raise InputError(cause, "Use --target cpu, which stays in Paddle.") from None
        add_metadata(path, metadata)


def _require_paddle2onnx(format: Format, missing: Exception) -> None:
    release = version("paddle2onnx") if find_spec("paddle2onnx") else None
    if release is None or release.startswith("1.") != (format == "desc"):
        raise InputError(
            f"ampify has no ONNX form for {missing}.",
            f"Use --target cpu, or run `pip install '{_PADDLE2ONNX[format]}'` on Python 3.12 or "
            "older, and ampify tries that.",
        ) from None


def run_paddle2onnx(program: Program, weights: Weights, path: Path) -> str | None:
    """What it said, if it failed."""
    with saved(program, weights) as (model, params):
        done = subprocess.run(
            [sys.executable, "-c", _PADDLE2ONNX_SCRIPT, model, params, path.absolute()],
            cwd=Path(model).parent,
            env=os.environ | {"PIP_NO_INDEX": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    if not done.returncode and path.stat().st_size:
        return None
    said = re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    return last_lines(said[max(said.find("[ERROR]"), 0) :]) or "it gave no cause"
