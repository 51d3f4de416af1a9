"""Maps 64-bit keys to the slots 0, 1, 2 and so on, a whole array of keys at a time."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..errors import RunError
from ..formats.tensors import Array
from .column_storage import MemoryColumn

_MOST_KEYS = 2**31 - 1
_KEYS_AT_ONCE = 2**18


def mixed(keys: Array) -> Array:
    """SplitMix64's finaliser. New rows follow from it, so it must not change."""
    bits = keys.astype(np.uint64)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


class KeyIndex:
    """Open addressing with linear probing. A cell holds a slot, and at most half are in use."""

    def __init__(self) -> None:
        self._keys = MemoryColumn(np.int64)
        self._rebuild()

    def __len__(self) -> int:
        return len(self._keys)

    def keys(self, slots: slice | Array = slice(None)) -> Array:
        return np.array(self._keys.values[slots])

    def find(self, keys: Array) -> Array:
        """Each key's slot, or -1."""
        cells = self._first_cells(keys)
        slots = self._cells.take(cells).astype(np.int64)
        going = np.flatnonzero((slots >= 0) & (self._keys.take(slots) != keys))
        cells = cells[going]
        while len(going):
            cells = (cells + 1) & (len(self._cells) - 1)
            slots[going] = found = self._cells.take(cells)
            taken = (found >= 0) & (self._keys.take(found) != keys.take(going))
            going, cells = going[taken], cells[taken]
        return slots

    def add(self, keys: Array) -> Array:
        """Gives the next slots to these keys, which are distinct and new."""
        start = len(self)
        if start + len(keys) > _MOST_KEYS:
            cause = f"one process cannot hold more than {_MOST_KEYS:,} keys of a table."
            raise RunError(cause, "Convert with more --servers.")
        self._keys.append(keys)
        if 2 * len(self) > len(self._cells):
            self._rebuild()
        else:
            self._enter(start, len(self))
        return np.arange(start, len(self), dtype=np.int64)

    def remove(self, slots: Array) -> tuple[Array, Array]:
        """Fills their places with the last keys, and returns from which slots to which they moved.

        It takes time in proportion to all the keys, so remove many at once.
        """
        left = len(self) - len(slots)
        stays = np.ones(len(slots), bool)
        stays[slots[slots >= left] - left] = False
        sources, holes = left + np.flatnonzero(stays), slots[slots < left]
        self._keys.put(holes, self._keys.take(sources))
        self._keys.truncate(left)
        self._rebuild()
        return sources, holes

    def _first_cells(self, keys: Array) -> Array:
        # The high bits: the low ones choose the server, and so are alike here.
        return (mixed(keys) >> self._shift).view(np.int64)

    def _rebuild(self) -> None:
        bits = max(2 * len(self), 8).bit_length()
        self._shift = np.uint64(64 - bits)
        self._cells: Array = np.empty(2**bits, np.int32)
        self._cells.fill(-1)
        for start in range(0, len(self), _KEYS_AT_ONCE):
            self._enter(start, min(start + _KEYS_AT_ONCE, len(self)))

    def _enter(self, start: int, stop: int) -> None:
        slots = np.arange(start, stop, dtype=np.int32)
        cells = self._first_cells(self._keys.values[start:stop])
        while len(slots):
            is_free = self._cells.take(cells) < 0
            self._cells[cells[is_free]] = slots[is_free]
            lost = self._cells.take(cells) != slots
            slots, cells = slots[lost], (cells[lost] + 1) & (len(self._cells) - 1)


class KeyedColumns:
    """Arrays with one entry for each key. Each has the dtype and the row shape of its example."""

    def __init__(self, examples: Mapping[str, Array]) -> None:
        self.index = KeyIndex()
        self._columns = {n: MemoryColumn(a.dtype, a.shape[1:]) for n, a in examples.items()}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> Array:
        """The column's own memory, until keys are added."""
        return self._columns[column].values

    def slots(self, keys: Array) -> Array:
        """Adds those of these distinct keys that it lacks."""
        slots = self.index.find(keys)
        slots[slots < 0] = self.add(keys[slots < 0])
        return slots

    def add(self, keys: Array) -> Array:
        """Gives the next slots to these new keys. Their entries start at zero."""
        for column in self._columns.values():
            column.append(np.zeros((len(keys), *column.values.shape[1:]), column.values.dtype))
        return self.index.add(keys)

    def others(self, keys: Array) -> Array:
        """Its keys that are not among these."""
        slots, is_other = self.index.find(keys), np.ones(len(self), bool)
        is_other[slots[slots >= 0]] = False
        return self.index.keys(is_other)

    def read(self, slots: Array, names: Iterable[str] | None = None) -> dict[str, Array]:
        return {name: self._columns[name].take(slots) for name in names or self._columns}

    def write(self, slots: Array, columns: Mapping[str, Array]) -> None:
        """Passes over the columns that it does not have."""
        for name in columns.keys() & self._columns.keys():
            self._columns[name].put(slots, columns[name])

    def remove(self, slots: Array) -> tuple[Array, Array]:
        """As `KeyIndex.remove`."""
        sources, holes = self.index.remove(slots)
        for column in self._columns.values():
            column.put(holes, column.take(sources))
            column.truncate(len(self.index))
        return sources, holes
