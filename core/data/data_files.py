"""The files that `--data` names, and a digest that tells them from other data."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..files.inputs import require_file, unreadable

_PROBES = 16
_PROBE_BYTES = 2**14


def find_data_files(patterns: Sequence[str]) -> list[Path]:
    """Each file once. Those of a folder or a glob come in the order of their names."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        try:
            files = _named(pattern)
        except OSError as error:
            raise unreadable(Path(error.filename or pattern), error) from error
        if not files:
            remedy = "Check the path. Names that begin with . or _ are no data."
            raise InputError(f"{pattern} holds no data file.", remedy)
        for file in files:
            require_file(file)
            found.setdefault(file.resolve(), file.absolute())
    return list(found.values())


def find_input_files(inputs: Path) -> list[Path]:
    """For `verify`, which takes just the .npz files of a folder that has some."""
    files = find_data_files([str(inputs)])
    arrays = [f for f in files if f.suffix.lower() == ".npz" and f.parent == inputs.absolute()]
    return arrays or files


def _named(pattern: str) -> list[Path]:
    if "," in pattern and not os.path.lexists(pattern):
        return [file for part in pattern.split(",") if part for file in _named(part)]
    if os.path.lexists(pattern) or not glob.has_magic(pattern):
        return sorted(_within(Path(pattern)), key=_natural)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 - Path.glob wants a root
    fixed = next(n for n, part in enumerate(Path(pattern).parts) if glob.has_magic(part))
    shown = (path for path in matches if not any(map(_is_marker, path.parts[fixed:])))
    return sorted((file for path in shown for file in _within(path)), key=_natural)


def _within(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:
        for child in path.iterdir():
            if not _is_marker(child.name):
                yield from _within(child, (*above, path.resolve()))


def _is_marker(name: str) -> bool:
    """Hadoop's rule, which covers _SUCCESS, _temporary and .crc files."""
    return name.startswith((".", "_")) and name != ".."


def _natural(path: Path) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(s) if n % 2 else s for n, s in enumerate(re.split(r"([0-9]+)", str(path)))]


def data_identity(files: Sequence[Path]) -> str:
    """From each file's size and pieces from all over it, so a moved or copied file is the same."""
    digest = hashlib.sha256()
    for path in files:
        try:
            size = path.stat().st_size
            digest.update(size.to_bytes(8, "little"))
            with path.open("rb") as file:
                for probe in range(_PROBES):
                    file.seek(max(size - _PROBE_BYTES, 0) * probe // (_PROBES - 1))
                    digest.update(file.read(_PROBE_BYTES))
        except OSError as error:
            raise unreadable(path, error) from error
    return digest.hexdigest()[:32]
