"""What a role writes of a checkpoint: pieces of whole tensors, under their original names."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from ..files.output import sync, writing_to
from ..formats.tensors import Array
from ..ir.dtypes import FP32, LOW
from ..partition.placement import Count
from .parameter_files import is_finite, write_npz

# Keys that have rows, keys that their entry has not admitted yet, and those of the last saved file
# that have been evicted since.
KeyKind = Literal["rows", "waiting", "evicted"]


class Piece(NamedTuple):
    """`values` are the `rows` of a tensor that has `height` of them: by default, all of it."""

    name: str
    values: Array
    height: int | None = None
    rows: slice = slice(None)
    # The rank, if each trainer has a copy of its own.
    trainer: int | None = None
    # Whether that copy is for no other trainer to have, nor to be averaged.
    private: bool = False


class KeyedRows(NamedTuple):
    """Some rows of a hash table. Each column has an entry for each key."""

    table: str
    keys: Array
    columns: dict[str, Array]
    kind: KeyKind = "rows"
    # As for a piece.
    trainer: int | None = None
    private: bool = False


class TableState(NamedTuple):
    """How a role's share of a hash table stands to the last saved file, for the next delta."""

    table: str
    # Whether it is unchanged since that file was written.
    is_saved: bool
    # The decay of each day that the delta spans.
    decays: tuple[float, ...]
    trainer: int | None = None
    private: bool = False


Saved = Piece | KeyedRows | TableState


class PieceEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says which array of the role's .npz holds which rows of the whole tensor."""

    name: str
    array: str
    dtype: str
    shape: tuple[Count, ...]
    rows: tuple[Count, Count, Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]]
    trainer: Count | None = None
    private: bool = False
    finite: bool = True


class KeyedEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    table: str
    keys: str
    columns: dict[str, str]
    finite: bool = True
    trainer: Count | None = None
    private: bool = False
    kind: KeyKind = "rows"


class TableEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    table: str
    is_saved: bool
    decays: tuple[Annotated[float, msgspec.Meta(gt=0, le=1)], ...]
    trainer: Count | None = None
    private: bool = False


class Manifest(msgspec.Struct):
    """The .json beside a role's .npz."""

    pieces: list[PieceEntry] = []
    keyed: list[KeyedEntry] = []
    tables: list[TableEntry] = []


def write_pieces(path: Path, pieces: Iterable[Saved]) -> None:
    """Writes the .npz `path`, a piece at a time, and then its manifest. Both are forced to the
    disk here, since no other node can do that."""
    contents, uses = Manifest(), Counter[str]()

    def label(name: str) -> str:
        uses[name] += 1
        return name if uses[name] == 1 else f"{name}#{uses[name]}"

    def arrays() -> Iterator[tuple[str, Array]]:
        for piece in pieces:
            if isinstance(piece, TableState):
                contents.tables.append(TableEntry(*piece))
            elif isinstance(piece, KeyedRows):
                keys, columns = label(f"{piece.table}@KEYS"), {n: label(n) for n in piece.columns}
                finite = all(map(is_finite, piece.columns.values()))
                contents.keyed.append(
                    KeyedEntry(
                        piece.table, keys, columns, finite, piece.trainer, piece.private, piece.kind
                    )
                )
                yield keys, piece.keys
                yield from ((columns[n], _portable(column)) for n, column in piece.columns.items())
            else:
                piece = piece._replace(values=_portable(piece.values))
                contents.pieces.append(entry := _entry(piece, label(piece.name)))
                yield entry.array, piece.values

    with writing_to(path):
        # On a node that does not share the folder, the driver then finds the part missing.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_npz(path, arrays())
        (manifest := path.with_suffix(".json")).write_bytes(msgspec.json.encode(contents) + b"\n")
        sync(path)
        sync(manifest)


def _entry(piece: Piece, array: str) -> PieceEntry:
    values, shape = piece.values, piece.values.shape
    if shape and piece.height is not None:
        shape = (piece.height, *shape[1:])
    rows = piece.rows.indices(shape[0] if shape else 1)
    dtype, finite = values.dtype.name, is_finite(values)
    return PieceEntry(piece.name, array, dtype, shape, rows, piece.trainer, piece.private, finite)


def _portable(values: Array) -> Array:
    return np.asarray(values, FP32 if values.dtype.name in LOW else None, order="C")
