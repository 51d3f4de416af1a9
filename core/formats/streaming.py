"""Scans and rewrites weight files in chunks, on several threads, in constant memory."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..errors import InputError
from ..ir.dtypes import FP32, ITEM_SIZE
from .rounding import Rounder
from .tensors import Array, Record, header, numpy_dtype
from .weights import Weights

Advance = Callable[[int], None]

# Small enough to stay in a core's cache between the read and the cast.
_CHUNK_BYTES = 2**20
_MOST_THREADS = 8


class _Chunk(NamedTuple):
    record: Record
    offset: int
    nbytes: int


class _Lane:
    """One thread's buffers and open files."""

    def __init__(self) -> None:
        self.buffer = np.empty(_CHUNK_BYTES, np.uint8)
        self.spare = np.empty(_CHUNK_BYTES, np.uint8)
        self.rounder = Rounder(_CHUNK_BYTES // 4)
        self._files: dict[str, tuple[Path, BinaryIO]] = {}

    def file(self, path: Path, mode: str, position: int) -> BinaryIO:
        if mode in self._files and self._files[mode][0] != path:
            self._files.pop(mode)[1].close()
        if mode not in self._files:
            self._files[mode] = (path, path.open(mode))  # type: ignore[assignment]
        file = self._files[mode][1]
        file.seek(position)
        return file

    def read(self, chunk: _Chunk) -> Array:
        record, data = chunk.record, self.buffer[: chunk.nbytes]
        if record.held is not None:
            data[:] = record.held.ravel().view(np.uint8)[chunk.offset :][: chunk.nbytes]
            return data
        file = self.file(record.path, "rb", record.data_start + chunk.offset)
        if file.readinto(data) != chunk.nbytes:  # type: ignore[attr-defined]
            raise InputError(f"{record.path} shrank while it was read.", "Run the command again.")
        if record.factors is not None:
            record.scale(data.view(np.float32), chunk.offset // ITEM_SIZE[FP32])
        return data

    def close(self) -> None:
        with ExitStack() as stack:
            for _, file in self._files.values():
                stack.callback(file.close)


def _chunks(records: list[Record]) -> Iterator[_Chunk]:
    for record in records:
        for offset in range(0, record.nbytes, _CHUNK_BYTES):
            yield _Chunk(record, offset, min(_CHUNK_BYTES, record.nbytes - offset))


def _in_parallel(
    records: list[Record], work: Callable[[_Chunk, _Lane], None], advance: Advance | None
) -> None:
    chunks, lock = _chunks(records), threading.Lock()
    failures: list[BaseException] = []

    def run() -> None:
        try:
            with ExitStack() as stack, np.errstate(all="ignore"):
                lane = _Lane()
                stack.callback(lane.close)
                while not failures:
                    with lock:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    work(chunk, lane)
                    if advance:
                        advance(chunk.nbytes)
        except BaseException as error:
            failures.append(error)

    worthwhile = sum(record.nbytes for record in records) // (8 * _CHUNK_BYTES) + 1
    count = min(os.cpu_count() or 1, _MOST_THREADS, worthwhile)
    threads = [threading.Thread(target=run, daemon=True) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    run()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def finite_peak(values: Array) -> float:
    """The largest finite magnitude, or 0."""
    if not values.size:
        return 0.0
    peak = max(float(values.max()), -float(values.min()))
    if peak < np.inf:
        return peak
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def peaks(weights: Weights, advance: Advance | None = None) -> dict[str, float]:
    """The largest finite magnitude in each fp32 weight."""
    records = [record for record in weights.records.values() if record.dtype == FP32]
    found, lock = {record.name: 0.0 for record in records}, threading.Lock()

    def scan(chunk: _Chunk, lane: _Lane) -> None:
        peak = finite_peak(lane.read(chunk).view(np.float32))
        with lock:
            found[chunk.record.name] = max(found[chunk.record.name], peak)

    _in_parallel(records, scan, advance)
    return found


def write_weights(
    weights: Weights,
    target: Callable[[Record], Path],
    dtypes: Mapping[str, str],
    advance: Advance | None = None,
) -> None:
    """Writes each record to `target(record)`, rounding to nearest even those in `dtypes`."""
    places: dict[str, tuple[Path, int]] = {}
    lane, ends = _Lane(), dict[Path, int]()
    try:
        for record in weights.records.values():
            path, dtype = target(record), dtypes.get(record.name, record.dtype)
            if path not in ends:
                path.touch()
            start, head = ends.get(path, 0), header(dtype, record.shape, record.prefix)
            lane.file(path, "r+b", start).write(head)
            places[record.name] = (path, start + len(head))
            ends[path] = start + len(head) + record.size * ITEM_SIZE[dtype]
    finally:
        lane.close()
    low_types = {dtype: numpy_dtype(dtype) for dtype in set(dtypes.values())}

    def copy(chunk: _Chunk, lane: _Lane) -> None:
        data, offset = lane.read(chunk), chunk.offset
        if chunk.record.name in dtypes:
            rounded, offset = lane.spare[: chunk.nbytes // 2], offset // 2
            low = rounded.view(low_types[dtypes[chunk.record.name]])
            lane.rounder.round(data.view(np.float32), low)
            data = rounded
        path, start = places[chunk.record.name]
        lane.file(path, "r+b", start + offset).write(data.data)

    _in_parallel(list(weights.records.values()), copy, advance)
