"""All that `--init` and `export --params` name: files of parameters and their deltas,
checkpoints, and tables that fleet saved."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import structs

from ..errors import InputError, did_you_mean, listed
from ..formats.tensors import Array
from ..options.transforms import Transforms
from ..partition.placement import Placement
from . import migrations
from .growing import Growth
from .hash_tables import checkpoint_rows
from .lineage import NO_ROWS, Link, ModelRecord, rows_checksum, table_digest
from .parameter_files import holds_none, matching, open_arrays, read_origin, with_fused
from .run_folder import names_checkpoint, open_checkpoint
from .saved_rows import KEYS, SavedRows, rows_in_file
from .signature import OWN_PREFIX, StoredTensors, TensorMatching, check_transforms

_BESIDE = "the program's own parameters"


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
    # The learned tensors that no entry has.
    lacking: list[str] = field(default_factory=list)
    # Those of them that bear on the scores, and those that an entry holds as never trained.
    untrained: set[str] = field(default_factory=set)
    # Whether the entries hold tables and nothing else, as fleet's folders or pretrained rows do.
    is_only_tables: bool = True

    def names(self) -> set[str]:
        return {*self.given, *(saved.table for saved in self.rows)}


def read_start(
    entries: Sequence[str | Path], tensors: StoredTensors, growth_seed: int | None = None
) -> Init:
    """`--init`. It may leave a part of the model to its initialisers only with a `growth_seed`, or
    if it is nothing but tables, which nobody takes for a whole model."""
    init = read_inits(entries, tensors, client=tensors.client, growth_seed=growth_seed)
    if not init.lacking:
        return init
    if growth_seed is None and not init.is_only_tables:
        raise _only_a_part(entries, init, tensors.signature.parameters)
    init.notes.append(f"new: {listed(init.lacking, 100)}")
    return init


def _only_a_part(entries: Sequence[str | Path], init: Init, model: ModelRecord) -> InputError:
    """Tables go by their feeds here, since a saved one may have the name of another."""
    feeds = {name: listed(record.feeds, 3) for name, record in model.items() if record.feeds}
    lacking = [f"the table of {feeds[n]} ({n})" if n in feeds else n for n in init.lacking]
    cause = (
        f"{listed(list(map(str, entries)), 3)} lacks {listed(lacking, 4)}, which would start "
        "untrained."
    )
    held = [feeds[name] for name in feeds if name in init.names()]
    if held and not feeds.keys().isdisjoint(init.lacking):
        cause += f" It has tables for {listed(held)}."
    return InputError(
        cause,
        "Give --init the whole model. To start from a part of it, or from a smaller one, add "
        "--grow to `train`; what that saves is whole.",
    )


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
    return reader.finished() if entries else Init(rows=list(tensors.saved_rows))


class _Reader:
    def __init__(self, tensors: StoredTensors, client: int | None, growth_seed: int | None) -> None:
        self._tensors, self._client, self._seed = tensors, client, growth_seed
        self._init, self._growth = Init(), list[Growth]()
        # For each hash table: the entry that it was last read from, and its digest after that.
        self._last: dict[str, tuple[str, Callable[[], str | None]]] = {}
        # The tables whose last entry is a folder of fleet's.
        self._from_fleet = set[str]()
        # The tensors that the entries give, and those that the files beside the program may add.
        self._given, self._beside = set[str](), set(tensors.beside)
        tables = {table.name: table for table in tensors.hash_tables}
        for rows in tensors.saved_rows:
            self._add_rows(rows, tables[rows.table], _BESIDE)

    def add_file(self, path: Path) -> None:
        stored, tables = self._tensors.stored, self._tensors.hash_tables
        known = [*stored, *(name for table in tables for name in (table.name, *table.state))]
        file = open_arrays(path, known)
        origin = read_origin(file)
        model = origin.model if origin else None
        self._check_features(origin.features if origin else {}, model, path)
        places = TensorMatching(model, self._tensors.signature, path)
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
        untrained = filter(None, map(places.name_of, origin.untrained if origin else ()))
        self._note_given([*arrays, *(table.name for table in held)], untrained)
        others = (n for n in file.members if n not in known and n.rpartition(".")[0] not in known)
        if origin or any(others):
            self._note_whole_model()
        parameters = self._tensors.signature.parameters
        if not all(name in parameters and parameters[name].feeds for name in arrays):
            self._init.is_only_tables = False
        self._init.step = origin.step if origin else None
        self._init.client = origin.client if origin else migrations.saved_client(path)

    def add_checkpoint(self, path: Path) -> None:
        """With its optimizers' state, but not its step, its data or its learning rates."""
        tensors = self._tensors
        record, checkpoint = open_checkpoint(path, tensors.weights)
        self._init.step, owners = record.step, checkpoint.all_owners()
        first = min(owners.difference(record.untrained_clients) or owners, default=None)
        self._init.client = self._client if self._client in owners else first
        untrained = list(record.untrained)
        if self._init.client in record.untrained_clients:
            untrained += filter(checkpoint.owners, checkpoint.names())
        if self._init.client is not None:
            checkpoint = checkpoint.with_private_of(self._init.client)
        self._check_features(record.features, record.model, path)
        places = TensorMatching(record.model, tensors.signature, path)
        growth = self._checked(places, checkpoint.__contains__)
        names = {own: name for name in checkpoint.names() if (own := places.name_of(name))}
        checkpoint = checkpoint.renamed(places.name_of)
        if keyed := next(filter(checkpoint.is_keyed, tensors.stored), None):
            raise no_hash_table(path, keyed)
        # A new job counts its own steps, and finds its own loss scale.
        wanted = {n: value for n, value in tensors.stored.items() if not n.startswith(OWN_PREFIX)}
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
        given = [*held, *(table.name for table in tables)]
        self._note_given(given, filter(None, map(places.name_of, untrained)))
        self._note_whole_model()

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
        signature = self._tensors.signature
        table = signature.parameters.get(tables[0].name)
        if table and not signature.transforms.keys().isdisjoint(table.feeds):
            self._check_features({}, None, root)
        rows, optimizer = fleet_rows(folders[0], tables[0])
        self._note_given([rows.table], ())
        if rows.table in self._from_fleet:
            # Fleet's deltas look like its whole saves, so each goes on top of the one before.
            self._init.rows.append(rows)
            self._last[rows.table] = str(folders[0]), lambda: None
        else:
            self._add_rows(rows, tables[0], str(folders[0]))
        self._from_fleet.add(rows.table)
        self._init.notes.append(
            f"{rows.table} starts from {folders[0]}, with its shows and clicks; the state of "
            f"fleet's {optimizer} is not that of the program's optimizer, and was left"
        )

    def finished(self) -> Init:
        init, tensors = self._init, self._tensors
        absent = [name for name in tensors.learned() if name not in self._given]
        init.lacking = [name for name in absent if name not in self._beside]
        init.untrained.update(init.lacking)
        if kept := [name for name in absent if name in self._beside]:
            init.notes.append(f"from the file beside the program: {listed(kept)}")
        if self._growth:
            growth = self._growth[-1]
            new = [name for name in init.lacking if name in tensors.signature.parameters]
            for name in filter(tensors.stored.__contains__, growth.zeroed_tables(new)):
                init.given[name] = np.zeros(tensors.stored[name].shape or (), np.float32)
                init.untrained.remove(name)
            init.untrained.difference_update(growth.unread_tables(new))
            init.notes += growth.notes()
        init.notes = list(dict.fromkeys(init.notes))
        return init

    def _note_given(self, names: Collection[str], untrained: Iterable[str]) -> None:
        self._given.update(names)
        self._init.untrained.difference_update(names)
        self._init.untrained.update(set(names).intersection(untrained))

    def _note_whole_model(self) -> None:
        """Saved state, or a file with more than the program takes, was not made as a part of it."""
        self._beside.clear()
        self._init.is_only_tables = False

    def _check_features(self, saved: Transforms, model: ModelRecord | None, path: Path) -> None:
        """State without a record of its `model` is older than --feature, or not ampify's."""
        own = self._tensors.signature.transforms
        if model is not None or not own:
            check_transforms(saved, model, self._tensors.signature, path)
        elif self._seed is None:
            raise InputError(
                f"{path} was not trained with --feature, and this program transforms "
                f"{listed(list(own), 4)}, so its weights may stand for other ids and values.",
                "Convert without --feature. If its data was transformed in the very same way, add "
                "--grow to `train --init`; what that saves can be exported.",
            )
        else:
            self._init.notes.append(f"{path} was taken to have had this program's --feature")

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
        self._from_fleet.discard(rows.table)
        if rows.is_delta:
            self._check_parent(rows.table, entry, link or Link())
            self._last[rows.table] = entry, lambda: link.digest if link else None
        else:
            init.rows = [earlier for earlier in init.rows if earlier.table != rows.table]
            self._last[rows.table] = entry, lambda: _digest(rows, table)
        init.rows.append(rows)

    def _check_parent(self, table: str, entry: str, link: Link) -> None:
        remedy = "Give the base, and then every delta that was saved after it, in their order."
        before, digest = self._last.get(table, (None, lambda: NO_ROWS))
        # Only a digest can show that the file beside the program is the base.
        is_unfounded = link.parent is None and before == _BESIDE
        if is_unfounded or (before is None and link.parent != NO_ROWS):
            raise InputError(f"{entry} is a delta of {table}, and follows no base.", remedy)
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
