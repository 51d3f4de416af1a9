"""Turns what a file holds for one feed into that feed's column, and finds the bad rows."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...formats.tensors import Array
from ..samples import FeedColumn, Samples, offsets_of, run_sums
from ..schema import Field, unhashed_key
from . import Faults, hashing_advice
from .hashing import hashed_part
from .lines import as_numpy, buffers_of, quoted

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

_WHOLE = r"^(?P<sign>[+-]?)0*(?P<digits>\d{1,20})(?:\.0*)?$"
_SCIENTIFIC = r"^[+-]?\d\.?(?P<fraction>\d*)[eE]\+?(?P<power>\d{1,2})$"
_HEX = r"^0[xX][0-9a-fA-F]{1,16}$"
_MINUS = ord("-")

# What one slot or column holds: values, as text or as numbers, and how many each row has.
Part = tuple[pa.Array, Array]


class Slots:
    """Where the values of a line go. Each of `owners` is a slot, by the place of its field."""

    def __init__(self, fields: Sequence[Field], owners: Sequence[int]) -> None:
        self._fields, self._owners = fields, owners

    def numbered(self, slots: Sequence[int | None]) -> Array:
        """Slots in the dtype that sorts fastest. One that is skipped comes behind the last."""
        skipped = len(self._owners)
        return np.array([skipped if s is None else s for s in slots], np.min_scalar_type(skipped))

    def samples(
        self, texts: pa.Array, words: Array, slots: Array, counts: Array, faults: Faults
    ) -> Samples:
        """`texts[words[n]]` belongs to the slot `slots[n]`. `counts` is slots by rows.

        Text is converted in the order of the file: slot by slot, it would miss the cache.
        """
        parts: list[list[Part]] = [[] for _ in self._fields]
        kinds = [parsed_type(self._fields[owner]) for owner in self._owners]
        for kind in dict.fromkeys(kinds):
            is_chosen = [own == kind for own in kinds]
            chosen = np.flatnonzero(np.array([*is_chosen, False]).take(slots))
            values = texts.take(words.take(chosen))
            values = values if kind == "large_string" else _converted(values, kind == "float64")
            values, start = values.take(np.argsort(slots.take(chosen), kind="stable")), 0
            for slot in np.flatnonzero(is_chosen).tolist():
                stop = start + counts[slot].sum()
                parts[self._owners[slot]].append((values[start:stop], counts[slot]))
                start = stop
        columns: dict[str, FeedColumn] = {}
        for field, own in zip(self._fields, parts, strict=True):
            columns |= columns_of(field, own or [no_values(counts.shape[1])], faults)
        return Samples(columns, {})


def parsed_type(field: Field) -> str:
    """The Arrow type that a text file's words for this field are tried as."""
    if field.hashing:
        return "large_string"
    return "float64" if field.is_float else "uint64"


def no_values(rows: int) -> Part:
    return pa.array([], pa.int64()), np.zeros(rows, np.int64)


def kept_column(cells: pa.Array) -> FeedColumn:
    """As Python's objects, since NumPy would make floats of integers among which one is missing."""
    if pa.types.is_large_string(cells.type):
        return FeedColumn(as_numpy(cells))
    return FeedColumn(np.fromiter(cells.to_pylist(), object, len(cells)))


def kept_words(words: pa.Array, counts: Array) -> FeedColumn:
    """Each row's `counts[n]` words, with spaces between them."""
    lists = pa.LargeListArray.from_arrays(offsets_of(counts), pc.ascii_trim_whitespace(words))
    return kept_column(pc.binary_join(lists, pa.scalar(" ", pa.large_string())))


def _converted(texts: pa.Array, is_float: bool) -> pa.Array:
    """The numbers, or the text if any of it needs a closer look."""
    try:
        if is_float:
            return texts.cast("float64")
        return texts.cast("int64" if (buffers_of(texts)[0] == _MINUS).any() else "uint64")
    except pa.ArrowInvalid:
        return texts


def columns_of(field: Field, parts: Sequence[Part], faults: Faults) -> dict[str, FeedColumn]:
    """The feed's, and beside a hashed one that tells samples apart, its keys."""
    columns = {field.name: column_of(field, parts, faults)}
    if field.hashing and field.is_key:
        as_key = replace(field, dtype="int64", limit=None, hashing=None)
        columns[unhashed_key(field.name)] = column_of(as_key, list(map(_present, parts)), faults)
    return columns


