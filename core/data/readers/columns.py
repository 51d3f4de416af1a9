"""What CSV and Parquet share: named columns, whose cells hold one value, several or none."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...formats.tensors import Array
from ..data_files import partition_values
from ..samples import FeedColumn, Samples, run_sums
from ..schema import Field, kept_key
from ..slot_map import SlotMap
from . import Faults
from .lines import as_numpy, buffers_of, quoted, strings
from .values import Part, columns_of, kept_column, no_values

_SPACE, _COMMA = ord(" "), ord(",")
# Lists are written as 1 2, 1|2, 1^2 or [1, 2].
_SPACED = np.frombuffer(bytes.maketrans(b"\t\r\n,;|^[]", b" " * 9), np.uint8)

_DECIMAL_COMMA = r"^\s*[+-]?\d+,\d+([eE][+-]?\d+)?\s*$"
# These could be a thousand and more, or a number near 1.
_GROUPED_BY_COMMA = r"^\s*[+-]?[1-9]\d{0,2},\d{3}\s*$"
_GROUPED_BY_POINT = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"
_GROUPS_AND_FRACTION = r"^\s*[+-]?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|(,\d{3}){2,})\s*$"
# A list of whole numbers, in which bare commas stand beside another separator.
_MIXED_SEPARATORS = (
    r"^[^.]*(\d,\d[^.]*\d[ |;]+[+-]?\d|\d[ |;]+[+-]?\d+,\d|\d,\d+[ |;]+[+-]?\d)[^.]*$"
)


class Header:
    """Which of a file's columns fill each feed. A Hive folder such as site=3/ is one more."""

    def __init__(
        self, path: Path, names: Sequence[str], slots: SlotMap, kept: dict[str, int] | None = None
    ) -> None:
        """`kept` has the places of the kept columns, where the `names` do not tell them."""
        self._path, self._fields, self._width = path, slots.schema.fields(), len(names)
        written = {name.lower() for name in names}
        folders = {n: v for n, v in partition_values(path).items() if n.lower() not in written}
        self._constants, names = list(folders.values()), [*names, *folders]
        by_slot = slots.columns(names)
        # None stands for one of several slots, which the file may lack.
        self._places: dict[str, list[int | None]] = {}
        for slot, feed in slots.by_slot.items():
            self._places.setdefault(feed, []).extend(by_slot.get(slot, [None]))
        filled = {slots.by_slot[slot] for slot in by_slot}
        if absent := [feed for feed in slots.needed if feed not in filled]:
            raise slots.nothing_for(path, absent, names)
        for feed in slots.merged.keys() & slots.needed:
            if lacking := [slot for slot in slots.merged[feed] if slot not in by_slot]:
                raise slots.no_part(path, lacking[0])
        self._names = {place: names[place] for places in by_slot.values() for place in places}
        self.kept = kept or {
            name: names.index(own) for name, own in slots.kept_among(path, names).items()
        }
        self.used = sorted(p for p in {*self._names, *self.kept.values()} if p < self._width)
        self._has_decimal_commas = False

    def learn_decimal_mark(self, cells: Callable[[int], pa.Array]) -> None:
        """A cell such as 0,5 shows that 1,250 in the same file is no thousand."""
        for field in (field for field in self._fields if field.is_float):
            for place in self._places.get(field.name, ()):
                if place is not None and place < self._width and self._has_one_value(field):
                    own = cells(place)
                    is_plain = _match(own, _DECIMAL_COMMA) & ~_match(own, _GROUPED_BY_COMMA)
                    self._has_decimal_commas |= bool(is_plain.any())

    def _has_one_value(self, field: Field) -> bool:
        """Whether each of its columns holds one number, and never a list."""
        return not field.is_ragged and field.width == len(self._places[field.name])

    def samples(self, cells: Callable[[int], pa.Array], rows: int, faults: Faults) -> Samples:
        def part(field: Field, place: int | None) -> Part:
            if place is None:
                return no_values(rows)
            if place >= self._width:
                constant = _texts(pa.repeat(self._constants[place - self._width], rows))
                return self._values(field, constant, place)
            own = _decoded(cells(place))
            is_text = pa.types.is_large_string(own.type) and not field.hashing
            if is_text and field.is_key:
                return _whole_cells(own)
            if is_text and not self._has_decimal_commas and _are_plain_numbers(own):
                return own, np.ones(rows, np.int64)
            if is_text and (self._has_decimal_commas or (buffers_of(own)[0] == _COMMA).any()):
                own = self._with_decimal_points(own, field, faults)
            return self._values(field, own, place)

        columns: dict[str, FeedColumn] = {}
        for field in self._fields:
            parts = [part(field, place) for place in self._places.get(field.name, [None])]
            columns |= columns_of(field, parts, faults)
        for name, place in self.kept.items():
            is_folder = place >= self._width
            own = (
                pa.repeat(self._constants[place - self._width], rows) if is_folder else cells(place)
            )
            columns[kept_key(name)] = kept_column(own)
        return Samples(columns, {})

    def _with_decimal_points(self, cells: pa.Array, field: Field, faults: Faults) -> pa.Array:
        """A comma may part a list, mark decimals or group thousands. Refuses what is unclear."""

        def refuse(is_unclear: Array, problem: str) -> None:
            rows = np.flatnonzero(is_unclear)
            faults.add(rows, lambda n: f"{field.name} has {quoted(cells[rows[n]])}, {problem}")

        if not self._has_one_value(field):
            if field.is_float:
                could_be_one = _match(cells, _DECIMAL_COMMA) & field.is_ragged
                refuse(
                    could_be_one | _match(cells, _MIXED_SEPARATORS),
                    "where a comma could be a decimal comma or part a list; write decimals with a "
                    "point, and lists with spaces",
                )
            return cells
        is_unclear = _match(cells, _GROUPS_AND_FRACTION)
        if self._has_decimal_commas:
            is_unclear |= _match(cells, _GROUPED_BY_POINT)
        if not (self._has_decimal_commas and field.is_float):
            is_unclear |= _match(cells, _GROUPED_BY_COMMA)
        refuse(
            is_unclear,
            "where a decimal comma and a thousands separator cannot be told apart; write numbers "
            "with a decimal point alone",
        )
        return pc.if_else(
            _match(cells, _DECIMAL_COMMA), pc.replace_substring(cells, ",", "."), cells
        )

    def _values(self, field: Field, cells: pa.Array, place: int) -> Part:
        if part := values_in(field, cells):
            return part
        raise InputError(
            f"{self._path} holds {cells.type} in the column {self._names[place]}.",
            "Save it as numbers or text, or as lists of them.",
        )


