"""How far a result is from what was expected."""

import math

import numpy as np

from ...formats.tensors import Array
from ...ir.dtypes import BF16, FP16

TOLERANCES = {FP16: 1e-2, BF16: 1e-1}


def is_integer(array: Array) -> bool:
    return array.dtype.kind in "biu"


def flaw(got: Array, expected: Array) -> str | None:
    """What makes `got` wrong at any tolerance."""
    if got.shape != expected.shape:
        return f"has the shape {list(got.shape)}, not {list(expected.shape)}"
    if count := int(np.count_nonzero(np.isfinite(expected) & ~np.isfinite(got))):
        return f"has {count:,} new NaN or infinite value{'s' * (count > 1)}"
    return None


def deviation(got: Array, expected: Array) -> Array:
    """The difference, scaled so that its norm is the error. Both must be without a flaw."""
    if is_integer(expected):
        differs = np.ravel(got != expected)
        return np.asarray(differs * math.sqrt(np.count_nonzero(differs)) / max(differs.size, 1))
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    have, want = (np.ravel(array).astype(wide) for array in (got, expected))
    if not (counted := np.ravel(np.isfinite(expected))).all():
        have, want = np.where(counted, have, 0), np.where(counted, want, 0)
    size = np.linalg.norm(want)
    return np.asarray((have - want) / size if size else np.where(have != 0, np.inf, 0.0))


def error(got: Array, expected: Array) -> float:
    """The relative L2 error of floats, or the share of integers that differ."""
    if flaw(got, expected):
        return math.inf
    if is_integer(expected):
        return int(np.count_nonzero(got != expected)) / max(expected.size, 1)
    return float(np.linalg.norm(deviation(got, expected)))


def sample(array: Array, count: int) -> Array:
    """At most `count` elements, at places that depend only on the size and follow no stride."""
    flat = np.ravel(array)
    if flat.size <= count:
        return flat
    return np.asarray(flat[np.arange(count, dtype=np.int64) * 2654435761 % flat.size])
