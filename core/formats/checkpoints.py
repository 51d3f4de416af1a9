"""The .pdparams and .pdopt files of paddle.static.save and paddle.save."""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..ir.dtypes import BF16
from ..ir.model import Value
from . import pickles
from .files import require_file, unreadable
from .limits import MalformedError
from .tensors import Array, numpy_dtype

SUFFIXES = (".pdparams", ".pdopt")

_NAMES = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"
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


def read_checkpoint(path: Path) -> dict[str, Array]:
    """Each array, under the name of its variable."""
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
    names = table[_NAMES] if isinstance(table.get(_NAMES), dict) else {}
    arrays = {}
    for key, array in table.items():
        if isinstance(array, np.ndarray):
            name = names[key] if isinstance(names.get(key), str) else key
            arrays[name] = array.view(numpy_dtype(BF16)) if array.dtype == np.uint16 else array
    return arrays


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


def write_checkpoint(path: Path, arrays: Iterable[tuple[str, Array]]) -> None:
    with path.open("wb") as file:
        # Paddle keeps bfloat16 as uint16.
        stored = ((n, a.view(np.uint16) if a.dtype.name == BF16 else a) for n, a in arrays)
        pickles.dump(stored, file)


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