def values_in(field: Field, cells: pa.Array) -> Part | None:
    """None for cells of a type that fills no feed. Hashing has its own way of splitting text."""
    cells, types = _decoded(cells), pa.types
    kind = cells.type
    if hasattr(kind, "value_field"):  # a list of any layout
        inner = values_in(field, cells.flatten())
        lengths = as_numpy(pc.list_value_length(cells).fill_null(0))
        return inner and (inner[0], run_sums(inner[1], lengths))
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if field.hashing and (is_number or types.is_large_string(kind) or types.is_date(kind)):
        return cells, np.ones(len(cells), np.int64)
    if is_number:
        return cells.drop_null(), as_numpy(cells.is_valid()).astype(np.int64)
    return _words(cells) if types.is_large_string(kind) else None


def arrow_cells(name: str, given: Any) -> pa.Array:
    """A caller's value for each sample, or list of values. NaN is a missing one, as in pandas."""
    if isinstance(given, str | bytes) or not isinstance(given, Collection):
        raise InputError(f"{name} is a single value.", "Give a list, with one for each sample.")
    values = given.tolist() if isinstance(given, np.ndarray) and given.ndim > 1 else given
    try:
        cells = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        # Numbers beside text, lists beside single values, or keys from 2^63 up.
        cells = pa.array(map(_as_texts, values), pa.list_(pa.large_string()))
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _as_texts(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    return ["" if item is None or item != item else str(item) for item in items]


def _are_plain_numbers(cells: pa.Array) -> bool:
    """Whether no cell is empty, or has more in it than digits, points and minus signs."""
    data, offsets = buffers_of(cells)
    return bool(np.diff(offsets).all() and data.min() >= ord("-") and data.max() <= ord("9"))


def _match(cells: pa.Array, pattern: str) -> Array:
    return as_numpy(pc.match_substring_regex(cells, pattern))


def _decoded(cells: pa.Array) -> pa.Array:
    """Text of every kind as large_string, and numbers in a type that pyarrow computes with."""
    kind, types = cells.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(cells.storage)
    if types.is_dictionary(kind):
        return _decoded(cells.dictionary_decode())
    if types.is_float16(kind):
        return pa.array(as_numpy(cells).astype(np.float32), mask=as_numpy(cells.is_null()))
    if types.is_decimal(kind):
        # Zero is written as 0E-10, or by an older pyarrow as 0.E-10.
        return pc.replace_substring_regex(_texts(cells), r"^0\.?E-\d+$", "0")
    is_text = "string" in str(kind) or "binary" in str(kind)
    return _texts(cells) if types.is_null(kind) or (is_text and not kind.num_fields) else cells


def _texts(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.large_string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # bytes that are no UTF-8
        given = (cell or b"" for cell in cells.to_pylist())
        texts = (c.decode(errors="backslashreplace") if isinstance(c, bytes) else c for c in given)
        return pa.array(texts, pa.large_string())


def _whole_cells(cells: pa.Array) -> Part:
    """An id is all that its cell holds, spaces and commas included."""
    cells = pc.utf8_trim_whitespace(cells)
    is_filled = pc.not_equal(cells, "")
    return cells.filter(is_filled), as_numpy(is_filled).astype(np.int64)


def _words(cells: pa.Array) -> Part:
    data, offsets = buffers_of(cells)
    data = _SPACED.take(data)
    words, counts = cells, np.ones(len(cells), np.int64)
    if (data == _SPACE).any():
        lists = pc.ascii_split_whitespace(strings(data, offsets))
        words, counts = lists.flatten(), np.diff(as_numpy(lists.offsets))
    filled = np.diff(buffers_of(words)[1]) > 0
    if filled.all():
        return words, counts.astype(np.int64, copy=False)
    return words.filter(pa.array(filled)), run_sums(filled, counts)
