"""Where saved state came from: its model, its step, and for a delta the state that it follows."""

from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from ..formats.tensors import Array
from ..options.transforms import Transform
from ..partition.placement import Count, Placement
from ..tables.key_index import mixed

# JSON as an array of bytes, so that whatever reads the file's other arrays can read it too.
ORIGIN = "ampify.origin"
NO_ROWS = "0" * 16


class InputColumns(msgspec.Struct, frozen=True, array_like=True):
    """Neighbouring columns of a layer's input that come from one feed, table or layer."""

    source: str
    width: Count


class ParameterRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What saved state says of one of its model's parameters."""

    shape: tuple[int, ...]
    trained: bool = True
    # For a table: the feeds that its ids come from.
    feeds: tuple[str, ...] = ()
    # For a layer's parameter: what its first axis runs over.
    inputs: tuple[InputColumns, ...] = ()


ModelRecord = dict[str, ParameterRecord]


class Link(msgspec.Struct, frozen=True):
    """The digests of a hash table before a delta and after it. None where one is not known."""

    parent: str | None = None
    digest: str | None = None


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """It holds no time and no path, so that equal jobs save equal files."""

    schema_version: Literal[1]
    step: Count
    model: ModelRecord
    # Whose private parameters the file holds.
    client: Count | None = None
    # Only in a delta: a link for each hash table.
    delta: dict[str, Link] | None = None
    features: dict[str, Transform] = {}
    # The parameters that --init lacked, or that are a client's own, and that no step has trained.
    untrained: tuple[str, ...] = ()

    def to_array(self) -> Array:
        return np.frombuffer(msgspec.json.encode(self), np.uint8)

    @staticmethod
    def from_array(array: Array) -> "Origin | None":
        """None if a script that changed every array of the file has changed this one too."""
        try:
            return msgspec.json.decode(array.tobytes(), type=Origin)
        except (msgspec.DecodeError, UnicodeError):
            return None


def rows_checksum(table: Placement, keys: Array, rows: Array) -> int:
    """A sum over the keys, so that neither their order nor their shards show in it."""
    # The counts in the first two columns decay without their rows being trained.
    weights = rows[:, 2:] if table.hashing and table.hashing.has_counters else rows
    bits = np.ascontiguousarray(weights, np.float32).view(np.uint32).astype(np.uint64)
    factors = mixed(np.arange(1, bits.shape[1] + 1)) | np.uint64(1)
    return int(mixed((bits @ factors + np.uint64(1)) ^ mixed(keys)).sum())


def table_digest(checksums: Iterable[int]) -> str:
    return f"{sum(checksums) % 2**64:016x}"