def _present(part: Part) -> Part:
    """Without the values that are missing."""
    given, counts = part
    if pa.types.is_date(given.type) or pa.types.is_large_string(given.type):
        given = pc.utf8_trim_whitespace(given.cast(pa.large_string()).fill_null(""))
        is_present = as_numpy(pc.not_equal(given, ""))
    else:
        is_present = ~as_numpy(given.is_null(nan_is_null=True))
    return given.filter(pa.array(is_present)), run_sums(is_present, counts)


def column_of(field: Field, parts: Sequence[Part], faults: Faults) -> FeedColumn:
    """Each row takes its values from the parts in their order."""
    if field.label:
        is_given = np.array([counts > 0 for _, counts in parts])
        lacking = np.flatnonzero(~(is_given.any(0) if field.is_ragged else is_given.all(0)))
        faults.add(lacking, lambda _: f"it has no value for {field.name}")
    if field.hashing:
        each = None if field.is_ragged or field.width % len(parts) else field.width // len(parts)
        found = [hashed_part(field, given, counts, each, faults) for given, counts in parts]
    else:
        found = [(_checked(field, given, counts, faults), counts) for given, counts in parts]
    values, counts = found[0] if len(found) == 1 else _side_by_side(field, found)
    width = field.width
    fits = (counts % width == 0) & (counts > 0) if field.is_ragged else counts == width
    if not fits.all():
        wrong = np.flatnonzero(~fits & (counts > 0))
        wanted = f"a multiple of {width}" if field.is_ragged else width
        faults.add(
            wrong, lambda n: f"{field.name} has {counts[wrong[n]]} values, and takes {wanted}"
        )
        values, counts = _filled(field, values[np.repeat(fits, counts)], counts * fits, width)
    levels = (offsets_of(counts // width),) if field.is_ragged else ()
    padding = field.default if field.is_padded else None
    return FeedColumn(values.reshape(-1, *field.shape), levels, padding)


def _filled(
    field: Field, values: Array, counts: Array, width: int, among: Array | bool = True
) -> tuple[Array, Array]:
    """Gives each row that has no value its default, `width` times."""
    is_empty = (counts == 0) & among
    places = np.repeat(offsets_of(counts)[:-1][is_empty], width)
    return np.insert(values, places, field.default), np.where(is_empty, width, counts)


def _side_by_side(field: Field, parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if not field.is_ragged and field.width % len(parts) == 0:
        # A part that is missing keeps its place, so that the others stay in theirs.
        width = field.width // len(parts)
        parts = [part if part[1].all() else _filled(field, *part, width) for part in parts]
    elif not field.is_ragged:
        is_begun = np.any([counts for _, counts in parts], axis=0)
        parts = [_filled(field, values, counts, 1, is_begun) for values, counts in parts]
    counts = np.sum([counts for _, counts in parts], axis=0)
    if all((each == 1).all() for _, each in parts):
        return np.stack([values for values, _ in parts], axis=1).ravel(), counts
    rows = np.concatenate([np.repeat(np.arange(len(counts)), each) for _, each in parts])
    return np.concatenate([values for values, _ in parts])[np.argsort(rows, kind="stable")], counts


def _checked(field: Field, given: pa.Array, counts: Array, faults: Faults) -> Array:
    def refuse(valid: Array, problem: str) -> None:
        if not valid.all():
            places = np.flatnonzero(~valid)
            rows = np.searchsorted(offsets_of(counts), places, side="right") - 1
            faults.add(rows, lambda n: f"{field.name} has {quoted(given[places[n]])}, {problem}")

    dtype = np.dtype(field.dtype)
    if field.is_float:
        with np.errstate(over="ignore"):
            values = _floats(given).astype(dtype)
        refuse(np.isfinite(values), "which is no finite number")
    else:
        values, valid = whole_numbers(given)
        if field.is_key and not valid.all() and pa.types.is_large_string(given.type):
            values[~valid] = [_word_key(w) for w in given.filter(pa.array(~valid)).to_pylist()]
        elif field.label or not pa.types.is_large_string(given.type):
            refuse(valid, "which is no whole number of 64 bits")
        else:
            refuse(valid, f"which is no whole number of 64 bits; {hashing_advice(field.name)}")
    if field.label:
        refuse(field.label.takes(values), field.label.problem())
    if field.limit is not None:
        refuse(values.view(np.uint64) < field.limit, f"for a table of {field.limit:,} rows")
    if dtype != values.dtype:
        refuse(values.astype(dtype) == values, f"which {dtype} cannot hold")
    return values.astype(dtype, copy=False)


def keys_of(texts: Array) -> Array:
    """The keys that those ids would have in a file of text."""
    words = np.char.decode(texts, errors="backslashreplace") if texts.dtype.kind == "S" else texts
    given = pc.utf8_trim_whitespace(pa.array(words.ravel().tolist(), pa.large_string()))
    values, valid = whole_numbers(given)
    values[~valid] = [_word_key(word) for word in given.filter(pa.array(~valid)).to_pylist()]
    return values.reshape(texts.shape)


def _word_key(word: object) -> int:
    return int.from_bytes(sha256(str(word).encode()).digest()[:8], "little", signed=True)


def _floats(given: pa.Array) -> Array:
    """NaN stands for what is no number."""
    try:
        numbers = given.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        given = _without_flags(given)
        numbers = pc.if_else(pc.match_substring_regex(given, NUMBER), given, None).cast("float64")
    return as_numpy(numbers)


def _without_flags(texts: pa.Array) -> pa.Array:
    """Reads True and False, as pandas and spreadsheets write them, as 1 and 0."""
    flags = pc.index_in(pc.ascii_lower(texts), pa.array(["false", "true"], pa.large_string()))
    return pc.coalesce(flags.cast(pa.large_string()), texts)


def whole_numbers(given: pa.Array) -> tuple[Array, Array]:
    """The numbers as int64, to which keys from 2^63 up wrap around, and which of them are valid."""
    if pa.types.is_floating(given.type):
        floats = as_numpy(given)
        valid = (floats == np.floor(floats)) & (abs(floats) <= 2 ** np.finfo(floats.dtype).nmant)
        return np.where(valid, floats, 0).astype(np.int64), valid
    if pa.types.is_large_string(given.type):
        given = _converted(given, is_float=False)
    if pa.types.is_large_string(given.type):
        return _carefully(given)
    numbers = as_numpy(given)
    signed = numbers.view(np.int64) if numbers.dtype == np.uint64 else numbers
    return signed.astype(np.int64, copy=False), np.ones(len(given), bool)


def _carefully(texts: pa.Array) -> tuple[Array, Array]:
    """For text with a fault in it, or with forms such as 1.0 and +1, or both kinds of key."""
    texts = _without_flags(texts)
    match = pc.extract_regex(texts, _WHOLE)
    is_negative = as_numpy(pc.equal(match.field("sign"), "-"))
    largest = pa.array(np.where(is_negative, f"{2**63:020}", f"{2**64 - 1}")).cast("large_string")
    fits = pc.less_equal(pc.ascii_lpad(match.field("digits"), 20, "0"), largest)
    digits = pc.if_else(pc.and_(match.is_valid(), fits), match.field("digits"), None)
    digits = pc.if_else(pc.match_substring_regex(texts, _HEX), texts, digits)
    values = as_numpy(digits.cast("uint64").fill_null(0)).view(np.int64)
    values, valid = np.where(is_negative, -values, values), as_numpy(digits.is_valid())
    if not valid.all():
        # NumPy writes 3 as 3.000000000000000000e+00. A spreadsheet's 1.23457E+11 has lost digits.
        parts = pc.extract_regex(texts, _SCIENTIFIC)
        exponents = as_numpy(pc.if_else(parts.is_valid(), parts.field("power"), "99").cast("int64"))
        is_exact = exponents <= np.minimum(as_numpy(pc.binary_length(parts.field("fraction"))), 15)
        numbers, is_whole = whole_numbers(pc.if_else(is_exact, texts, "0.5").cast("float64"))
        values, valid = np.where(is_whole, numbers, values), valid | is_whole
    return values, valid
