"""What earlier releases saved, turned into today's types as it is opened."""

import hashlib
import json
import math
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count, takewhile
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from ..data.position import Position
from ..errors import InputError
from ..files.output import sync
from ..formats.arrays import ArrayFile
from ..formats.tensors import numpy_dtype
from ..formats.weights.pdparams import read_checkpoint
from ..partition.placement import Demand, Placement, place_blocks
from ..partition.plan import TRAINER, server_role
from .loading import Checkpoint
from .parameter_files import open_arrays
from .pieces import KeyKind, Manifest, PieceEntry, TableEntry
from .records import STEP_FOLDER, StepRecord

STATE_NAME, _STEPS_DONE = "state.pdparams", "ampify.steps_done"
_PLACEMENT_KEYS = ("name", "shape", "dtype", "sparse", "state", "shards")

_Headers = dict[str, tuple[tuple[int, ...], str]]
# Version 2 kept all else of a hash table as further tables, whose names end in these.
_KEY_KINDS: dict[str, KeyKind] = {"@waiting": "waiting", "@evicted": "evicted"}
_DAYS, _UNSAVED = "@days", "@unsaved"
_MARKS = (_DAYS, _UNSAVED, "@keyed", "@seed")


def current_manifest(manifest: Manifest, arrays: Path) -> Manifest:
    """A role's manifest of any version. `arrays` is the .npz that it describes."""
    if manifest.tables or not manifest.keyed:
        return manifest
    by_name = {entry.table: entry for entry in manifest.keyed}
    keyed, tables = [], {}
    for entry in manifest.keyed:
        table, at, ending = entry.table.rpartition("@")
        if kind := _KEY_KINDS.get(at + ending):
            keyed.append(structs.replace(entry, table=table, kind=kind))
        elif at + ending not in _MARKS:
            keyed.append(entry)
            tables[entry.table] = entry
    states = []
    for name, entry in tables.items():
        decays: tuple[float, ...] = ()
        if days := by_name.get(name + _DAYS):
            with closing(ArrayFile(arrays)) as file:
                decays = tuple(file.read(days.columns.get("@decay", "")).real.ravel().tolist())
        is_saved = name + _UNSAVED not in by_name
        states.append(TableEntry(name, is_saved, decays, entry.trainer, entry.private))
    return Manifest(manifest.pieces, keyed, states)


def recovered_record(folder: Path) -> StepRecord | None:
    """For a step folder that has lost its record. Where its data stood is lost with that."""
    named, parts = STEP_FOLDER.fullmatch(folder.name), sorted(p.stem for p in folder.glob("*.npz"))
    if not (named and parts):
        return None
    if described := tuple(part for part in parts if (folder / f"{part}.json").exists()):
        return StepRecord(2, int(named[1]), folder.name, described, Position().to_json())
    return StepRecord(1, int(named[1]), folder.name)


def saved_client(path: Path) -> int | None:
    """A file without a record may name the owner of its private parameters in its ZIP comment."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        found = re.fullmatch(rb"client (\d{1,9})", archive.comment)
    return int(found[1]) if found else None


def first_record(root: Path) -> StepRecord:
    """In version 1, one process kept one file of whole tensors, in no step folder."""
    done = read_checkpoint(path := root / STATE_NAME).get(_STEPS_DONE, np.empty(0))
    if done.shape or done.dtype != np.int64 or done < 0:
        raise InputError(f"{path} is no checkpoint of `ampify train`.", "Name another folder.")
    return StepRecord(1, int(done))


@contextmanager
def moving_state(root: Path, folder: Path) -> Iterator[None]:
    """Copies that file into a step folder, and removes it once the folder has been completed."""
    shutil.copyfile(root / STATE_NAME, folder / STATE_NAME)
    sync(folder / STATE_NAME)
    yield
    sync(root)
    (root / STATE_NAME).unlink()


def first_checkpoint(
    record: StepRecord, folder: Path, parameters: Sequence[Placement]
) -> Checkpoint:
    """Version 1 has no manifests, so they are made of the arrays' headers."""
    if not (path := folder / STATE_NAME).exists():
        return _sharded_checkpoint(record.step, folder, record.layout, parameters)
    headers = open_arrays(path).headers()
    headers.pop(_STEPS_DONE, None)
    return Checkpoint(record.step, path, {path: _of_whole_tensors(headers, None)})


def _of_whole_tensors(headers: _Headers, trainer: int | None) -> Manifest:
    return Manifest(
        [
            PieceEntry(name, name, dtype, shape, (0, shape[0] if shape else 1, 1), trainer)
            for name, (shape, dtype) in headers.items()
        ]
    )


def _sharded_checkpoint(
    step: int, folder: Path, layout: str, parameters: Sequence[Placement]
) -> Checkpoint:
    """Places the parameters as the writer did, which its digest `layout` confirms."""
    servers = _headers(folder / f"{server_role(n)}.npz" for n in count())
    trainers = _headers(folder / f"{TRAINER}-{n}.npz" for n in count())
    placed = _placed_again(parameters, [held for _, held in servers]) if len(servers) > 1 else []
    is_known = layout in (
        _layout(len(servers), len(trainers), geo, placed) for geo in (True, False)
    )
    if len(servers) != 1 and not is_known:
        raise InputError(
            f"{folder} is a split's checkpoint in an earlier form, which does not say which "
            "rows each server held.",
            "Resume it once with the split that wrote it: `--steps 0` only rewrites it.",
        )
    cut = {name: parameter for parameter in placed for name in (parameter.name, *parameter.state)}
    parts = {}
    for server, (path, held) in enumerate(servers):
        parts[path] = Manifest()
        for name, (shape, dtype) in held.items():
            rows = (0, shape[0] if shape else 1, 1)
            if name in cut and (shard := cut[name].shard_on(server)):
                shape, rows = cut[name].shape, (shard.start, shard.stop, shard.step)
            parts[path].pieces.append(PieceEntry(name, name, dtype, shape, rows))
    for rank, (path, held) in enumerate(trainers):
        parts[path] = _of_whole_tensors(held, rank)
    return Checkpoint(step, folder.parent, parts, trainers=max(len(trainers), 1))


def _headers(paths: Iterator[Path]) -> list[tuple[Path, _Headers]]:
    found = []
    for path in takewhile(Path.exists, paths):
        with closing(ArrayFile(path)) as file:
            found.append((path, file.headers()))
    return found


def _placed_again(parameters: Sequence[Placement], servers: list[_Headers]) -> list[Placement]:
    counts = {}
    for p in parameters:
        nbytes = math.prod(p.shape) * numpy_dtype(p.dtype).itemsize * (1 + len(p.state))
        blocks = sum(p.name in held for held in servers)
        counts[Demand(p.name, p.shape, nbytes, p.sparse)] = max(blocks, 1)
    shards = place_blocks(counts, len(servers))
    return [structs.replace(p, shards=tuple(shards[p.name])) for p in parameters]


def _layout(servers: int, trainers: int, is_geo: bool, parameters: Sequence[Placement]) -> str:
    placed = [{key: getattr(p, key) for key in _PLACEMENT_KEYS} for p in parameters]
    facts = [servers, trainers, is_geo, msgspec.to_builtins(placed)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
