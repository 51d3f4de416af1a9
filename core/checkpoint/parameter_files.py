"""The files of `--init` and `--save`: whole fp32 tensors under their names."""

import math
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ..errors import CheckError, InputError
from ..files.output import replacing
from ..formats.arrays import ArrayFile
from ..formats.streamed import Streamed
from ..formats.tensors import Array, numpy_dtype
from ..formats.weights.pdparams import SUFFIXES, fitted, read_checkpoint, write_checkpoint
from ..ir.dtypes import FP32, LOW
from ..ir.model import Program, Value
from .lineage import ORIGIN, Origin

_ROWS_AT_ONCE = 2**16


class LoadedArrays:
    """Arrays in memory, read as those of an `ArrayFile` are. A pickle cannot be read in part."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.members = arrays

    def headers(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return {name: (array.shape, array.dtype.name) for name, array in self.members.items()}

    def read(self, name: str) -> Array:
        return self.members[name]

    def rows(self, name: str, shape: tuple[int, ...]) -> Iterator[Array]:
        flat = self.members[name].reshape(shape[0], math.prod(shape[1:]))
        return (flat[start : start + _ROWS_AT_ONCE] for start in range(0, shape[0], _ROWS_AT_ONCE))

    def close(self) -> None:
        self.members = {}


NamedArrays = ArrayFile | LoadedArrays


def open_arrays(path: Path, known: Container[str] = ()) -> NamedArrays:
    """An .npz or a .pdparams. `known` decides between a state dict's key and its tensor's name."""
    return (
        LoadedArrays(read_checkpoint(path, known)) if path.suffix in SUFFIXES else ArrayFile(path)
    )


def read_origin(file: NamedArrays) -> Origin | None:
    return Origin.from_array(file.read(ORIGIN)) if ORIGIN in file.members else None


def is_saved_file(path: Path, is_delta: bool) -> bool:
    """Whether --save wrote this file, or if `is_delta`, --save-delta."""
    try:
        with closing(open_arrays(path)) as file:
            origin = read_origin(file)
    except InputError:
        return False
    return origin is not None and (origin.delta is not None) == is_delta


def holds_none(path: Path, names: Sequence[str]) -> InputError:
    return InputError(
        f"{path} holds none of the program's parameters.",
        f"Name its arrays as the program does, such as {', '.join(names[:3])}.",
    )


def matching(
    arrays: Mapping[str, Array], stored: Mapping[str, Value], path: Path
) -> dict[str, Array]:
    return {
        name: fitted(arrays[name], value, path).astype(
            numpy_dtype(FP32 if value.dtype in LOW else str(value.dtype)), copy=False
        )
        for name, value in stored.items()
        if name in arrays
    }


def is_finite(array: Array) -> bool:
    """Needs no memory of the array's size: a NaN is both its least and its greatest value."""
    if array.dtype.kind in "biu" or not array.size:
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def not_finite(what: str, path: Path) -> CheckError:
    return CheckError(
        f"{what} is not finite, so {path} was left as it was.",
        "Training has diverged: check the data, and lower the learning rate.",
    )


def only_finite(
    arrays: Iterable[tuple[str, Array]], constants: Container[str], path: Path
) -> Iterator[tuple[str, Array]]:
    """Raises on the way, so that `write_save` leaves the earlier file."""
    for name, array in arrays:
        if name not in constants and not is_finite(array):
            raise not_finite(name, path)
        yield name, array


def mean_of_copies(copies: Sequence[Array]) -> Array:
    """One tensor from that of each trainer, such as a running mean. Counters are the first's."""
    if copies[0].dtype.kind in "biu":
        return copies[0]
    return np.asarray(np.mean(copies, axis=0, dtype=np.float64), copies[0].dtype)


def fused_parts(programs: Iterable[Program]) -> dict[str, list[str]]:
    """The parameters that a startup program makes of others, whose memory they then share."""
    return {
        whole.name: [part.name for part in op.outputs["output"]]
        for program in programs
        for op in program.body.ops
        if op.kind == "coalesce_tensor" and not op.attrs.get("use_align")
        for whole in op.outputs["fused_output"]
    }


def with_fused(
    arrays: Iterable[tuple[str, Array]], programs: Iterable[Program]
) -> Iterator[tuple[str, Array]]:
    """Joins each fused parameter from its parts, as an LSTM's startup program does.

    Loading a stale one into the original would undo the training.
    """
    fused = fused_parts(programs)
    wanted, kept = set(fused).union(*fused.values()), {}
    for name, array in arrays:
        if name in wanted:
            kept[name] = array
        if name not in fused:
            yield name, array
    for name in (name for name in fused if name in kept):
        yield name, np.concatenate([kept[part].ravel() for part in fused[name]])


def write_save(path: Path, arrays: Iterable[tuple[str, Array | Streamed]]) -> None:
    """Writes an .npz or a .pdparams, one array at a time, whole or not at all."""
    with replacing(path) as partial:
        if path.suffix in SUFFIXES:
            write_checkpoint(partial, arrays)
        else:
            write_npz(partial, arrays)


def write_npz(path: Path, arrays: Iterable[tuple[str, Array | Streamed]]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, given in arrays:
            array = Streamed.of(given)
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                array.write(member)
