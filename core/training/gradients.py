"""Arithmetic on gradients, each of which is an array or some rows of one."""

from collections.abc import Sequence

import numpy as np

from ..execution.session import Rows
from ..formats.tensors import Array

Gradient = Array | Rows


def scaled(gradient: Gradient, factor: float) -> Gradient:
    """In at least fp32."""
    if isinstance(gradient, Rows):
        return gradient._replace(values=np.asarray(scaled(gradient.values, factor)))
    wide = np.float64 if gradient.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        return np.asarray(np.multiply(gradient, factor, dtype=wide))


def dense(gradient: Gradient) -> Array:
    if not isinstance(gradient, Rows):
        return gradient
    whole = np.zeros((gradient.height, *gradient.values.shape[1:]), gradient.values.dtype)
    np.add.at(whole, gradient.rows, gradient.values)
    return whole


def under_keys(gradient: Gradient, keys: Array) -> Rows:
    """The gradient of a tensor that holds the rows of these keys."""
    if isinstance(gradient, Rows):
        return gradient._replace(rows=keys[gradient.rows])
    return Rows(keys, gradient[: len(keys)], len(keys))


def aligned(first: Gradient, second: Gradient) -> tuple[Array, Array]:
    """Both as flat arrays of one length. A table's rows that neither has are left out."""
    if isinstance(first, Rows) and isinstance(second, Rows):
        used = np.union1d(first.rows, second.rows)
        first, second = (
            Rows(used.searchsorted(g.rows), g.values, len(used)) for g in (first, second)
        )
    return dense(first).ravel(), dense(second).ravel()


def mean(terms: Sequence[Gradient]) -> Gradient:
    if len(terms) == 1:
        return terms[0]
    parts = [scaled(term, 1 / len(terms)) for term in terms]
    if sparse := [part for part in parts if isinstance(part, Rows)]:
        rows, values, heights = zip(*sparse, strict=True)
        return Rows(np.concatenate(rows), np.concatenate(values), heights[0])
    return np.asarray(sum(map(dense, parts)))
