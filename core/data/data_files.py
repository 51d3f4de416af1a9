"""The files that `--data` names, the values in their folders' names, and their digests."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from ..errors import InputError
from ..files.inputs import require_file, unreadable

CLIENT = "{client}"

_PROBES = 16
_PROBE_BYTES = 2**14
# How Hadoop, Flume, Flink, browsers and copying tools name a file until it is whole.
_BEING_WRITTEN = re.compile(
    r"\.(_COPYING_|tmp|temp|part|partial|filepart|crdownload|inprogress(\..*)?)$", re.IGNORECASE
)
# A shell's * passes these on, as if each had been asked for.
_JOB_MARKERS = re.compile(r"_(SUCCESS|temporary|(common_)?metadata|(started|committed)_.*)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_data_files(patterns: Sequence[str]) -> list[Path]:
    """Each file once. Those of a folder or a glob come in the order of their names."""
    found: dict[Path, Path] = {}
    for file, is_being_written in _candidates(patterns):
        if not is_being_written:
            require_file(file)
            found.setdefault(file.resolve(), file.absolute())
    if not found:
        raise _no_data(patterns[0])
    return list(found.values())


def named_paths(entries: Sequence[str]) -> Iterator[Path]:
    """The files, folders and globs that may be read for these entries, so that none is written."""
    for entry in entries:
        if os.path.lexists(entry) or glob.glob(entry):  # noqa: PTH207 - Path.glob wants a root
            yield Path(entry)
            continue
        # It may name a party or a table, be a list, have a file for each client, or be a function.
        for place in {entry, entry.partition("=")[2], *re.findall(r"^.+\.py(?=:)", entry)}:
            yield from (Path(part.replace(CLIENT, "*")) for part in place.split(",") if part)


def unfinished_copies(patterns: Sequence[str]) -> list[Path]:
    return [file for file, is_being_written in _candidates(patterns) if is_being_written]


def _candidates(patterns: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it is still being written. One that is named alone is taken as is."""
    for pattern in patterns:
        if len(patterns) > 1 and _JOB_MARKERS.fullmatch(Path(pattern).name):
            continue
        try:
            files = _named(pattern)
        except OSError as error:
            raise unreadable(Path(error.filename or pattern), error) from error
        is_named = files == [Path(pattern)]
        is_scratch = is_named and len(patterns) == 1 and Path(pattern).suffix in (".tmp", ".temp")
        given = set(Path(pattern).parent.parts if is_named else Path(pattern).parts)
        found = [
            (file, not is_scratch and any(_BEING_WRITTEN.search(n) for n in {*file.parts} - given))
            for file in files
        ]
        if not is_named and all(is_being_written for _, is_being_written in found):
            raise _no_data(pattern)
        yield from found


def _no_data(pattern: str) -> InputError:
    return InputError(
        f"{pattern} holds no data file.",
        "Check the path. Names that begin with . or _ are no data, nor are those of unfinished "
        "copies, which end in .tmp, .part or ._COPYING_.",
    )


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


def partition_values(path: Path) -> dict[str, str]:
    """The columns that Hive and Spark move into the names of folders, as in site=3/part-0."""
    pairs = (name.partition("=") for name in path.parent.parts)
    return {
        unquote(name): "" if value == _HIVE_NULL else unquote(value)
        for name, sign, value in pairs
        if name and sign
    }


def file_keys(files: Sequence[Path]) -> list[str]:
    """What a checkpoint knows each file by. Copies of one file are numbered."""
    keys, copies = [], Counter[str]()
    for digest in (files_digest([path])[:20] for path in files):
        keys.append(f"{digest}-{copies[digest]}" if copies[digest] else digest)
        copies[digest] += 1
    return keys


def files_digest(files: Sequence[Path]) -> str:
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
