"""Sums over the rows or columns of stored weights, for the hazards that need more than a peak.

A matrix is read some rows at a time. Each answer is kept, since a search makes many plans.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..formats.tensors import Array, Record
from ..formats.weights.streaming import row_blocks
from ..ir.dtypes import FP32


class Matrix(NamedTuple):
    """A stored weight as a linear map. A filter has `taps` numbers for each input and output."""

    name: str
    inputs: int
    outputs: int
    # Whether it is stored as [inputs, outputs], and not as [outputs, inputs, taps].
    is_inputs_first: bool
    taps: int = 1


class WeightSums:
    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = {name: record for name, record in records.items() if record.dtype == FP32}
        self._known: dict[tuple[object, ...], Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def vector(self, name: str) -> Array:
        """All of a small weight."""
        key = ("vector", name)
        if key not in self._known:
            self._known[key] = self._records[name].read().ravel()
        return self._known[key]

    def weighted(self, matrix: Matrix, by: Array, function: np.ufunc) -> Array:
        """For each output j, the sum over the inputs i of `by[i] * function(w[i, j])`."""
        by = by.astype(np.float32).repeat(matrix.taps)
        key = (matrix, function.__name__, by.tobytes())
        if key not in self._known:
            sums = np.zeros(matrix.outputs)
            for rows, block in self._blocks(matrix):
                if matrix.is_inputs_first:
                    sums += by[rows] @ function(block)
                else:
                    sums[rows] = function(block) @ by
            self._known[key] = sums
        return self._known[key]

    def input_peaks(self, matrix: Matrix) -> Array:
        """For each input, the largest magnitude among the weights that multiply it."""
        key = (matrix, "peaks")
        if key not in self._known:
            peaks = np.zeros(matrix.inputs * matrix.taps)
            for rows, block in self._blocks(matrix):
                if matrix.is_inputs_first:
                    peaks[rows] = abs(block).max(axis=1)
                else:
                    peaks = np.maximum(peaks, abs(block).max(axis=0))
            self._known[key] = peaks.reshape(matrix.inputs, -1).max(axis=1)
        return self._known[key]

    def _blocks(self, matrix: Matrix) -> Iterator[tuple[slice, Array]]:
        width = matrix.outputs if matrix.is_inputs_first else matrix.inputs * matrix.taps
        return row_blocks(self._records[matrix.name], width)
