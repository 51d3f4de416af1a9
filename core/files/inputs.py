"""Opening a user's files, with a clear error for one that is missing, huge or out of place."""

import zlib
from pathlib import Path, PurePosixPath

from ..errors import InputError

_DIGESTED_BYTES = 2**20


def require_file(path: Path) -> None:
    if not path.is_file():
        what = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {what}.", "Check the path.")


def read_bounded(path: Path, limit: int) -> bytes:
    """A regular file's bytes, if there are at most `limit`."""
    try:
        require_file(path)
        if path.stat().st_size > limit:
            cause = f"{path} is larger than {limit // 2**20:,} MiB, which is ampify's limit for it."
            raise InputError(cause, "Check that this is the right file.")
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def file_digest(path: Path) -> str:
    """Tells a file from another of its name by its size and its two ends, however large it is."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_DIGESTED_BYTES)
        file.seek(max(size - _DIGESTED_BYTES, 0))
        return f"{size}-{zlib.crc32(head + file.read()):08x}"


def unreadable(path: Path, error: OSError) -> InputError:
    cause = f"{path} cannot be read: {error.strerror or error}."
    return InputError(cause, "Check the path and its permissions.")


def inside_folder(name: str, origin: Path) -> PurePosixPath:
    """A name from a file as a relative path, if it cannot lead out of its folder."""
    parts = name.split("/")
    if (
        any(part in ("", ".", "..") for part in parts)
        or "\\" in name
        or "\0" in name
        or name[1:2] == ":"
    ):
        raise InputError(
            f"{origin} names the file {name!r}, which would lie outside its folder.",
            "Do not use this file unless you trust its source; save the model again.",
        )
    return PurePosixPath(name)
