"""A second opinion: ProgramDesc models run by paddle2onnx and ONNX Runtime."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# In a process of its own, since paddle2onnx exits on what it cannot convert.
_EXPORT = "import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], opset_version=16)"


def onnx_outputs(program_path, feeds):
    if find_spec("paddle2onnx") is None:
        pytest.skip("paddle2onnx 1.3.1 has no wheel for this Python")
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        files = [program_path, program_path.with_suffix(".pdiparams"), Path(folder, "model.onnx")]
        done = subprocess.run([sys.executable, "-c", _EXPORT, *files], capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(files[2], options, ["CPUExecutionProvider"])
    return session.run(None, dict(feeds))
