"""The .tar in which models are published, unpacked without trusting its names or its sizes."""

import errno
import gzip
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

from ..errors import InputError, RunError, renaming
from ..files.inputs import inside_folder, require_file, unreadable
from . import limits
from .folders import archive_stem

_MOST_MEMBERS = 20_000
_CHUNK_BYTES = 2**20
_MEMBERS_GLIMPSED = 200
_UNPACK = "If you trust it, unpack it yourself and give the model's folder."
_DAMAGE = (
    *(tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError),
    *(ValueError, RecursionError, OverflowError, IndexError),
)
# What the file system says of a member whose name is taken, or lies below a file.
_CLASHES = (FileExistsError, NotADirectoryError, IsADirectoryError)


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    """A temporary folder with the archive's files. Errors name them as parts of the archive."""
    with tempfile.TemporaryDirectory(prefix="ampify-") as temporary:
        root = folder = Path(temporary, str(archive_stem(archive)))
        root.mkdir()
        with _opened(archive) as tar:
            _unpack(archive, tar, root)
        while len(inside := _visible(folder)) == 1 and inside[0].is_dir():
            folder = inside[0]
        with renaming(str(root), str(archive)):
            yield folder


def may_hold_a_model(archive: Path) -> bool:
    """Judged by its first names. A damaged archive may, and is told of when it is unpacked."""
    try:
        with _opened(archive) as tar:
            names = [member.name for member in islice(tar, _MEMBERS_GLIMPSED)]
    except InputError:
        return True
    return any(name.endswith((".pdmodel", ".pdiparams", "__model__")) for name in names)


class _Bounded:
    """tarfile reads a long name or an extended header whole, whatever size it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise ValueError("a header in it is too long")
        return self._file.read(size)

    def seekable(self) -> bool:
        return True


@contextmanager
def _opened(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        require_file(archive)
        with archive.open("rb") as raw:
            is_compressed = raw.peek(2)[:2] == b"\x1f\x8b"
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_compressed else raw
            with tarfile.open(fileobj=cast(Any, _Bounded(file)), mode="r:") as tar:
                yield tar
    except _DAMAGE as error:
        cause = f"{archive} is not a valid .tar file: {error}."
        raise InputError(cause, "It may be cut short; download it again.") from error
    except OSError as error:
        raise unreadable(archive, error) from error


def _unpack(archive: Path, tar: tarfile.TarFile, root: Path) -> None:
    left = most = limits.most_expanded(archive.stat().st_size)
    for count, member in enumerate(tar, 1):
        left -= abs(member.size) + sum(map(len, (member.name, *member.pax_headers.values())))
        if count > _MOST_MEMBERS or left < 0:
            what = f"{most:,} bytes" if left < 0 else f"{_MOST_MEMBERS:,} files"
            cause = f"{archive} unpacks to more than {what}, which is ampify's limit for it."
            raise InputError(cause, _UNPACK)
        if member.isdir():
            continue
        name = inside_folder(member.name.removeprefix("./"), archive)
        source = tar.extractfile(member) if member.isreg() else None
        if source is None or len(name.parts) > limits.NESTING:
            what = "a link or a device" if source is None else "nested too deeply"
            raise InputError(f"{archive} holds {member.name!r}, which is {what}.", _UNPACK)
        _write(archive, source, root / name)
    # gzip compares its checksum only at the end, which lies past tar's padding.
    assert tar.fileobj
    tar.fileobj.read(_CHUNK_BYTES)


def _write(archive: Path, source: IO[bytes], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            shutil.copyfileobj(source, file, _CHUNK_BYTES // 2)
    except _CLASHES as error:
        raise InputError(f"{archive} holds {path.name!r} twice.", _UNPACK) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = f"{archive} cannot be unpacked: {error.strerror}."
        raise RunError(cause, "Free some space, or set TMPDIR to a folder with more.") from error


def _visible(folder: Path) -> list[Path]:
    """macOS puts a hidden `._NAME` beside each name that it packs."""
    return [path for path in folder.iterdir() if not path.name.startswith(".")]
