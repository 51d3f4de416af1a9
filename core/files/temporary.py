"""Temporary folders for Paddle and Ray, which on Windows can open only paths in ASCII."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import RunError


@contextmanager
def native_folder(root: str | None = None) -> Iterator[Path]:
    """A file that native code still has open at the end is left, since Windows cannot remove it."""
    root = root or tempfile.gettempdir()
    if sys.platform == "win32" and not root.isascii():
        folder = _in_shared_folder(root)
    else:
        folder = _made_in(root)
    with folder as name:
        yield Path(name)


def _made_in(root: str) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="ampify", dir=root, ignore_cleanup_errors=True)


def _in_shared_folder(own: str) -> "tempfile.TemporaryDirectory[str]":
    """A user's own temporary folder has their name in its path. Anyone may write to Windows'."""
    shared = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "Temp")
    with suppress(OSError):
        # Tried first, since `tempfile` takes a refusal on Windows for a name that is taken.
        probe = shared / f"ampify{os.urandom(6).hex()}"
        probe.mkdir()
        probe.rmdir()
        return _made_in(str(shared))
    raise RunError(
        f"Paddle cannot open files in {own}, which is not ASCII, and {shared} is not writable.",
        "Set TMP and TEMP to a folder such as C:\\temp.",
    )
