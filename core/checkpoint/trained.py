"""The trained weights that `export` serves: whole fp32 tensors, and hash tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from ..errors import InputError, listed
from ..formats.streamed import Streamed
from ..formats.tensors import Array, numpy_dtype
from ..partition.placement import Placement, Shard
from ..tables.hash_shard import HashShard, ShardSettings, open_hash_shards
from ..tables.sharded import in_this_process
from ..tables.usage import slices
from .hash_tables import load_rows
from .init_files import read_inits
from .signature import StoredTensors


@dataclass(frozen=True)
class Trained:
    arrays: dict[str, Array]
    tables: Mapping[str, HashShard]
    # Whose private parameters are among them, where that is known.
    client: int | None
    step: int | None
    notes: list[str]


def read_trained(paths: Sequence[Path], tensors: StoredTensors, client: int | None) -> Trained:
    """Every one of these tensors and hash tables, from what the `paths` hold together."""
    if tensors.is_one_partys and not (tensors.stored or tensors.hash_tables):
        return Trained({}, {}, None, None, [])  # it has only the label
    tables = list(map(_rows_alone, tensors.hash_tables))
    init = read_inits(paths, replace(tensors, hash_tables=tables), client=client)
    if client not in (None, init.client):
        raise InputError(
            f"{paths[-1]} holds no private parameters that are known to be client {client}'s.",
            f"Give a checkpoint with that client, or a file of `train --client {client} --save`.",
        )
    found, wanted = init.names(), [*tensors.stored, *(table.name for table in tables)]
    if lacking := [name for name in wanted if name not in found]:
        more = f" and {len(lacking) - 1} more tensors" if len(lacking) > 1 else ""
        raise InputError(
            f"{paths[0]} lacks {lacking[0]}{more}.", "Give this program's own weights."
        )
    if untrained := [name for name in wanted if name in init.untrained]:
        whose = "" if init.client is None else f" of client {init.client}"
        raise InputError(
            f"{paths[-1]} was saved before any step had trained {listed(untrained, 4)}{whose}.",
            "Train for some steps, and export what that saves.",
        )
    for name, array in init.given.items():
        if np.isnan(array).any():
            raise InputError(f"{paths[-1]} holds NaN in {name}.", "Export from an earlier state.")
    shards = open_hash_shards(tables, 0, "", ShardSettings())
    load_rows(in_this_process(shards), init.rows)
    return Trained(init.given, shards, init.client, init.step, init.notes)


def served_rows(shard: HashShard) -> tuple[Array, Streamed]:
    """Its keys, rising as int64, and their rows behind one of zeros."""
    width, dtype = shard.table.shape[1], numpy_dtype(shard.table.dtype)
    keys = np.sort(shard.keys())

    def runs() -> Iterator[Array]:
        yield np.zeros((1, width), dtype)
        for part in slices(len(keys), shard.keys_at_once):
            yield shard.pull(keys[part], trains=False)

    return keys, Streamed((len(keys) + 1, width), dtype, runs())


def _rows_alone(table: Placement) -> Placement:
    """In one process, and without the optimizer's state."""
    assert table.hashing
    hashing, shards = structs.replace(table.hashing, fills=()), (Shard(0, 0, table.shape[0]),)
    return structs.replace(table, state=(), shards=shards, hashing=hashing)
