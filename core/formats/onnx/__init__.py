"""Writes an inference program, of either format, as an ONNX model. It needs the `onnx` package.

No release of paddle2onnx reads both formats, and none runs on Python 3.13.
"""

from .export import DATA_SUFFIX, add_metadata, check_ops, needs_data_file, write_onnx
from .graph import UntranslatableError

__all__ = [
    "DATA_SUFFIX",
    "UntranslatableError",
    "add_metadata",
    "check_ops",
    "needs_data_file",
    "write_onnx",
]
