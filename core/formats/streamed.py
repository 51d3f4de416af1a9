"""An array that is written some rows at a time, and is never whole in memory."""

import math
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from .tensors import Array


class Streamed(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    runs: Iterable[Array]

    @staticmethod
    def of(array: "Array | Streamed") -> "Streamed":
        if isinstance(array, Streamed):
            return array
        whole = np.asarray(array)
        return Streamed(whole.shape, whole.dtype, [whole])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, file: IO[bytes]) -> None:
        """Just the values, in C order."""
        for rows in self.runs:
            file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)
