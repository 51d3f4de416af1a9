"""`--feature FEEDS=hash`: from what a column holds to its words, and from those to ids.

docs/features.md states these rules for servers in other languages. Trained tables depend on them,
so they must never change. Each distinct text of a block is looked at once.
"""

from itertools import repeat
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh64_intdigest

from ...formats.tensors import Array
from ...options.transforms import Hash
from ..samples import offsets_of, run_sums, spans
from ..schema import Field
from . import Faults
from .lines import as_numpy, buffers_of, quoted

_BLANKS = " \t\r\n"
_SEPARATORS = f"{_BLANKS},;|^[]"
_FLAGS = pa.array(["false", "true"], pa.large_string())


def _bytes_among(characters: str) -> Array:
    """For each byte, whether it is one of those or no ASCII."""
    return np.isin(np.arange(256), list(characters.encode())) | (np.arange(256) > 127)


# Text without these bytes is its own word. Only true and false have a u or an l.
_MAY_CHANGE = _bytes_among(f"{_BLANKS}.uUlL")
_MAY_SPLIT = _bytes_among(f"{_SEPARATORS}'\"")


def hash_words(words: pa.Array, transform: Hash) -> Array:
    """XXH64 of each word, with XXH64 of the salt as its seed."""
    seed = xxh64_intdigest(transform.salt.encode())
    digests = map(xxh64_intdigest, as_numpy(words.cast(pa.large_binary())), repeat(seed))
    keys = np.fromiter(digests, np.uint64, len(words))
    rows, padding = transform.rows, transform.padding
    if rows is None:
        return keys.view(np.int64)
    if padding is None or padding >= rows:
        return (keys % np.uint64(rows)).view(np.int64)
    ids: Array = (keys % np.uint64(rows - 1)).view(np.int64)
    ids += ids >= padding
    return ids


def hashed_part(
    field: Field, given: pa.Array, counts: Array, width: int | None, faults: Faults
) -> tuple[Array, Array]:
    """The ids of one slot or column, and how many each row has. Row `n` has `counts[n]` values.

    A row with just the `width` values that are wanted has a word in each. The values of any other
    are lists. With a `width`, every row gets that many ids.
    """
    assert field.hashing
    encoded = given.dictionary_encode(null_encoding="encode")
    places, (texts, problems) = as_numpy(encoded.indices), _texts(encoded.dictionary)
    for is_bad, problem in problems:
        bad = np.flatnonzero(is_bad.take(places))
        rows = np.searchsorted(offsets_of(counts), bad, side="right") - 1
        causes = [f"{field.name} has {quoted(given[place])}, {problem}" for place in bad.tolist()]
        faults.add(rows, causes.__getitem__)
    is_whole = np.repeat(counts == (width or -1), counts)
    ids = _ids(field, texts) if is_whole.any() else np.zeros(0, np.int64)
    if is_whole.all():
        return ids.take(places) if len(ids) else ids, counts
    words, lengths = _split(texts)
    starts = np.where(is_whole, places, len(ids) + offsets_of(lengths).take(places))
    sizes = np.where(is_whole, 1, lengths.take(places))
    values = np.concatenate([ids, _ids(field, words)]).take(spans(starts, sizes))
    counts = run_sums(sizes, counts)
    return _fitted(field, values, counts, width, faults) if width else (values, counts)


def _fitted(
    field: Field, values: Array, counts: Array, width: int, faults: Faults
) -> tuple[Array, Array]:
    """Each row's list, cut or padded to `width` ids."""
    assert field.hashing
    if not field.hashing.keep:
        long = np.flatnonzero(counts > width)
        advice = f"; to cut lists short, convert with --feature {field.name}=hash:keep=first"
        wanted = f"and takes {width}{advice if field.width > 1 else ''}"
        faults.add(long, lambda n: f"{field.name} has {counts[long[n]]} values, {wanted}")
    sizes, offsets = np.minimum(counts, width), offsets_of(counts)
    starts = offsets[1:] - sizes if field.hashing.keep == "last" else offsets[:-1]
    rows = np.full((len(counts), width), int(field.default), values.dtype)
    rows[np.arange(width) < sizes[:, None]] = values.take(spans(starts, sizes))
    return rows.ravel(), np.full(len(counts), width)


def _ids(field: Field, texts: pa.Array) -> Array:
    """An empty text is a missing value."""
    assert field.hashing
    words = _words(texts)
    ids = hash_words(words, field.hashing)
    ids[np.diff(buffers_of(words)[1]) == 0] = int(field.default)
    return ids.astype(field.dtype, copy=False)


def _texts(values: pa.Array) -> tuple[pa.Array, list[tuple[Array, str]]]:
    """Each value as text, and for each kind of fault, which of them have it."""
    if pa.types.is_floating(values.type):
        floats = as_numpy(values)
        # Past its mantissa, a float may be an id that has lost its last digits.
        is_rounded = abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1)
        is_whole = (floats == np.floor(floats)) & ~is_rounded
        texts = np.where(is_whole, np.where(is_whole, floats, 0).astype(np.int64).astype(str), "")
        texts = np.where(is_whole | np.isnan(floats), texts, floats.astype(str))
        problem = "a float that has lost digits; save ids as integers or text"
        return pa.array(texts, pa.large_string()), [(is_rounded, problem)]
    texts = values.cast(pa.large_string()).fill_null("")
    if buffers_of(texts)[0].max(initial=0) < 128:
        return texts, []
    is_damaged = as_numpy(pc.match_substring(texts, "\ufffd"))
    # As the reader of text files does.
    texts = pc.replace_substring(pc.replace_substring(texts, "\xa0", " "), "\ufeff", "")
    texts = pa.array([normalize("NFC", text) for text in texts.to_pylist()], pa.large_string())
    return texts, [(is_damaged, "which is not UTF-8; save the file as that")]


def _words(texts: pa.Array) -> pa.Array:
    """One spelling for what tools write in several: 7 and 7.0, or 1 and True."""
    if not _MAY_CHANGE.take(buffers_of(texts)[0]).any():
        return texts
    words = pc.ascii_trim(texts, _BLANKS)
    if (buffers_of(words)[0] == ord(".")).any():
        words = pc.replace_substring_regex(words, r"^(-?[0-9]+)\.0+$", r"\1")
    return pc.coalesce(pc.index_in(pc.ascii_lower(words), _FLAGS).cast(pa.large_string()), words)


def _split(texts: pa.Array) -> tuple[pa.Array, Array]:
    """The words of all the lists, and how many each has. Python writes a list as ['a', 'b']."""
    words, lengths = texts, np.ones(len(texts), np.int64)
    if _MAY_SPLIT.take(buffers_of(texts)[0]).any():
        lists = pc.split_pattern_regex(texts, r"[ \t\r\n,;|^\[\]]+")
        words, lengths = pc.ascii_trim(lists.flatten(), "'\""), np.diff(as_numpy(lists.offsets))
    is_filled = np.diff(buffers_of(words)[1]) > 0
    return words.filter(pa.array(is_filled)), run_sums(is_filled, lengths)
