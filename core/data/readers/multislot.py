"""Paddle's MultiSlot text: for each slot in turn, a count and then that many values."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...errors import InputError, did_you_mean, listed
from ...formats.tensors import Array
from ..samples import FeedColumn, Samples, offsets_of, spans
from ..schema import Schema, kept_key
from ..slot_map import SlotMap
from . import Faults
from .lines import Lines, Words, as_numpy, read_cells
from .text import LineParser
from .values import Slots, columns_of, kept_words, parsed_type, whole_numbers

_ZERO, _NO_DIGIT = ord("0"), np.uint8(0)
_LINES_PROBED = 20


def slot_counts(line: str) -> list[int] | None:
    """How many values each slot has, if this is a line of MultiSlot."""
    words, counts, at = line.split(), [], 0
    while at < len(words):
        if not (words[at].isdecimal() and len(words[at]) < 10 and int(words[at])):
            return None
        counts.append(int(words[at]))
        at += 1 + counts[-1]
    return counts if at == len(words) else None


class MultiSlotParser(LineParser):
    def __init__(self, path: Path, head: Lines, slots: SlotMap) -> None:
        schema = slots.schema
        self._fields = schema.fields()
        self._order = slots.order or _evident_order(path, head, schema)
        self.warnings = []
        if not slots.order and len({field.shape for field in self._fields}) < len(self._fields):
            self.warnings = [f"without --slots, the slots were read as {listed(self._order)}"]
        known = {name: place for place, name in enumerate(schema.names)}
        self._slots = Slots(self._fields, range(len(known)))
        self._places = self._slots.numbered([known.get(name) for name in self._order])
        self._kept = (slots if slots.order else SlotMap(self._order, schema)).kept_places(path)
        if lacking := [name for name in slots.needed if name not in self._order]:
            hint = did_you_mean(lacking[0], set(self._order) - set(schema.names))
            raise InputError(
                f"--slots leaves out {listed(lacking)}.",
                f"{hint}List every slot of a line, in order. Those that are no feeds are skipped.",
            )

    def parse(self, lines: pa.Array, faults: Faults) -> Samples:
        if self._kept:
            return self._parse_any(lines, faults)
        return self._parse_alike(lines, faults) or self._parse_any(lines, faults)

    def _parse_alike(self, lines: pa.Array, faults: Faults) -> Samples | None:
        """Lines that all have the same counts are a table, which pyarrow parses in one call."""
        counts = slot_counts(lines[0].as_py()) or []
        if len(counts) != len(self._order) or sum(counts) > len(lines):
            return None
        firsts = offsets_of(np.array(counts) + 1).tolist()
        types = dict.fromkeys(firsts[:-1], "uint32")
        places: dict[str, list[int]] = {field.name: [] for field in self._fields}
        for name, (first, after) in zip(self._order, pairwise(firsts), strict=True):
            places.get(name, []).extend(range(first + 1, after))
        for field in self._fields:
            types |= dict.fromkeys(places[field.name], parsed_type(field))
        try:
            cells = read_cells(lines, firsts[-1], types, delimiter=" ", quote_char=False)
        except pa.ArrowInvalid:
            return None
        found = (as_numpy(cells[first]) for first in firsts[:-1])
        if any((a != b).any() for a, b in zip(found, counts, strict=True)) or [] in places.values():
            return None
        columns: dict[str, FeedColumn] = {}
        for field in self._fields:
            own = [cells[place] for place in places[field.name]]
            values = own[0]
            if len(own) > 1:
                by_row = np.arange(len(own) * len(lines)).reshape(len(own), -1).T.ravel()
                values = pa.concat_arrays(own).take(by_row)
            columns |= columns_of(field, [(values, np.full(len(lines), len(own)))], faults)
        return Samples(columns, {})

    def _parse_any(self, lines: pa.Array, faults: Faults) -> Samples:
        words = Words(lines)
        pieces = words.between(words.starts, words.ends)
        starts, counts = self._walk(words, pieces, faults)
        values = spans(starts.T.ravel(), counts.T.ravel())
        places = np.repeat(np.tile(self._places, len(lines)), counts.T.ravel())
        by_field = np.zeros((len(self._fields) + 1, len(lines)), np.int64)
        for place, each in zip(self._places, counts, strict=True):
            by_field[place] += each
        samples = self._slots.samples(pieces, 2 * values, places, by_field, faults)
        for name, slot in self._kept.items():
            own = pieces.take(2 * spans(starts[slot], counts[slot]))
            samples.columns[kept_key(name)] = kept_words(own, counts[slot])
        return samples

    def _walk(self, words: Words, pieces: pa.Array, faults: Faults) -> tuple[Array, Array]:
        """For each slot and line, the word at which its values start, and how many they are."""
        at, ends = words.firsts[:-1], words.firsts[1:]
        starts, counts = np.empty((2, len(self._order), len(at)), np.int64)
        # Most counts are one digit, which needs no parser. Any other word gives 0 here.
        digits = words.data.take(words.starts) - _ZERO
        digits = np.append(digits * ((words.ends - words.starts == 1) & (digits <= 9)), _NO_DIGIT)
        for slot, name in enumerate(self._order):
            counts[slot] = digits.take(at)
            if not counts[slot].all() or (at + counts[slot] >= ends).any():
                counts[slot] = _counts(words, pieces, at, name, faults)
            starts[slot] = at + 1
            at = np.where(counts[slot], at + 1 + counts[slot], ends)
        long, last = np.flatnonzero(at < ends), self._order[-1]
        faults.add(long, lambda n: f"{words.shown(at[long[n]])} follows the last slot, {last}")
        return starts, counts


def _counts(words: Words, pieces: pa.Array, at: Array, name: str, faults: Faults) -> Array:
    """The count that each line has at the word `at`, or 0 where that line is bad."""
    left = words.firsts[1:] - at - 1
    counts = np.zeros_like(at)
    counts[left >= 0] = whole_numbers(pieces.take(2 * at[left >= 0]))[0]
    bad = np.flatnonzero((counts < 1) | (counts > left))

    def cause(n: int) -> str:
        row = bad[n]
        if left[row] < 0:
            return f"it ends before {name}"
        if counts[row] < 1:
            return f"the count of {name} is {words.shown(at[row])}, not a positive number"
        return f"{name} should have {counts[row]} values, and the line has {left[row]} left"

    if len(bad):
        faults.add(bad, cause)
        counts[bad] = 0
    return counts


def _evident_order(path: Path, head: Lines, schema: Schema) -> Sequence[str]:
    """The order in which the feeds were declared, or the only one that their widths allow."""
    probed = list(filter(None, map(slot_counts, head.texts[:_LINES_PROBED].to_pylist())))
    probed = [counts for counts in probed if len(counts) == len(probed[0])]
    slots = [set(counts) for counts in zip(*probed, strict=True)]
    fields = [field for field in schema.fields() if field.name not in schema.optional]
    fixed = {field.name: field.width for field in fields if not field.is_ragged}
    # The data for an exported model may have its labels, or not.
    for declared in (schema.order, [name for name in schema.order if name not in schema.unread]):
        pairs = zip(declared, slots, strict=False)
        if len(declared) == len(slots) and all(fixed[n] in own for n, own in pairs if n in fixed):
            return declared
    ragged = [field.name for field in fields if field.is_ragged]
    fitting = [[name for name in fixed if {fixed[name]} == counts] or ragged for counts in slots]
    if len(schema.unread) == fitting.count([]) == 1:
        fitting[fitting.index([])] = list(schema.unread)
    order = [names[0] for names in fitting if len(names) == 1]
    read = [name for name in order if name not in schema.unread]
    if len(order) == len(slots) and sorted(read) == sorted([*fixed, *ragged]):
        return order
    raise InputError(
        f"{path} is MultiSlot, which does not name its slots, and their order is not evident.",
        f"List them with --slots, as in --slots label,s1..s26,dense. The feeds are "
        f"{listed(schema.names)}.",
    )
