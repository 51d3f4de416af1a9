"""The trained weights in a `--save` file or a checkpoint, as whole fp32 tensors."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..formats.arrays import read_arrays
from ..formats.checkpoints import fitted
from ..formats.tensors import Array, numpy_dtype
from ..ir.model import Cell, Value
from ..partition.plan import TRAINER, SplitPlan, server_role
from .checkpoints import INDEX_NAME, latest_sharded, latest_whole
from .parameter_files import matching, mean_of_copies, read_init


def read_trained(
    path: Path, stored: Mapping[str, Value], plan: SplitPlan | None
) -> dict[str, Array]:
    """Every one of `stored`. A split's checkpoint is put together by the `plan` that wrote it."""
    root = path.parent if path.name == INDEX_NAME else path
    if not root.is_dir():
        arrays = read_init(path, stored)
    elif plan and (sharded := latest_sharded(root, plan)):
        arrays = matching(_from_shards(sharded.path, plan, stored), stored, path)
    elif whole := latest_whole(root):
        arrays = read_init(whole.path, stored)
    elif (root / INDEX_NAME).exists():
        raise InputError(f"{path} is the checkpoint of a split.", "Export that split's folder.")
    else:
        remedy = "Give --params the file of `train --save`, or the folder of `train --checkpoint`."
        raise InputError(f"{path} holds no checkpoint.", remedy)
    if lacking := [name for name in stored if name not in arrays]:
        more = f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""
        raise InputError(f"{path} lacks {lacking[0]}{more}.", "Give this program's own weights.")
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise InputError(f"{path} holds NaN in {name}.", "Export from an earlier state.")
    return arrays


def _from_shards(folder: Path, plan: SplitPlan, stored: Mapping[str, Value]) -> dict[str, Array]:
    placed = [parameter for parameter in plan.parameters if parameter.name in stored]
    arrays = {p.name: np.empty(p.shape, numpy_dtype(p.dtype)) for p in placed}
    for server in range(plan.servers):
        path = folder / f"{server_role(server)}.npz"
        held = read_arrays(path)
        for parameter in placed:
            if shard := parameter.shard_on(server):
                rows = np.atleast_1d(arrays[parameter.name])[shard.rows]
                part = Value(Cell(parameter.name), parameter.dtype, rows.shape)
                rows[:] = fitted(held.get(parameter.name, np.empty(0)), part, path)
    own = [read_arrays(folder / f"{TRAINER}-{rank}.npz") for rank in range(plan.trainers)]
    for name in stored.keys() - arrays.keys():
        if all(name in tensors for tensors in own):
            arrays[name] = mean_of_copies([tensors[name] for tensors in own])
    return arrays
