"""The trained weights in a `--save` file or a checkpoint, as whole fp32 tensors."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..formats.tensors import Array
from ..ir.model import Value
from ..partition.plan import SplitPlan
from .checkpoint_folder import INDEX_NAME, latest_checkpoint
from .checkpoints import Checkpoint
from .first_checkpoints import WholeCheckpoint
from .parameter_files import matching, read_init


def read_trained(
    path: Path, stored: Mapping[str, Value], plan: SplitPlan | None
) -> dict[str, Array]:
    """Every one of `stored`. Only a checkpoint of the first release may need the `plan`."""
    root = path.parent if path.name == INDEX_NAME else path
    if not root.is_dir():
        arrays = read_init(path, stored)
    elif checkpoint := latest_checkpoint(root, plan.parameters if plan else ()):
        arrays = matching(_whole_tensors(checkpoint, stored), stored, path)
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


def _whole_tensors(checkpoint: Checkpoint, stored: Mapping[str, Value]) -> dict[str, Array]:
    if isinstance(checkpoint, WholeCheckpoint):
        return checkpoint.arrays
    checkpoint.check(stored)
    with closing(checkpoint):
        return {name: checkpoint.whole(name) for name in stored if checkpoint.has(name)}
