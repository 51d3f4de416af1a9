"""How far a result is from what was expected."""

import math
from functools import lru_cache

import numpy as np

from ...formats.tensors import Array
from ...ir.dtypes import BF16, FP16

TOLERANCES = {FP16: 1e-2, BF16: 1e-1}
_CHUNK = 2**15


def is_integer(array: Array) -> bool:
    return array.dtype.kind in "biu"


def flaw(got: Array, expected: Array) -> str | None:
    """What makes `got` wrong at any tolerance."""
    if got.shape != expected.shape:
        return f"has the shape {list(got.shape)}, not {list(expected.shape)}"
    if count := int(np.count_nonzero(np.isfinite(expected) & ~np.isfinite(got))):
        return f"has {count:,} new NaN or infinite value{'s' * (count > 1)}"
    return None


def deviation(got: Array, expected: Array, most: int, floor: float = 0) -> Array:
    """At most `most` differences, scaled so that their norm is about the error.

    `got` must be without a flaw.
    """
    thinning = math.sqrt(max(expected.size / most, 1))
    if is_integer(expected):
        differs = np.ravel(got != expected)
        scale = math.sqrt(np.count_nonzero(differs)) / max(differs.size, 1)
        return np.asarray(sample(differs, most) * scale * thinning)
    have, want = _comparable(sample(got, most), sample(expected, most))
    _, size = _norms(got, expected, floor)
    return np.asarray((have - want) * thinning / size if size else np.where(have != 0, np.inf, 0.0))


def error(got: Array, expected: Array, floor: float = 0) -> float:
    """The relative L2 error of floats, or the share of integers that differ.

    Floats count as having a root mean square of at least `floor`.
    """
    if flaw(got, expected):
        return math.inf
    if is_integer(expected):
        return int(np.count_nonzero(got != expected)) / max(expected.size, 1)
    apart, size = _norms(got, expected, floor)
    if not size:
        return math.inf if apart else 0.0
    return apart / size


def _norms(got: Array, expected: Array, floor: float) -> tuple[float, float]:
    """Of the difference and of `expected`. In chunks, since logits in float64 outgrow any cache."""
    got, expected, apart, size = np.ravel(got), np.ravel(expected), 0.0, 0.0
    for start in range(0, expected.size, _CHUNK):
        have, want = _comparable(got[start : start + _CHUNK], expected[start : start + _CHUNK])
        apart, size = apart + _squares(have - want), size + _squares(want)
    return math.sqrt(apart), max(math.sqrt(size), floor * math.sqrt(expected.size))


def _squares(vector: Array) -> float:
    """Not by BLAS, whose threads take longer to wake than a chunk takes to sum."""
    return float(np.einsum("i,i", vector, vector.conj()).real)


def _comparable(got: Array, expected: Array) -> tuple[Array, Array]:
    """Both flat and wide, with zeros where `expected` is not finite."""
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    have, want = (np.ravel(array).astype(wide) for array in (got, expected))
    if not (counted := np.ravel(np.isfinite(expected))).all():
        have, want = np.where(counted, have, 0), np.where(counted, want, 0)
    return have, want


def sample(array: Array, count: int) -> Array:
    """At most `count` elements, at places that depend only on the size and follow no stride."""
    flat = np.ravel(array)
    if flat.size <= count:
        return flat
    return np.asarray(flat[_places(flat.size, count)])


@lru_cache(maxsize=16)
def _places(size: int, count: int) -> Array:
    return np.arange(count, dtype=np.int64) * 2654435761 % size
