"""`slot:value` and `value:slot`: any order, with repeats, and slots that are missing or unknown."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...formats.tensors import Array
from ..samples import Samples
from ..schema import Schema, absence_warnings, feeds_by_slot
from . import Faults, SampleBlock
from .lines import Lines, Words, as_numpy, read_lines
from .values import samples_of

_COLON = ord(":")


class Pairs:
    """The words of some lines, each cut at its colon."""

    def __init__(self, lines: pa.Array, is_reversed: bool) -> None:
        self.words = words = Words(lines)
        colons = np.flatnonzero(words.data == _COLON)
        if len(colons) != len(words.starts) or not self._within(colons).all():
            # A value may have colons of its own, so the one next to the name counts.
            around = np.concatenate([[-1], colons, [-1]])
            edges = words.ends if is_reversed else words.starts
            colons = around[np.searchsorted(colons, edges) + (not is_reversed)]
        self.has_colon = self._within(colons)
        before = np.where(self.has_colon, colons, words.starts)
        self.pieces = words.between(words.starts, before, before + 1, words.ends)
        self._name, self._value = (2, 0) if is_reversed else (0, 2)

    def _within(self, colons: Array) -> Array:
        within: Array = (self.words.starts <= colons) & (colons < self.words.ends)
        return within

    def names(self) -> pa.Array:
        return self.pieces.take(np.arange(self._name, len(self.pieces), 4))

    def values(self) -> Array:
        """Their places among the pieces."""
        return np.arange(self._value, len(self.pieces), 4)


class SlotsReader:
    def __init__(
        self, path: Path, head: Lines, schema: Schema, slots: Sequence[str], is_reversed: bool
    ) -> None:
        by_slot = feeds_by_slot(slots, schema)
        self._fields, self._is_reversed = schema.fields(), is_reversed
        self._slots = pa.array(list(by_slot), pa.large_string())
        self._places = schema.places([*by_slot.values(), None])
        pairs = Pairs(head.texts, is_reversed)
        seen = pairs.names().filter(pa.array(pairs.has_colon)).unique().to_pylist()
        filled = {by_slot[name] for name in seen if name in by_slot}
        self.warnings = absence_warnings(str(path), seen, filled, schema)

    def blocks(self, path: Path, size: int) -> Iterator[SampleBlock]:
        return (lines.block(path, self._parse) for lines in read_lines(path, size))

    def _parse(self, lines: pa.Array, faults: Faults) -> Samples:
        pairs = Pairs(lines, self._is_reversed)
        rows = np.repeat(np.arange(len(lines)), np.diff(pairs.words.firsts))
        form = "value:slot" if self._is_reversed else "slot:value"
        bare = np.flatnonzero(~pairs.has_colon)
        faults.add(rows[bare], lambda n: f"{pairs.words.shown(bare[n])} is not {form}")
        known = pc.index_in(pairs.names(), self._slots).fill_null(len(self._slots))
        places, fields = self._places[as_numpy(known)], len(self._fields)
        cells = places.astype(np.int64) * len(lines) + rows
        counts = np.bincount(cells, minlength=(fields + 1) * len(lines)).reshape(fields + 1, -1)
        strange = np.flatnonzero(counts[:fields].sum(axis=0) == 0)
        faults.add(strange, lambda _: "it has none of the program's slots")
        return samples_of(self._fields, pairs.pieces, pairs.values(), places, counts, faults)
