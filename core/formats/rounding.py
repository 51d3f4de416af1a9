"""Rounds fp32 to nearest even, bit for bit as NumPy does, and to float16 in under half its time.

NumPy converts to float16 one element at a time, while its integer ops use vector instructions.
"""

from typing import Any

import numpy as np

from .tensors import Array

_U32 = np.uint32
_MAGNITUDE, _HALF_SIGN = _U32(0x7FFF_FFFF), _U32(0x8000)
# The bits of 65520, from which on a value rounds to infinity.
_OVERFLOW = 0x477F_F000
# float16's smallest normal exponent with fp32's bias, and the mantissa bits that it lacks.
_LEAST_EXPONENT, _DROPPED_BITS = 113, 13
# For fewer, the calls take longer than NumPy's own loop.
_LEAST_ELEMENTS = 4096


class Rounder:
    """Rounds arrays of at most `capacity` elements without allocating."""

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
