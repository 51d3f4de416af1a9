"""A checkpoint, from which a role of any layout reads just the rows that it holds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from ..data.position import Position
from ..errors import InputError
from ..formats.tensors import Array
from ..formats.weights.pdparams import fitted
from ..ir.model import Value
from .parameter_files import NamedArrays, mean_of_copies, open_arrays
from .pieces import KeyedEntry, KeyedRows, KeyKind, Manifest, PieceEntry, TableEntry

_Found = list[tuple[Path, PieceEntry]]
_Entry = TypeVar("_Entry", PieceEntry, KeyedEntry, TableEntry)
_Test = Callable[[PieceEntry | KeyedEntry | TableEntry], bool]
_DTYPES = frozenset(
    {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}
    | {"float32", "float64", "complex64", "complex128"}
)


@dataclass
class Checkpoint:
    """Holds no tensor, so it can be sent to every role that sees its files."""

    step: int
    path: Path
    # By each role's .npz.
    parts: Mapping[Path, Manifest] = field(default_factory=dict)
    # None in the first release's, whose `trainers` had each taken `step` batches.
    position: Position | None = None
    trainers: int = 1

    def __post_init__(self) -> None:
        self._files: dict[Path, NamedArrays] = {}
        self._pieces: dict[str, _Found] = {}
        self._keyed: dict[str, list[tuple[Path, KeyedEntry]]] = {}
        for file, contents in self.parts.items():
            for piece in contents.pieces:
                self._pieces.setdefault(piece.name, []).append((file, piece))
            for keyed in contents.keyed:
                self._keyed.setdefault(keyed.table, []).append((file, keyed))
        for name, found in self._pieces.items():
            entries = [entry for _, entry in found]
            if len({(e.shape, e.dtype) for e in entries}) > 1 or entries[0].dtype not in _DTYPES:
                raise self._damaged(f"its pieces of {name} are not of one tensor")

    def __contains__(self, name: str) -> bool:
        return name in self._pieces or name in self._keyed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}}

    def names(self) -> list[str]:
        """Of its tensors and its hash tables."""
        return [*self._pieces, *self._keyed]

    def open_files(self) -> None:
        """From now on it can be read even if its folder is removed."""
        for path in self.parts:
            self._file(path)

    def close(self) -> None:
        """Closes the files that reading has opened."""
        while self._files:
            self._files.popitem()[1].close()

    def is_keyed(self, name: str) -> bool:
        return name in self._keyed

    def owners(self, name: str) -> list[int]:
        """The trainers that have a private copy of this tensor."""
        found = (*self._pieces.get(name, ()), *self._keyed.get(name, ()))
        return sorted({entry.trainer or 0 for _, entry in found if entry.private})

    def all_owners(self) -> set[int]:
        return {owner for name in self.names() for owner in self.owners(name)}

    def renamed(self, name_of: Callable[[str], str | None]) -> "Checkpoint":
        """With each tensor under the name that this gives it, or without it if that is None."""

        def keyed(entry: KeyedEntry, table: str) -> KeyedEntry:
            columns = {name_of(name) or name: array for name, array in entry.columns.items()}
            return structs.replace(entry, table=table, columns=columns)

        def manifest(old: Manifest) -> Manifest:
            return Manifest(
                [structs.replace(e, name=name) for e in old.pieces if (name := name_of(e.name))],
                [keyed(e, name) for e in old.keyed if (name := name_of(e.table))],
                [structs.replace(e, table=name) for e in old.tables if (name := name_of(e.table))],
            )

        return self._view({file: manifest(old) for file, old in self.parts.items()})

    def of_trainer(self, trainer: int) -> "Checkpoint":
        """Only what that trainer wrote, for anyone to read."""
        return self._with(lambda e: e.trainer == trainer, lambda e: True)

    def with_private_of(self, trainer: int) -> "Checkpoint":
        """That trainer's private tensors as everyone's, and no other's."""
        return self._with(lambda e: e.trainer == trainer or not e.private, lambda e: e.private)

    def _with(self, is_kept: _Test, is_public: _Test) -> "Checkpoint":
        def kept(entries: list[_Entry]) -> list[_Entry]:
            public = partial(structs.replace, trainer=None, private=False)
            return [public(e) if is_public(e) else e for e in entries if is_kept(e)]

        parts = {
            file: Manifest(kept(c.pieces), kept(c.keyed), kept(c.tables))
            for file, c in self.parts.items()
        }
        return self._view(parts)

    def _view(self, parts: Mapping[Path, Manifest]) -> "Checkpoint":
        view = replace(self, parts=parts)
        view._files = self._files
        return view

    def not_finite(self) -> list[str]:
        dense = (name for name, found in self._pieces.items() for _, e in found if not e.finite)
        keyed = (name for name, found in self._keyed.items() for _, e in found if not e.finite)
        return list(dict.fromkeys((*dense, *keyed)))

    def check(self, stored: Mapping[str, Value]) -> None:
        """Refuses another model's tensors under these names."""
        for name in filter(self._pieces.__contains__, stored):
            entry = self._pieces[name][0][1]
            try:
                unstored = np.broadcast_to(np.zeros((), entry.dtype), entry.shape)
            except ValueError:
                raise self._damaged(f"{name} cannot have the shape {list(entry.shape)}") from None
            fitted(unstored, stored[name], self.path)

    def has(self, name: str, trainer: int | None = None) -> bool:
        """Whether `fill` has this tensor for that trainer, or for a role that is none."""
        return bool(self._copies(name, trainer))

    def whole(self, name: str, trainer: int | None = None) -> Array:
        entry = self._pieces[name][0][1]
        self.fill(name, out := np.empty(entry.shape, entry.dtype), trainer=trainer)
        return out

    def fill(
        self, name: str, out: Array, rows: slice = slice(None), trainer: int | None = None
    ) -> None:
        """Reads those rows into `out`. Of the trainers' copies: that one's, or else their mean."""
        copies = self._copies(name, trainer)
        if not copies:
            raise InputError(f"{self.path} lacks {name}.", "It is another model's checkpoint.")
        if len(copies) == 1:
            self._fill(copies[0], out, rows)
            return
        filled = [np.empty_like(out) for _ in copies]
        for copy, own in zip(copies, filled, strict=True):
            self._fill(copy, own, rows)
        out[...] = mean_of_copies(filled)

    def keyed(self, table: str, kind: KeyKind = "rows") -> Iterator[KeyedRows]:
        """All of a hash table but trainers' copies: some rows at a time, in no order."""
        for path, entry in self._keyed.get(table, ()):
            if entry.trainer is not None or entry.kind != kind:
                continue
            file = self._file(path)
            keys = file.read(entry.keys)
            columns = {name: file.read(array) for name, array in entry.columns.items()}
            is_keys = keys.ndim == 1 and keys.dtype.kind in "iu"
            if not is_keys or any(c.shape[:1] != keys.shape for c in columns.values()):
                raise self._damaged(f"the columns of {table} do not match its keys")
            yield KeyedRows(table, keys, columns, kind)

    def table_state(self, table: str) -> TableEntry | None:
        """That of the whole hash table, which is saved only if every share of it is."""
        entries = (entry for part in self.parts.values() for entry in part.tables)
        shares = [entry for entry in entries if entry.table == table and entry.trainer is None]
        return min(shares, key=lambda share: share.is_saved, default=None)

    def _copies(self, name: str, trainer: int | None) -> list[_Found]:
        copies: dict[int | None, _Found] = {}
        for file, entry in self._pieces.get(name, ()):
            if entry.trainer == trainer or not entry.private:
                copies.setdefault(entry.trainer, []).append((file, entry))
        own = copies.get(trainer) or copies.get(None)
        return [own] if own else list(copies.values())

    def _fill(self, found: _Found, out: Array, rows: slice) -> None:
        name, shape = found[0][1].name, found[0][1].shape
        wanted, width = range(shape[0] if shape else 1)[rows], math.prod(shape[1:])
        if out.size != len(wanted) * width:
            cause = f"{self.path} holds {name} as {list(shape)}, which does not fit the program."
            raise InputError(cause, "It is another model's checkpoint.")
        lacking = np.ones(len(wanted) if out.size else 0, bool)
        by_row = out if out.shape[:1] == (len(wanted),) else out.reshape(len(wanted), width)
        for path, entry in found:
            held = range(*entry.rows)
            if not (lacking.any() and _may_meet(held, wanted)):
                continue
            for chunk in self._file(path).rows(entry.array, (len(held), *shape[1:])):
                own, held = held[: len(chunk)], held[len(chunk) :]
                offsets = np.arange(own.start, own.stop, own.step) - wanted.start
                places, rest = np.divmod(offsets, wanted.step)
                kept = (rest == 0) & (places >= 0) & (places < len(wanted))
                by_row[places[kept]] = chunk[kept].reshape(-1, *by_row.shape[1:])
                lacking[places[kept]] = False
        if lacking.any():
            raise self._damaged(f"it lacks row {wanted[int(lacking.argmax())]} of {name}")

    def _file(self, path: Path) -> NamedArrays:
        if path not in self._files:
            self._files[path] = open_arrays(path)
        return self._files[path]

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.path} is damaged: {how}.", "Resume from a copy of it.")


def _may_meet(first: range, second: range) -> bool:
    is_in_phase = (first.start - second.start) % math.gcd(first.step, second.step) == 0
    return is_in_phase and first.start < second.stop and second.start < first.stop
