"""Weight files. This module finds a program's, and checks that they are its own."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...errors import InputError
from ...files.inputs import inside_folder, unreadable
from ...ir.model import Program, Value
from ..tensors import Array, Record, read_record
from .vocabularies import read_vocabulary, vocabulary_names

_COMBINED_NAMES = ("__params__", "params", "__params", "__variables__")
_MISMATCH = "These are another model's weights; give the right ones with --params."


# What the program declares under each name: a tensor, or None for a vocabulary.
_Wanted = dict[str, Value | None]


@dataclass(frozen=True)
class Weights:
    """Where each tensor lies on disk. `combined` is None where each has a file of its own."""

    records: dict[str, Record]
    combined: Path | None

    @cached_property
    def nbytes(self) -> int:
        return sum(record.nbytes for record in self.records.values())

    def paths(self) -> list[Path]:
        return list({record.path: None for record in self.records.values()})

    def file_name(self, record: Record) -> str:
        """The record's file, relative to the model's folder."""
        return self.combined.name if self.combined else record.name

    def arrays(self) -> Iterator[tuple[str, Array]]:
        tensors = (record for record in self.records.values() if record.prefix is not None)
        return ((record.name, record.read()) for record in tensors)


def find_weights(program: Program, path: Path, params: Path | None = None) -> Weights | None:
    """The weights of the program at `path`, or None if none lie beside it or at `params`."""
    tensors = program.persistables()
    # Paddle sorts by bytes, which is the order of code points.
    wanted = {name: tensors.get(name) for name in sorted({*tensors, *vocabulary_names(program)})}
    if params is not None and not params.exists():
        raise InputError(f"{params} does not exist.", "Check the path given to --params.")
    if not wanted:
        return Weights({}, None)
    try:
        combined = _combined_file(path) if params is None else params if params.is_file() else None
        if combined is not None:
            return Weights(_read_combined(combined, wanted), combined)
        folder = params or path.parent
        files = {name: folder / inside_folder(name, path) for name in wanted}
        if not any(map(os.path.lexists, files.values())):
            return None
        records = {name: _read_separate(file, name, wanted[name]) for name, file in files.items()}
        return Weights(records, None)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error


def require_weights(program: Program, path: Path, params: Path | None = None) -> Weights:
    weights = find_weights(program, path, params)
    if weights is None:
        cause = f"{path} needs weights, but no {path.stem}.pdiparams lies beside it."
        if params:
            count = len(program.persistables())
            cause = f"{path} needs {count:,} weights, and {params} does not hold them."
        raise InputError(
            cause,
            "Put them beside the program, name them with --params, "
            "or convert the program alone with --no-params.",
        )
    return weights


def _combined_file(path: Path) -> Path | None:
    named = [path.with_suffix(".pdiparams"), *(path.with_name(name) for name in _COMBINED_NAMES)]
    found = next((file for file in named if file.is_file()), None)
    if found is None and len(others := list(path.parent.glob("*.pdiparams"))) == 1:
        # A lone weight file is this program's, unless another program bears its name.
        owners = (others[0].with_suffix(suffix) for suffix in (".pdmodel", ".json"))
        return None if any(map(Path.exists, owners)) or not others[0].is_file() else others[0]
    return found


def _read_combined(path: Path, wanted: _Wanted) -> dict[str, Record]:
    size = path.stat().st_size
    with path.open("rb") as file:
        records = {
            name: read_vocabulary(file, path, size, name)
            if value is None
            else _matching(read_record(file, path, size, name), value)
            for name, value in wanted.items()
        }
        _expect_end(path, size - file.tell())
    return records


def _read_separate(path: Path, name: str, value: Value | None) -> Record:
    if not path.is_file():
        raise InputError(
            f"the weight file {path} is missing.", "Copy the whole model folder again."
        )
    return _read_combined(path, {name: value})[name]


def _expect_end(path: Path, left: int) -> None:
    if left:
        raise InputError(f"{path} has {left:,} bytes more than the program's weights.", _MISMATCH)


def _matching(record: Record, value: Value) -> Record:
    # Exporters leave the shapes of some state undeclared, and store quantised weights as int8.
    same_shape = value.shape == record.shape or (
        not value.size or not value.shape or _squeezed(value.shape) == _squeezed(record.shape)
    )
    if not same_shape or record.dtype not in (value.dtype, "int8"):
        raise InputError(
            f"{record.path} holds {record.name} as {record.dtype} {list(record.shape)}, "
            f"but the program declares {value.dtype} {list(value.shape or ())}.",
            _MISMATCH,
        )
    return record


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [dim for dim in shape if dim != 1]
