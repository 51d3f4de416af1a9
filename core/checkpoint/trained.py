"""The trained weights in `--save` files or a checkpoint: whole fp32 tensors, and hash tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from ..errors import InputError
from ..formats.streamed import Streamed
from ..formats.tensors import Array, numpy_dtype
from ..ir.model import Value
from ..partition.placement import Shard
from ..partition.plan import Placement, SplitPlan
from ..tables.eviction import slices
from ..tables.hash_shard import HashShard, ShardSettings, open_hash_shards
from ..tables.sharded import in_this_process
from .hash_tables import load_rows, restore_tables
from .init_files import Init, no_hash_table, read_inits
from .loading import Checkpoint
from .migrations import WholeCheckpoint
from .parameter_files import matching, saved_client
from .run_folder import INDEX_NAME, latest_checkpoint
from .saved_rows import rows_in_arrays


@dataclass(frozen=True)
class Trained:
    arrays: dict[str, Array]
    tables: Mapping[str, HashShard]
    warnings: list[str]
    # Whose private parameters are among them, where that is known.
    client: int | None


def read_trained(
    paths: Sequence[Path],
    stored: Mapping[str, Value],
    tables: Sequence[Placement],
    plan: SplitPlan | None,
    client: int | None = None,
) -> Trained:
    """Every one of `stored`. Only a checkpoint of the first release may need the `plan`."""
    path, tables = paths[0], list(map(_rows_alone, tables))
    plain = {n: value for n, value in stored.items() if all(n != table.name for table in tables)}
    root, stores = (
        path.parent if path.name == INDEX_NAME else path,
        open_hash_shards(tables, 0, "", ShardSettings()),
    )
    if paths[1:] or not root.is_dir():
        init = read_inits(paths, plain, tables)
        found, owner = init.names(), saved_client(paths[-1])
    elif checkpoint := latest_checkpoint(root, plan.parameters if plan else ()):
        owners = sorted({owner for name in stored for owner in checkpoint.owners(name)})
        owner = client if client in owners else next(iter(owners), None)
        if owner is not None:
            checkpoint = checkpoint.with_private_of(owner)
        init = _from_checkpoint(checkpoint, plain, stores)
        found = {*init.given, *(name for name in stores if name in checkpoint)}
    else:
        remedy = "Give --params the file of `train --save`, or the folder of `train --checkpoint`."
        raise InputError(f"{path} holds no checkpoint.", remedy)
    if client not in (None, owner):
        raise InputError(
            f"{paths[-1]} holds no private parameters that are known to be client {client}'s.",
            f"Give a checkpoint with that client, or a file of `train --client {client} --save`.",
        )
    if lacking := [name for name in stored if name not in found]:
        more = f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""
        raise InputError(f"{path} lacks {lacking[0]}{more}.", "Give this program's own weights.")
    for name, array in init.given.items():
        if np.isnan(array).any():
            raise InputError(f"{paths[-1]} holds NaN in {name}.", "Export from an earlier state.")
    load_rows(in_this_process(stores), init.rows)
    return Trained(init.given, stores, init.warnings, owner)


def served_rows(store: HashShard) -> tuple[Array, Streamed]:
    """Its keys, rising as int64, and their rows behind one of zeros."""
    width, dtype = store.table.shape[1], numpy_dtype(store.table.dtype)
    keys = np.sort(store.keys())

    def runs() -> Iterator[Array]:
        yield np.zeros((1, width), dtype)
        for part in slices(len(keys), store.keys_at_once):
            yield store.pull(keys[part], trains=False)

    return keys, Streamed((len(keys) + 1, width), dtype, runs())


def _rows_alone(table: Placement) -> Placement:
    """In one process, and without the optimizer's state."""
    assert table.hashing
    hashing, shards = structs.replace(table.hashing, fills=()), (Shard(0, 0, table.shape[0]),)
    return structs.replace(table, state=(), shards=shards, hashing=hashing)


def _from_checkpoint(
    checkpoint: Checkpoint, stored: Mapping[str, Value], stores: Mapping[str, HashShard]
) -> Init:
    path = checkpoint.path
    if isinstance(checkpoint, WholeCheckpoint):
        rows = (rows_in_arrays(path, store.table, checkpoint.arrays) for store in stores.values())
        return Init(matching(checkpoint.arrays, stored, path), list(filter(None, rows)))
    checkpoint.check(stored)
    if keyed := next(filter(checkpoint.is_keyed, stored), None):
        raise no_hash_table(path, keyed)
    with closing(checkpoint):
        restore_tables(stores, checkpoint)
        arrays = {name: checkpoint.whole(name) for name in stored if checkpoint.has(name)}
    return Init(matching(arrays, stored, path))
