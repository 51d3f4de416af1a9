"""What is random about a key, as a function of the seed, the table's name and the key alone."""

import hashlib
import math

import numpy as np

from ..formats.tensors import Array
from ..partition.hashed.spec import Hashing
from .key_index import mixed

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MOST_REDRAWS = 200


class Draws:
    def __init__(self, table: str, hashing: Hashing, width: int, seed: int) -> None:
        self._hashing, self._width = hashing, width
        self._numbers = np.array(hashing.initialiser.numbers)
        own = hashing.initialiser.seed
        self._row_salt = _salt(f"{own}" if own else f"{seed} {table}")
        self._admission_salt = _salt(f"admission {seed} {table}")

    def first_rows(self, keys: Array) -> Array:
        kind, numbers = self._hashing.initialiser.kind, self._numbers
        if kind == "constant":
            return np.full((len(keys), self._width), numbers[0])
        if kind == "listed":
            rows = numbers.reshape(-1, self._width)
            return rows.take(keys % len(rows), axis=0)
        columns = np.arange(1, self._width + 1, dtype=np.uint64) * _GOLDEN
        bits = mixed(mixed(keys.view(np.uint64) ^ self._row_salt)[:, None] + columns)
        if kind == "uniform":
            return np.asarray(numbers[0] + (numbers[1] - numbers[0]) * _uniform(bits))
        drawn = _normal(bits) if kind == "normal" else _truncated(bits, numbers[2], numbers[3])
        return np.asarray(numbers[0] + numbers[1] * drawn)

    def occurrences_needed(self, keys: Array) -> Array:
        """A chance at each occurrence is one geometric draw, which no order of steps changes."""
        needed = np.full(len(keys), float(self._hashing.admit_count))
        if (chance := self._hashing.admit_probability) < 1:
            drawn = _uniform(mixed(mixed(keys.view(np.uint64) ^ self._admission_salt) + _GOLDEN))
            needed = np.maximum(needed, 1 + np.floor(np.log(drawn) / math.log1p(-chance)))
        return needed


def _salt(text: str) -> np.uint64:
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def _uniform(bits: Array) -> Array:
    """From the low half of the bits, and never 0 or 1."""
    return (bits.astype(np.uint32) + 0.5) * 2.0**-32


def _normal(bits: Array) -> Array:
    angles = (2 * math.pi * _uniform(bits >> np.uint64(32))).astype(np.float32)
    return np.asarray(np.sqrt(-2 * np.log(_uniform(bits))) * np.cos(angles))


def _truncated(bits: Array, least: float, most: float) -> Array:
    drawn = _normal(bits)
    for _ in range(_MOST_REDRAWS):
        outside = (drawn < least) | (drawn > most)
        if not outside.any():
            break
        bits[outside] = again = mixed(bits[outside] + _GOLDEN)
        drawn[outside] = _normal(again)
    return np.asarray(np.clip(drawn, least, most))
