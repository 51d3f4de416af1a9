"""All that `--init` and `export --params` name: files of parameters and their deltas,
checkpoints, and tables that fleet saved."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import structs

from ..errors import InputError, did_you_mean, listed
from ..formats.tensors import Array
from ..partition.placement import Placement
from . import migrations
from .growing import Growth
from .hash_tables import checkpoint_rows
from .lineage import NO_ROWS, Link, rows_checksum, table_digest
from .parameter_files import holds_none, matching, open_arrays, read_origin, with_fused
from .run_folder import names_checkpoint, open_checkpoint
from .saved_rows import KEYS, SavedRows, rows_in_file
from .signature import StoredTensors, TensorMatching, check_transforms

# A new job counts its own steps, and finds its own loss scale.
_OWN_PREFIX = "ampify."


@dataclass
class Init:
    """Whole tensors, and rows for the hash tables in the order in which they apply."""

    given: dict[str, Array] = field(default_factory=dict)
    rows: list[SavedRows] = field(default_factory=list)
    # Whose private parameters are among them, where that is known.
    client: int | None = None
    # After how many steps the last entry was saved, where that is known.
    step: int | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def names(self) -> set[str]:
        return {*self.given, *(saved.table for saved in self.rows)}


def read_inits(
    entries: Sequence[str | Path],
    tensors: StoredTensors,
    *,
    client: int | None = None,
    growth_seed: int | None = None,
) -> Init:
    """A later entry wins over an earlier one. With a `growth_seed` they may be a smaller model's.

    `client` says whose private parameters a checkpoint gives; by default, the first one's.
    """
    reader = _Reader(tensors, client, growth_seed)
    for entry in entries:
        name, is_named, folder = str(entry).partition("=")
        if is_named and not os.path.lexists(entry) and Path(folder).is_dir():
            reader.add_fleet(Path(folder), [_table_named(name, tensors.hash_tables)])
        elif names_checkpoint(Path(entry)):
            reader.add_checkpoint(Path(entry))
        elif Path(entry).is_dir():
            reader.add_fleet(Path(entry), tensors.hash_tables)
        else:
            reader.add_file(Path(entry))
    return reader.finished()


class _Reader:
    def __init__(self, tensors: StoredTensors, client: int | None, growth_seed: int | None) -> None:
        self._tensors, self._client, self._seed = tensors, client, growth_seed
        self._init, self._growth = Init(), list[Growth]()
        # For each hash table: the entry that it was last read from, and its digest after that.
        self._last: dict[str, tuple[str, Callable[[], str | None]]] = {}
        tables = {table.name: table for table in tensors.hash_tables}
        for rows in tensors.saved_rows:
            self._add_rows(rows, tables[rows.table], "the program's own parameters")

    def add_file(self, path: Path) -> None:
        stored, tables = self._tensors.stored, self._tensors.hash_tables
        known = [*stored, *(name for table in tables for name in (table.name, *table.state))]
        file = open_arrays(path, known)
        origin = read_origin(file)
        if origin:
            check_transforms(origin.features, origin.model, self._tensors.signature, path)
        elif self._tensors.signature.transforms:
            self._init.warnings.append(
                f"{path} does not say what it was trained on, so --feature could not be checked"
            )
        places = TensorMatching(origin.model if origin else None, self._tensors.signature, path)
        growth = self._checked(places, file.members.__contains__)
        # Each array's name in the file, by its name in the program.
        names = {own: name for name in file.members if (own := places.name_of(name))}
        if keyed := next((n for n in stored if n + KEYS in names and n + KEYS not in stored), None):
            raise no_hash_table(path, keyed)
        arrays = {name: file.read(names[name]) for name in stored if name in names}
        self._add_arrays(arrays, names, growth, path)
        held = [table for table in tables if table.name in names or table.name + KEYS in names]
        if not (arrays or held):
            raise holds_none(path, known)
        for table in held:
            as_saved = table
            if growth and table.name in names:
                as_saved = _with_shape(table, file.headers()[names[table.name]][0])
            link = origin.delta.get(names.get(table.name, "")) if origin and origin.delta else None
            self._add_rows(rows_in_file(path, file, names, as_saved), as_saved, str(path), link)
            self._widen(table, as_saved, growth)
        self._init.step = origin.step if origin else None
        self._init.client = origin.client if origin else migrations.saved_client(path)

    def add_checkpoint(self, path: Path) -> None:
        """With its optimizers' state, but not its step, its data or its learning rates."""
        tensors = self._tensors
        record, checkpoint = open_checkpoint(path, tensors.weights)
        self._init.step, owners = record.step, checkpoint.all_owners()
        self._init.client = self._client if self._client in owners else min(owners, default=None)
        if self._init.client is not None:
            checkpoint = checkpoint.with_private_of(self._init.client)
        check_transforms(record.features, record.model, tensors.signature, path)
        places = TensorMatching(record.model, tensors.signature, path)
        growth = self._checked(places, checkpoint.__contains__)
        names = {own: name for name in checkpoint.names() if (own := places.name_of(name))}
        checkpoint = checkpoint.renamed(places.name_of)
        if keyed := next(filter(checkpoint.is_keyed, tensors.stored), None):
            raise no_hash_table(path, keyed)
        wanted = {n: value for n, value in tensors.stored.items() if not n.startswith(_OWN_PREFIX)}
        checkpoint.check({} if growth else wanted)
        held = [n for n in wanted if checkpoint.has(n) and n not in tensors.signature.settings]
        arrays = with_fused(((n, checkpoint.whole(n)) for n in held), tensors.signature.startups)
        self._add_arrays(dict(arrays), names, growth, path)
        tables = [table for table in tensors.hash_tables if table.name in checkpoint]
        if not (held or tables):
            raise holds_none(path, list(tensors.stored))
        for table in tables:
            before = places.saved.get(names[table.name]) if growth else None
            as_saved = _with_shape(table, before.shape) if before else table
            self._add_rows(checkpoint_rows(checkpoint, as_saved), as_saved, str(path))
            self._widen(table, as_saved, growth)

    def add_fleet(self, root: Path, tables: Sequence[Placement]) -> None:
        # Imported on demand, since it needs pyarrow.
        from .fleet_tables import fleet_rows, table_folders

        folders = table_folders(root)
        if not folders:
            raise InputError(
                f"{root} holds no checkpoint, and no sparse table that fleet saved.",
                "Give the file of `train --save`, the folder of `train --checkpoint`, or one "
                "with files such as 000/part-000-00000.gz.",
            )
        if not tables:
            cause = f"{root} holds rows under keys, and the program has no hash table."
            raise InputError(cause, "Convert with --hash-tables, and not for --runtime fleet.")
        if len(folders) > 1 or len(tables) > 1:
            raise InputError(
                f"fleet's files do not say which table they are: {root} has "
                f"{listed([f.name for f in folders])}, and the program has "
                f"{listed([t.name for t in tables])}.",
                f"Name each, as in --init {tables[0].name}={folders[0]}.",
            )
        rows, optimizer = fleet_rows(folders[0], tables[0])
        self._add_rows(rows, tables[0], str(folders[0]))
        self._init.notes.append(
            f"{rows.table} starts from {folders[0]}, with its shows and clicks; the state of "
            f"fleet's {optimizer} is not that of the program's optimizer, and was left"
        )

    def finished(self) -> Init:
        init, tensors = self._init, self._tensors
        if self._growth:
            growth, given = self._growth[-1], init.names()
            new = [name for name in tensors.signature.parameters if name not in given]
            for name in filter(tensors.stored.__contains__, growth.zeroed_tables(new)):
                init.given[name] = np.zeros(tensors.stored[name].shape or (), np.float32)
            init.notes += growth.notes()
            if new:
                init.notes.append(f"new: {listed(new, 100)}")
        init.notes = list(dict.fromkeys(init.notes))
        return init

    def _checked(self, places: TensorMatching, is_held: Callable[[str], bool]) -> Growth | None:
        self._init.notes += places.notes()
        if self._seed is None:
            places.check(is_held, self._tensors.is_one_partys)
            return None
        if left := places.left_over(is_held):
            self._init.notes.append(
                f"left out, as the program has no place for it: {'; '.join(left)}"
            )
        self._growth.append(Growth(self._tensors.signature, places, self._seed))
        return self._growth[-1]

    def _add_arrays(
        self, arrays: dict[str, Array], names: Mapping[str, str], growth: Growth | None, path: Path
    ) -> None:
        stored = self._tensors.stored
        if growth:
            arrays = {n: growth.fitted(names[n], array, stored[n]) for n, array in arrays.items()}
        self._init.given |= matching(arrays, stored, path)

    def _add_rows(
        self, rows: SavedRows, table: Placement, entry: str, link: Link | None = None
    ) -> None:
        """A delta goes on top of what came before, and anything else takes its place."""
        init = self._init
        if rows.is_delta:
            self._check_parent(rows.table, entry, link or Link())
            self._last[rows.table] = entry, lambda: link.digest if link else None
        else:
            init.rows = [earlier for earlier in init.rows if earlier.table != rows.table]
            self._last[rows.table] = entry, lambda: _digest(rows, table)
        init.rows.append(rows)

    def _check_parent(self, table: str, entry: str, link: Link) -> None:
        remedy = "Give the base, and then every delta that was saved after it, in their order."
        if table not in self._last:
            if link.parent is None:
                self._init.warnings.append(f"{entry} is a delta of {table}, and follows no base")
            elif link.parent != NO_ROWS:
                raise InputError(f"{entry} is a delta of {table}, and follows no base.", remedy)
            return
        before, digest = self._last[table]
        if link.parent is not None and digest() not in (None, link.parent):
            cause = (
                f"{entry} does not follow {before}: it is a delta of another state of {table}. "
                "One is missing or out of order, or this is another job's base."
            )
            raise InputError(cause, remedy)

    def _widen(self, table: Placement, as_saved: Placement, growth: Growth | None) -> None:
        if growth and as_saved.shape[1] != table.shape[1]:
            self._init.rows[-1] = growth.widened(self._init.rows[-1], as_saved.shape[1], table)


def _digest(rows: SavedRows, table: Placement) -> str:
    return table_digest(rows_checksum(table, p.keys, p.columns[table.name]) for p in rows.parts())


def _with_shape(table: Placement, shape: tuple[int, ...]) -> Placement:
    return structs.replace(table, shape=shape) if len(shape) == 2 and shape[1] > 0 else table


def no_hash_table(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} holds {name} under keys, and here it is no hash table.",
        f"Convert with --hash-tables {name}, and not for --runtime fleet.",
    )


def _table_named(name: str, tables: Collection[Placement]) -> Placement:
    known = {table.name: table for table in tables}
    if name not in known:
        remedy = did_you_mean(name, known) + f"Convert with --hash-tables {name} to make it one."
        raise InputError(f"--init names {name}, which is no hash table of the program.", remedy)
    return known[name]
