"""All that `--init` names: files of parameters, their deltas, and tables that fleet saved."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError, did_you_mean
from ..formats.arrays import ArrayFile
from ..formats.pdparams import SUFFIXES, read_checkpoint
from ..formats.tensors import Array
from ..ir.model import Value
from ..partition.plan import Placement
from .parameter_files import holds_none, matching
from .saved_rows import KEYS, SavedRows, rows_in_arrays, rows_in_npz


@dataclass
class Init:
    """Whole tensors, and rows for the hash tables in the order in which they apply."""

    given: dict[str, Array] = field(default_factory=dict)
    rows: list[SavedRows] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def names(self) -> set[str]:
        return {*self.given, *(saved.table for saved in self.rows)}

    def add(self, rows: SavedRows) -> None:
        """A delta goes on top of what came before, and anything else takes its place."""
        self.rows = [*(r for r in self.rows if rows.is_delta or r.table != rows.table), rows]


def read_inits(
    entries: Sequence[str | Path],
    stored: Mapping[str, Value],
    tables: Sequence[Placement] = (),
    base: Sequence[SavedRows] = (),
) -> Init:
    """A later entry wins over an earlier one, and any over `base`. `tables` are the hash tables."""
    init = Init(rows=list(base))
    for entry in entries:
        name, is_named, folder = str(entry).partition("=")
        if is_named and not os.path.lexists(entry) and Path(folder).is_dir():
            _add_fleet(init, Path(folder), [_table_named(name, tables)])
        elif Path(entry).is_dir():
            _add_fleet(init, Path(entry), tables)
        else:
            _add_file(init, Path(entry), stored, tables)
    return init


def _add_file(
    init: Init, path: Path, stored: Mapping[str, Value], tables: Sequence[Placement]
) -> None:
    known = [*stored, *(name for table in tables for name in (table.name, *table.state))]
    if path.suffix in SUFFIXES:
        arrays = read_checkpoint(path, known)
        _refuse_keys(path, arrays, stored)
        saved = [rows_in_arrays(path, table, arrays) for table in tables]
    else:
        with closing(ArrayFile(path)) as file:
            _refuse_keys(path, file.members, stored)
            arrays = {name: file.read(name) for name in stored if name in file.members}
        saved = [rows_in_npz(path, table) for table in tables]
    found = matching(arrays, stored, path)
    if not (found or any(saved)):
        raise holds_none(path, known)
    init.given |= found
    for rows in filter(None, saved):
        if rows.is_delta and rows.table not in init.names():
            init.warnings.append(f"{path.name} is a delta of {rows.table}, and follows no base")
        init.add(rows)


def _refuse_keys(path: Path, held: Collection[str], stored: Collection[str]) -> None:
    if name := next((n for n in stored if n + KEYS in held and n + KEYS not in stored), None):
        raise no_hash_table(path, name)


def no_hash_table(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} holds {name} under keys, and here it is no hash table.",
        f"Convert with --hash-tables {name}, and not for --runtime fleet.",
    )


def _table_named(name: str, tables: Sequence[Placement]) -> Placement:
    known = {table.name: table for table in tables}
    if name not in known:
        remedy = did_you_mean(name, known) + f"Convert with --hash-tables {name} to make it one."
        raise InputError(f"--init names {name}, which is no hash table of the program.", remedy)
    return known[name]


def _add_fleet(init: Init, root: Path, tables: Sequence[Placement]) -> None:
    # Imported on demand, since it needs pyarrow.
    from .fleet_tables import fleet_rows, table_folders

    folders = table_folders(root)
    if not folders:
        remedy = "Give an .npz, a .pdparams, or a folder with files such as 000/part-000-00000.gz."
        raise InputError(f"{root} is a folder, and holds no sparse table that fleet saved.", remedy)
    if not tables:
        cause = f"{root} holds rows under keys, and the program has no hash table."
        raise InputError(cause, "Convert with --hash-tables, and not for --runtime fleet.")
    if folders[1:] or tables[1:]:
        found, names = ", ".join(f.name for f in folders[:8]), ", ".join(t.name for t in tables[:8])
        raise InputError(
            f"fleet's files do not say which table they are: {root} has {found}, and the program "
            f"has {names}.",
            f"Name each, as in --init {tables[0].name}={folders[0]}.",
        )
    rows, optimizer = fleet_rows(folders[0], tables[0])
    init.add(rows)
    init.notes.append(
        f"{rows.table} starts from {folders[0]}, with its shows and clicks; the state of fleet's "
        f"{optimizer} is not that of the program's optimizer, and was left"
    )
