"""Scans and rewrites weight files in chunks, on several threads, in constant memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ...errors import InputError
from ...ir.dtypes import FP32, ITEM_SIZE
from ..tensors import Array, Record, header, numpy_dtype
from . import Weights
from .rounding import balanced, nearest

Advance = Callable[[int], None]
Result = TypeVar("Result")

# Small enough to stay in the cache, and large enough that threads seldom wait for the interpreter.
_CHUNK_BYTES = 2**21
_TASK_BYTES = 2**25
_MOST_THREADS = 8
_FEW_VALUES = 4096


class _Chunk(NamedTuple):
    record: Record
    offset: int
    nbytes: int


def _filter_bytes(record: Record) -> int:
    """The size of each filter that is to be balanced, or 0. One that no chunk holds is not."""
    nbytes = record.nbytes // record.shape[0] if record.is_balanced and record.size else 0
    return nbytes if nbytes <= _CHUNK_BYTES else 0


def as_written(record: Record, dtype: str | None) -> Array:
    """An fp32 weight in fp32, but balanced already if `write_weights` would do that for `dtype`."""
    values = record.read()
    if dtype is None or not _filter_bytes(record):
        return values
    filters = balanced(values.reshape(len(values), -1), numpy_dtype(dtype))
    return filters.astype(np.float32).reshape(values.shape)


def _tasks(records: Iterable[Record]) -> Iterator[list[_Chunk]]:
    """The chunks in order, in runs that are worth a thread's while. An empty tensor has one."""
    task, room = list[_Chunk](), _TASK_BYTES
    for record in records:
        step = _CHUNK_BYTES - _CHUNK_BYTES % (_filter_bytes(record) or 1)
        for offset in range(0, (nbytes := record.nbytes) or 1, step):
            task.append(_Chunk(record, offset, min(step, nbytes - offset)))
            if (room := room - task[-1].nbytes) <= 0:
                yield task
                task, room = [], _TASK_BYTES
    if task:
        yield task


def _in_parallel(
    records: Iterable[Record], work: Callable[[list[_Chunk]], Result], advance: Advance | None
) -> list[Result]:
    tasks, results = list(_tasks(records)), []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        try:
            for task, result in zip(tasks, pool.map(work, tasks), strict=True):
                results.append(result)
                if advance:
                    advance(sum(chunk.nbytes for chunk in task))
        finally:
            pool.shutdown(cancel_futures=True)
    return results


def _read(task: Iterable[_Chunk], most_bytes: int = _CHUNK_BYTES) -> Iterator[tuple[_Chunk, Array]]:
    """Each chunk with its bytes, which are valid until the next."""
    buffer = np.empty(most_bytes, np.uint8)
    for path, chunks in groupby(task, lambda chunk: chunk.record.path):
        with path.open("rb") as file:
            for chunk in chunks:
                record, offset, nbytes = chunk
                if record.held is not None:
                    yield chunk, record.held.ravel().view(np.uint8)[offset : offset + nbytes]
                    continue
                file.seek(record.data_start + offset)
                if file.readinto(data := buffer[:nbytes]) != nbytes:
                    raise InputError(f"{path} shrank while it was read.", "Run the command again.")
                if record.factors is not None:
                    with np.errstate(all="ignore"):
                        record.scale(data.view(np.float32), offset // ITEM_SIZE[FP32])
                yield chunk, data


def row_blocks(record: Record, width: int) -> Iterator[tuple[slice, Array]]:
    """An fp32 weight as rows of `width`, some at a time. Each block is valid until the next."""
    row_bytes = width * ITEM_SIZE[FP32]
    step = max(_CHUNK_BYTES // row_bytes, 1) * row_bytes
    chunks = (
        _Chunk(record, at, min(step, record.nbytes - at)) for at in range(0, record.nbytes, step)
    )
    for chunk, data in _read(chunks, step):
        block = data.view(np.float32).reshape(-1, width)
        first = chunk.offset // row_bytes
        yield slice(first, first + len(block)), block


def finite_peak(values: Array) -> float:
    """The largest finite magnitude, or 0."""
    if not values.size:
        return 0.0
    if values.size < _FEW_VALUES:  # one reduction, since the calls take longer than the work
        peak = float(np.maximum.reduce(abs(values), axis=None))
    else:
        peak = max(float(values.max()), -float(values.min()))
    if peak < np.inf:
        return peak
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def peaks(weights: Weights, advance: Advance | None = None) -> dict[str, float]:
    """The largest finite magnitude in each fp32 weight."""

    def scan(task: list[_Chunk]) -> list[tuple[str, float]]:
        with np.errstate(all="ignore"):
            return [(c.record.name, finite_peak(data.view(np.float32))) for c, data in _read(task)]

    found: dict[str, float] = {}
    records = (record for record in weights.records.values() if record.dtype == FP32)
    for part in _in_parallel(records, scan, advance):
        for name, peak in part:
            found[name] = max(found.get(name, 0.0), peak)
    return found


class _Place(NamedTuple):
    path: Path
    head: bytes
    data_start: int


def write_weights(
    weights: Weights,
    target: Callable[[str], Path],
    dtypes: Mapping[str, str],
    advance: Advance | None = None,
) -> None:
    """Writes each file to `target(name)`, rounding the records in `dtypes`."""
    places, ends = dict[str, _Place](), dict[Path, int]()
    for name, records in groupby(weights.records.values(), weights.file_name):
        (path := target(name)).touch()
        end = ends.get(path, 0)
        for record in records:
            dtype = dtypes.get(record.name, record.dtype)
            head = header(dtype, record.shape, record.prefix)
            places[record.name] = _Place(path, head, end + len(head))
            end += len(head) + record.size * ITEM_SIZE[dtype]
        ends[path] = end
    low_types = {dtype: numpy_dtype(dtype) for dtype in set(dtypes.values())}

    def rounded(record: Record, values: Array) -> Array:
        dtype = low_types[dtypes[record.name]]
        if width := _filter_bytes(record) // ITEM_SIZE[FP32]:
            return balanced(values.reshape(-1, width), dtype).ravel()
        return nearest(values, dtype)

    def copy(task: list[_Chunk]) -> None:
        for path, run in groupby(task, lambda chunk: places[chunk.record.name].path):
            with path.open("r+b") as file, np.errstate(all="ignore"):
                for number, ((record, offset, _), data) in enumerate(_read(run)):
                    if record.name in dtypes:
                        low = rounded(record, data.view(np.float32))
                        data, offset = low.view(np.uint8), offset // 2
                    _, head, data_start = places[record.name]
                    if not number:
                        file.seek(data_start + offset if offset else data_start - len(head))
                    file.writelines([data.data] if offset else [head, data.data])

    _in_parallel(weights.records.values(), copy, advance)
