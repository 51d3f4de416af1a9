"""Rounds fp32 weights: to nearest even, or so that the errors of each filter cancel."""

from typing import Any

import numpy as np

from ..tensors import Array

_U32 = np.uint32
_MAGNITUDE, _HALF_SIGN = _U32(0x7FFF_FFFF), _U32(0x8000)
# The bits of 65520, from which on a value rounds to infinity.
_OVERFLOW = 0x477F_F000
# float16's smallest normal exponent with fp32's bias, and the mantissa bits that it lacks.
_LEAST_EXPONENT, _DROPPED_BITS = 113, 13
# For fewer, the calls take longer than NumPy's own loop.
_LEAST_ELEMENTS = 4096
# A filter is balanced with this many of its weights, of which at most this many change.
_CANDIDATES, _MOST_CHANGES = 64, 16
# A longer filter has more choice, so its sum counts for more against its single errors.
_SHORT_FILTER = 8


def balanced(filters: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds each row so that its errors sum to about zero. Each weight gets a neighbouring value.

    A convolution's inputs share a large mean, being pixels or coming of a ReLU, so its error is
    mostly that mean times the sum of its filter's errors. One weight at a time is rounded the
    other way, while that lessens the squared sum by more than it adds to the sum of squares.
    """
    with np.errstate(all="ignore"):
        low = filters.astype(dtype)
        sums = (low.astype(np.float32) - filters).sum(axis=1, dtype=np.float64)
        stride = -(-filters.shape[1] // _CANDIDATES)
        exact, chosen = filters[:, ::stride].astype(np.float64), low[:, ::stride]
        nearest, bits = chosen.astype(np.float64), chosen.view(np.uint16)
        others = (bits + (abs(nearest) < abs(exact)) - (abs(nearest) > abs(exact))).view(dtype)
        steps = others.astype(np.float64) - nearest
        weight = max(filters.shape[1] / _SHORT_FILTER, 1)
        costs = steps * (2 * (nearest - exact) + steps) / weight + steps**2
        rows = np.arange(len(filters))
        for _ in range(_MOST_CHANGES):
            changes = costs[rows] + 2 * sums[rows, None] * steps[rows]
            gains = changes.min(axis=1) < 0
            rows, columns = rows[gains], changes.argmin(axis=1)[gains]
            if not rows.size:
                break
            chosen[rows, columns] = others[rows, columns]
            sums[rows] += steps[rows, columns]
            costs[rows, columns] = np.inf
    return low


class Rounder:
    """Rounds arrays of at most `capacity` elements to nearest even, bit for bit as NumPy does.

    NumPy converts to float16 one element at a time, while its integer ops use vector instructions.
    """

    def __init__(self, capacity: int) -> None:
        self._scratch = np.empty((2, capacity), _U32)
        self._out = np.empty(capacity, np.uint16)

    def rounded(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """Valid until the next call."""
        out = self._out[: values.size]
        is_worthwhile = values.size >= _LEAST_ELEMENTS and dtype == np.float16
        if not (is_worthwhile and self._round_finite(values.view(_U32), out)):
            np.copyto(out.view(dtype), values, casting="unsafe")
        return out.view(dtype)

    def _round_finite(self, bits: Array, out: Array) -> bool:
        result, magic = self._scratch[:, : bits.size]
        np.bitwise_and(bits, _MAGNITUDE, out=result)
        if result.max() >= _OVERFLOW:
            return False
        # Adding a number 2^13 times as large makes the processor round away the dropped bits,
        # and leaves the mantissa at the bottom. That number's low bits add float16's exponent.
        np.right_shift(result, _U32(23), out=magic)
        magic.clip(_U32(_LEAST_EXPONENT), _U32(255), out=magic)
        np.multiply(magic, _U32((1 << 23) + (1 << 10)), out=magic)
        np.add(magic, _U32((_DROPPED_BITS << 23) - (_LEAST_EXPONENT << 10)), out=magic)
        np.add(result.view(np.float32), magic.view(np.float32), out=result.view(np.float32))
        sign = np.bitwise_and(np.right_shift(bits, _U32(16), out=magic), _HALF_SIGN, out=magic)
        np.bitwise_or(result, sign, out=result)
        np.copyto(out, result, casting="unsafe")
        return True
