"""The .pdparams and .pdopt files of paddle.static.save and paddle.save.

A nested file is written back flat. Paddle's table of names, the scheduler and plain entries stay.
"""

import mmap
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...files.inputs import require_file, unreadable
from ...ir.dtypes import BF16
from ...ir.model import Value
from ..limits import MalformedError
from ..streamed import Streamed
from ..tensors import Array, numpy_dtype
from . import pickles

SUFFIXES = (".pdparams", ".pdopt")

_NAMES = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"
_SCHEDULER, _MASTERS = "LR_Scheduler", "master_weights"
_MODEL_KEYS = ("model", "state_dict")
_RESAVE = "Save it again with paddle.static.save, and do not use files that you do not trust."


def checkpoint_files(program: Path, params: Path | None = None) -> list[Path]:
    """The checkpoint beside a program, or the one that `params` names."""
    if params is None:
        return [file for suffix in SUFFIXES if (file := program.with_suffix(suffix)).is_file()]
    if params.is_dir():
        found = checkpoint_files(params / program.name)
    else:
        stem = params.with_suffix("") if params.suffix in SUFFIXES else params
        found = [file for suffix in SUFFIXES if (file := Path(f"{stem}{suffix}")).is_file()]
    if not found or (params.suffix in SUFFIXES and params not in found):
        raise InputError(
            f"{params} is no checkpoint of {program.name}.",
            "Give --params the .pdparams file that paddle.static.save wrote.",
        )
    return found


@dataclass
class Annotations:
    """What a checkpoint holds beside its arrays, for the scripts that load it."""

    # The variable that each key of a layer's state dict stands for.
    names: dict[str, str] = field(default_factory=dict)
    # Such as a scheduler's state, or the epoch.
    plain: dict[str, object] = field(default_factory=dict)


class Contents(NamedTuple):
    arrays: dict[str, Array]
    notes: Annotations


def read_checkpoint(path: Path, known: Container[str] = ()) -> dict[str, Array]:
    return read_contents(path, known).arrays


def read_contents(path: Path, known: Container[str]) -> Contents:
    """Each array under its variable's name. `known` decides between a key and a tensor's name."""
    try:
        require_file(path)
        if not path.stat().st_size:
            raise MalformedError("it is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            table = pickles.load(data)
        _join_slices(table)
    except OSError as error:
        raise unreadable(path, error) from error
    except MalformedError as error:
        raise InputError(f"{path} is not a valid checkpoint: {error}.", _RESAVE) from error
    arrays: dict[str, Array] = {}
    notes, pending = Annotations(), deque([table])
    while pending:
        table = pending.popleft()
        names = table[_NAMES] if isinstance(table.get(_NAMES), dict) else {}
        # Beside a model there may be its moving average, under the same names.
        for key, entry in sorted(table.items(), key=lambda item: item[0] not in _MODEL_KEYS):
            name = names[key] if isinstance(names.get(key), str) else None
            if isinstance(entry, pickles.Named):
                is_better = entry.name in known and key not in known
                name, entry = name or (entry.name if is_better else None), entry.array
            if not isinstance(key, str) or key in (_NAMES, _MASTERS):
                continue
            if isinstance(entry, np.ndarray):
                is_bfloat = entry.dtype == np.uint16
                arrays.setdefault(
                    name or key, entry.view(numpy_dtype(BF16)) if is_bfloat else entry
                )
                if name:
                    notes.names.setdefault(key, name)
            elif key == _SCHEDULER or not (_holds_arrays(entry) or _has_scheduler(entry)):
                notes.plain.setdefault(key, _plain(entry))
            elif isinstance(entry, dict):
                pending.append(entry)
    return Contents(arrays, notes)


def _has_scheduler(entry: object) -> bool:
    return isinstance(entry, dict) and _SCHEDULER in entry


def _holds_arrays(entry: object) -> bool:
    if isinstance(entry, dict | list):
        return any(map(_holds_arrays, entry.values() if isinstance(entry, dict) else entry))
    return isinstance(entry, np.ndarray | pickles.Named)


def _plain(entry: object) -> object:
    """A scheduler's numbers may have been saved as NumPy's, or as tensors."""
    if isinstance(entry, pickles.Named | np.ndarray):
        return (entry.array if isinstance(entry, pickles.Named) else entry).tolist()
    if isinstance(entry, dict):
        return {key: _plain(item) for key, item in entry.items()}
    return list(map(_plain, entry)) if isinstance(entry, list) else entry


def _join_slices(table: dict[str, Any]) -> None:
    """The older pickle protocols make Paddle cut large arrays up."""
    joined = {}
    try:
        for name, cut in table.pop(_SLICED, {}).items():
            slices = [table.pop(key) for key in cut["slices"]]
            shape = cut["OriginShape"]
            if not all(isinstance(piece, np.ndarray) for piece in slices):
                raise TypeError
            joined[name] = np.concatenate(slices).reshape([int(dim) for dim in shape])
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise MalformedError("the slices of a large array do not fit together") from error
    table.update(joined)


def write_checkpoint(
    path: Path, arrays: Iterable[tuple[str, Array | Streamed]], notes: Annotations | None = None
) -> None:
    """An array goes under its variable's name, for paddle.static.load, and its state dict's key."""
    notes = notes or Annotations()
    aliases: dict[str, list[str]] = {}
    for key, name in notes.names.items():
        aliases.setdefault(name, []).extend({key} - {name})
    with path.open("wb") as file:
        # Paddle keeps bfloat16 as uint16.
        stored = (
            (n, np.asarray(a).view(np.uint16) if a.dtype.name == BF16 else a) for n, a in arrays
        )
        pickles.dump(
            stored, file, aliases, notes.plain | ({_NAMES: notes.names} if notes.names else {})
        )


def fitted(array: Array, value: Value, path: Path) -> Array:
    """`array` in the shape that the program declares, if it is that tensor's."""
    shape = value.shape or ()
    is_float = array.dtype.kind == "f" or array.dtype.name == BF16
    is_same = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
    if is_float != value.is_float or not (is_same or not value.size):
        raise InputError(
            f"{path} holds {value.name} as {array.dtype} {list(array.shape)}, "
            f"but the program declares {value.dtype} {list(shape)}.",
            "These are another model's values; give this model's.",
        )
    return array.reshape(shape) if value.size else array
