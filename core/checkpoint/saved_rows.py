"""A hash table in a file of parameters: its rows as NAME, and their keys as NAME.keys."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..formats.tensors import Array
from ..partition.placement import Placement
from ..tables.usage import AGE, CLICKS, OLDEST, SHOWS
from .parameter_files import LoadedArrays, NamedArrays, is_finite
from .pieces import KeyedRows

# What follows a table's name. Only a delta has the last two.
KEYS, EVICTED, DECAYS = ".keys", ".evicted", ".decays"
# Each with its column of the usage.
COUNTS = {".shows": SHOWS, ".clicks": CLICKS, ".age": AGE}


@dataclass(frozen=True)
class SavedRows:
    """What one file gives a table. The rows are read only when `parts` is called."""

    table: str
    parts: Callable[[], Iterator[KeyedRows]]
    has_counts: bool = False
    evicted: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    is_delta: bool = False
    decays: tuple[float, ...] = ()


def rows_in_arrays(path: Path, table: Placement, arrays: Mapping[str, Array]) -> SavedRows | None:
    if table.name not in arrays and table.name + KEYS not in arrays:
        return None
    return rows_in_file(path, LoadedArrays(arrays), {name: name for name in arrays}, table)


def rows_in_file(
    path: Path, file: NamedArrays, names: Mapping[str, str], table: Placement
) -> SavedRows:
    """`names` has each array's name in the file, by its name in the program."""

    def read(name: str) -> Array:
        return file.read(names[name])

    def runs(name: str, shape: tuple[int, ...]) -> Iterator[Array]:
        return file.rows(names[name], shape)

    in_file = file.headers()
    headers = {name: in_file[saved] for name, saved in names.items()}
    name, (height, width) = table.name, table.shape
    is_keyed, is_delta = name + KEYS in headers, name + EVICTED in headers
    keys = _keys(path, name + KEYS, read(name + KEYS)) if is_keyed else None
    shape = (height if keys is None else len(keys), width)
    tensors = [name, *filter(headers.__contains__, table.state)]
    for tensor in tensors:
        found, dtype = headers.get(tensor, ((), "nothing"))
        if found != shape or "float" not in dtype:
            how = f"a row of {width} floats for each of its {shape[0]:,} keys"
            remedy = f"Give the rows as {name}, and a key for each of them as {name}{KEYS}."
            wanted = how if is_keyed else f"the declared {list(shape)}, and there are no keys"
            raise InputError(
                f"{path} holds {tensor} as {dtype} {list(found)}, not {wanted}.", remedy
            )
    sources = {tensor: partial(runs, tensor, shape) for tensor in tensors}
    for suffix in (suffix for suffix in COUNTS if name + suffix in headers):
        found, dtype = headers[name + suffix]
        if found != shape[:1] or "complex" in dtype:
            cause = f"{path} holds {name}{suffix} as {dtype} {list(found)}."
            raise InputError(cause, "Give one number for each key, or leave the array out.")
        sources[COUNTS[suffix]] = partial(runs, name + suffix, found)
    evicted = (
        _keys(path, name + EVICTED, read(name + EVICTED)) if is_delta else np.zeros(0, np.int64)
    )
    decays = read(name + DECAYS).real.ravel() if name + DECAYS in headers else np.ones(0)
    if len(decays) > OLDEST or not ((decays > 0) & (decays <= 1)).all():
        cause = f"{path} holds no factor from 0 to 1 for each day in {name}{DECAYS}."
        raise InputError(cause, "Give the file as --save-delta wrote it.")
    parts = partial(_parts, path, table, keys, sources)
    return SavedRows(name, parts, SHOWS in sources, evicted, is_delta, (*decays.tolist(),))


def _keys(path: Path, name: str, given: Array) -> Array:
    if given.size and (given.dtype.kind not in "iu" or given.shape[1:] not in ((), (1,))):
        cause = f"{path} holds {name} as {given.dtype} {list(given.shape)}."
        raise InputError(cause, "Give the keys as one list of int64 or uint64.")
    keys = given.astype(np.int64).ravel()
    rising = np.sort(keys)
    if len(twice := rising[1:][rising[1:] == rising[:-1]]):
        cause = f"{path} holds the key {twice.view(np.uint64)[0]} twice in {name}."
        raise InputError(cause, "Give each key once.")
    return keys


def _parts(
    path: Path,
    table: Placement,
    keys: Array | None,
    runs: Mapping[str, Callable[[], Iterator[Array]]],
) -> Iterator[KeyedRows]:
    name, start = table.name, 0
    for columns in _in_step({tensor: run() for tensor, run in runs.items()}):
        if tensor := next((t for t, rows in columns.items() if not is_finite(rows)), None):
            raise InputError(f"{path} holds NaN or infinity in {tensor}.", "Give an earlier file.")
        stop = start + len(columns[name])
        own = np.arange(start, stop, dtype=np.int64) if keys is None else keys[start:stop]
        columns |= {n: columns[n].ravel() for n in COUNTS.values() if n in columns}
        if AGE in columns:
            columns[AGE] = np.clip(columns[AGE].astype(float), 0, OLDEST)
        if keys is None and table.hashing and table.hashing.filters:
            # In an array, zeros stand for a key that the entry has not admitted.
            is_admitted = columns[name].any(axis=1)
            own, columns = own[is_admitted], {n: c[is_admitted] for n, c in columns.items()}
        yield KeyedRows(name, own, columns)
        start = stop


def _in_step(runs: Mapping[str, Iterator[Array]]) -> Iterator[dict[str, Array]]:
    """Arrays of other dtypes come in runs of other lengths."""
    held = {name: np.zeros(0) for name in runs}
    while True:
        held = {name: part if len(part) else next(runs[name], part) for name, part in held.items()}
        if not (count := min(map(len, held.values()))):
            return
        yield {name: part[:count] for name, part in held.items()}
        held = {name: part[count:] for name, part in held.items()}
