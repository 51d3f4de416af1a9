"""`slot:value` and `value:slot`: any order, with repeats, and slots that are missing or unknown."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError, listed
from ...formats.tensors import Array
from ..data_files import partition_values
from ..samples import FeedColumn, Samples
from ..schema import kept_key
from ..slot_map import SlotMap
from . import BLOCK_BYTES, Faults
from .lines import Lines, Words, as_numpy, read_lines
from .text import LineParser, TextFile
from .values import Slots, kept_column, kept_words

_COLON = ord(":")
# A slot is common if this share of some files' lines have it.
_COMMON_SHARE = 0.1
# A file lacks a common slot by chance only if it should have had it on fewer lines than this.
_CHANCE_LINES = 10
# Data of fewer lines may well lack a slot of ids altogether.
_FEW_LINES = 100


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


class SlotsParser(LineParser):
    def __init__(self, path: Path, head: Lines, slots: SlotMap, is_reversed: bool) -> None:
        self._is_reversed = is_reversed
        self._names = pa.array(list(slots.by_slot), pa.large_string())
        fields = {name: place for place, name in enumerate(slots.schema.names)}
        self._slots = Slots(slots.schema.fields(), [fields[n] for n in slots.by_slot.values()])
        self._numbers = self._slots.numbered([*range(len(self._names)), None])
        counts = self.lines_by_slot(head)
        folders = partition_values(path)
        self._kept = slots.kept_among(path, list(counts | folders))
        self._kept_folders = {slot: value for slot, value in folders.items() if slot not in counts}
        self._partitions = {
            slot: value
            for slot, value in folders.items()
            if slot in slots.by_slot and slot not in counts
        }
        # The share of the file's first lines that have each slot.
        self.shares = {slot: count / len(head.numbers) for slot, count in counts.items()}
        self.shares |= dict.fromkeys(self._partitions, 1.0)
        self._partitions = {slot: value for slot, value in self._partitions.items() if value}

    def lines_by_slot(self, lines: Lines) -> dict[str, int]:
        """About how many of the lines have each slot."""
        pairs = Pairs(lines.texts, self._is_reversed)
        found = pairs.names().filter(pa.array(pairs.has_colon)).value_counts().to_pylist()
        return {slot["values"]: min(slot["counts"], len(lines.numbers)) for slot in found}

    def parse(self, lines: pa.Array, faults: Faults) -> Samples:
        form = "{1}:{0}" if self._is_reversed else "{0}:{1}"
        if self._partitions:
            added = " ".join(form.format(*pair) for pair in self._partitions.items())
            lines = pc.binary_replace_slice(lines, 0, 0, f"{added} ")
        pairs = Pairs(lines, self._is_reversed)
        rows = np.repeat(np.arange(len(lines)), np.diff(pairs.words.firsts))
        bare, wanted = np.flatnonzero(~pairs.has_colon), form.format("slot", "value")
        faults.add(rows[bare], lambda n: f"{pairs.words.shown(bare[n])} is not {wanted}")
        count = len(self._names)
        slots = self._numbers[as_numpy(pc.index_in(pairs.names(), self._names).fill_null(count))]
        cells = slots.astype(np.int64) * len(lines) + rows
        counts = np.bincount(cells, minlength=(count + 1) * len(lines)).reshape(count + 1, -1)
        unrelated = np.flatnonzero(counts[:count].sum(axis=0) == len(self._partitions))
        faults.add(unrelated, lambda _: "it has none of the program's slots")
        samples = self._slots.samples(pairs.pieces, pairs.values(), slots, counts, faults)
        for name, slot in self._kept.items():
            samples.columns[kept_key(name)] = self._kept_column(slot, pairs, rows, len(lines))
        return samples

    def _kept_column(self, slot: str, pairs: Pairs, rows: Array, lines: int) -> FeedColumn:
        """`rows` has the line of each word."""
        if slot in self._kept_folders:
            return kept_column(pa.repeat(self._kept_folders[slot], lines))
        own = as_numpy(pc.equal(pairs.names(), slot))
        words = pairs.pieces.take(pairs.values()[own])
        return kept_words(words, np.bincount(rows[own], minlength=lines))


class SlotsFile(TextFile):
    def __init__(self, path: Path, head: Lines, slots: SlotMap, is_reversed: bool) -> None:
        self._slots_parser = parser = SlotsParser(path, head, slots, is_reversed)
        super().__init__(path, parser)
        self.shares = parser.shares

    @cached_property
    def all_slots(self) -> set[str]:
        """Reads the whole file, so it is asked only before the file would be refused."""
        blocks = map(self._slots_parser.lines_by_slot, read_lines(self.path, BLOCK_BYTES))
        return set(self.shares).union(*blocks)


def check_slots(files: Sequence[SlotsFile], slots: SlotMap) -> list[str]:
    """Refuses a file that lacks a slot, unless that slot may just be rare. Returns warnings."""
    shares: dict[str, list[float]] = {}
    for file in files:
        for slot, share in file.shares.items():
            shares.setdefault(slot, []).append(share)
    absent = _absent_feeds(files, slots, shares)
    needed = set(slots.needed)
    expected = {
        slot: sum(own) / len(own)
        for slot, own in shares.items()
        if slots.by_slot.get(slot) in needed
    }
    for file in files:
        # A name that only this file has suggests that a slot was renamed.
        has_own_name = any(len(shares[s]) < len(files) for s in file.shares.keys() - slots.by_slot)
        for slot in (slot for slot in expected if slot not in file.shares):
            is_common = expected[slot] >= _COMMON_SHARE
            is_missed = is_common and (has_own_name or expected[slot] * file.rows >= _CHANCE_LINES)
            if is_missed and slot not in file.all_slots:
                raise _unlike_others(file, slot, slots, files)
    return [f"the data has no {listed(absent)}, which read as missing"] if absent else []


def _absent_feeds(
    files: Sequence[SlotsFile], slots: SlotMap, shares: Mapping[str, Sequence[float]]
) -> list[str]:
    """The feeds of ids that a few lines lack. Any other that no line has is misnamed, or lost."""
    schema, by_slot = slots.schema, slots.by_slot
    filled = {by_slot[slot] for slot in shares if slot in by_slot}
    absent = [name for name in slots.needed if name not in filled]
    ids = {f.name for f in schema.feeds if not f.is_float and f.name not in schema.labels}
    is_few = sum(file.rows for file in files) < _FEW_LINES
    may_be_rare = ids if ids & filled and is_few else set()
    # Of several slots that fill one feed side by side, none is rare.
    fixed = {field.name for field in schema.fields() if not field.is_ragged} - ids
    merged = slots.merged.keys() & fixed
    parts = [s for s, f in by_slot.items() if f in merged - slots.may_lack and s not in shares]
    for file in files:
        if not (absent or parts):
            break
        filled |= {by_slot[slot] for slot in file.all_slots if slot in by_slot}
        absent = [name for name in absent if name not in filled]
        parts = [slot for slot in parts if slot not in file.all_slots]
    if doubted := [name for name in absent if name not in may_be_rare]:
        raise slots.nothing_for(files[0].path, doubted, list(shares))
    if parts:
        raise slots.no_part(files[0].path, parts[0])
    return absent


def _unlike_others(
    file: SlotsFile, slot: str, slots: SlotMap, files: Sequence[SlotsFile]
) -> InputError:
    other = next(other for other in files if slot in other.shares)
    instead = [name for name in file.shares if name not in other.shares]
    remedy = f"It has {listed(instead)} instead. " if instead else ""
    remedy += "Give every file the same slots, or leave this one out of --data."
    if (feed := slots.by_slot[slot]) not in slots.schema.labels:
        remedy += f" If {slot} is meant to be missing, give --slots ={feed}."
    return InputError(f"{file.path} has no slot {slot}, which {other.path} has.", remedy)
