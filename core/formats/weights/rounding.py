"""Rounds fp32 weights: to nearest even, or so that the errors of each filter cancel."""

from typing import Any

import numkong
import numpy as np

from ..tensors import Array

# For fewer, the calls take longer than NumPy's own loop.
_LEAST_ELEMENTS = 4096
# A filter is balanced with this many of its weights, of which at most this many change.
_CANDIDATES, _MOST_CHANGES = 64, 16
# A longer filter has more choice, so its sum counts for more against its single errors.
_SHORT_FILTER = 8


def nearest(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype)`. NumPy makes float16 one element at a time, 25 times as slowly."""
    if values.dtype != np.float32 or dtype != np.float16 or values.size < _LEAST_ELEMENTS:
        return values.astype(dtype)
    flat = values.ravel()
    unowned = numkong.from_pointer(flat.ctypes.data, flat.shape, "float32", owner=flat)
    return np.frombuffer(unowned.astype("float16"), dtype).reshape(values.shape)


def balanced(filters: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds each row so that its errors sum to about zero. Each weight gets a neighbouring value.

    A convolution's inputs share a large mean, being pixels or coming of a ReLU, so its error is
    mostly that mean times the sum of its filter's errors. One weight at a time is rounded the
    other way, while that lessens the squared sum by more than it adds to the sum of squares.
    """
    with np.errstate(all="ignore"):
        low = nearest(filters, dtype)
        sums = (low.astype(np.float32) - filters).sum(axis=1, dtype=np.float64)
        stride = -(-filters.shape[1] // _CANDIDATES)
        exact, chosen = filters[:, ::stride].astype(np.float64), low[:, ::stride]
        usual, bits = chosen.astype(np.float64), chosen.view(np.uint16)
        others = (bits + (abs(usual) < abs(exact)) - (abs(usual) > abs(exact))).view(dtype)
        steps = others.astype(np.float64) - usual
        weight = max(filters.shape[1] / _SHORT_FILTER, 1)
        costs = steps * (2 * (usual - exact) + steps) / weight + steps**2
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
