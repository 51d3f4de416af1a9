"""Turns a crash or an exception in Paddle or Ray into a sentence for the user."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ..errors import AmpifyError, InputError, RunError

SEE_LOG = "Set AMPIFY_DEBUG=1 to see Paddle's own output."
# What Paddle raises when an op finds fault with the sizes or the values that it is given.
REFUSALS = (ValueError, IndexError)
_LOG_TAIL_BYTES = 2**14
_CAUSE_LENGTH = 400
_EXTRAS = {
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "openvino": "openvino",
    "paddle": "paddle",
    "ray": "ray",
    "setuptools": "paddle",
    "yaml": "onnx",
}
_PACKAGES = {
    "onnx": "onnx onnxruntime pyyaml",
    "openvino": "openvino onnx pyyaml",
    "paddle": "paddlepaddle setuptools",
    "ray": "ray",
}


class CrashError(RunError):
    """A child process died by itself. `activity` is what it had said that it was doing."""

    def __init__(self, cause: str, remedy: str = "", activity: str = "") -> None:
        super().__init__(cause, remedy)
        self.activity = activity


def log_tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
    return log.read().decode(errors="replace")


def death(name: str, code: int, output: str) -> str:
    """How a process ended, with the cause that its last `output` gives."""
    how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
    cause = paddle_cause(output)
    return f"{name} died ({how}): {cause}" if cause else f"{name} died ({how})."


def paddle_cause(text: str) -> str:
    """The sentence that matters in Paddle's pages of stack frames, else the last line."""
    found = re.findall(r"^\s*(?:\w+: )?((?:\w+Error: |\([A-Z]\w+\) ).*)", text, re.MULTILINE)
    lines = found or text.strip().splitlines() or [""]
    cause = re.sub(r"\s*\(at [^()]*:\d+\)", "", lines[-1]).strip()[:_CAUSE_LENGTH]
    operator = re.search(r"\[operator < (\S+) > error\]", text)
    return f"{cause} (in a {operator[1]} op)" if operator else cause


def last_lines(message: object) -> str:
    """The end of what another runtime said, on one line."""
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(message))
    return " ".join(text.split())[-_CAUSE_LENGTH:]


@contextmanager
def blaming_data(runner: object) -> Iterator[None]:
    """An op that refuses a training batch has been given bad input."""
    try:
        yield
    except REFUSALS as refusal:
        raise InputError(
            f"{runner} cannot run on this data: {paddle_cause(str(refusal))}",
            "Check the sizes, ids and labels in it, and that Paddle runs the original program.",
        ) from refusal


def as_ampify_error(error: Exception) -> AmpifyError:
    """What to tell the user of an exception that was raised while Paddle or Ray ran."""
    if isinstance(error, AmpifyError):
        return error
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        extra = _EXTRAS[error.name]
        return RunError(
            f"this command needs {error.name}, which is not installed.",
            f"Install ampify's `{extra}` extra, or run `pip install {_PACKAGES[extra]}`.",
        )
    if isinstance(error, MemoryError):
        return RunError("Paddle ran out of memory.", "Give it more, or try smaller inputs.")
    cause = paddle_cause(f"{type(error).__name__}: {error}")
    return RunError(f"the run failed: {cause}", SEE_LOG)
