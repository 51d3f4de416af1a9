"""The two forms of a checkpoint: one file of whole tensors, or a file for each role of a split."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from ..errors import InputError
from ..formats.checkpoints import read_checkpoint
from ..formats.files import read_bounded
from ..formats.output import replacing
from ..formats.tensors import Array
from ..partition.plan import SplitPlan
from .parameter_files import write_save

_STATE_NAME, _STEPS_DONE = "state.pdparams", "ampify.steps_done"
INDEX_NAME = "checkpoint.json"
_FOLDER = re.compile(r"step-\d+-[0-9a-f]{8}")
_MOST_BYTES = 2**16


class Checkpoint(NamedTuple):
    step: int
    # The one file, or the folder of the roles' files.
    path: Path


class _Index(msgspec.Struct):
    """The one small file that makes the roles' files count."""

    schema_version: Literal[1]
    step: Annotated[int, msgspec.Meta(ge=0)]
    # A digest of the roles and the placement, which must be the same on resuming.
    layout: str
    folder: str


def latest_whole(root: Path) -> Checkpoint | None:
    path = root / _STATE_NAME
    if not path.exists():
        return None
    done = read_checkpoint(path).get(_STEPS_DONE, np.empty(0))
    if done.shape or done.dtype != np.int64 or done < 0:
        raise InputError(f"{path} is no checkpoint of `ampify train`.", "Name another folder.")
    return Checkpoint(int(done), path)


def write_whole(root: Path, step: int, state: Iterable[tuple[str, Array]]) -> None:
    write_save(root / _STATE_NAME, chain([(_STEPS_DONE, np.array(step, np.int64))], state))


def latest_sharded(root: Path, plan: SplitPlan) -> Checkpoint | None:
    path = root / INDEX_NAME
    if not os.path.lexists(path):
        return None
    try:
        index = msgspec.convert(json.loads(read_bounded(path, _MOST_BYTES)), _Index)
        if not _FOLDER.fullmatch(index.folder):
            raise ValueError("it names a folder that ampify did not write")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is no checkpoint of a split: {error}.", "Name another.") from None
    if index.layout != _layout(plan):
        raise InputError(
            f"{path} is of a split with other roles or another placement.",
            "Resume with the folder that wrote it; --save and --init move weights between splits.",
        )
    return Checkpoint(index.step, root / index.folder)


@contextmanager
def writing_sharded(root: Path, step: int, plan: SplitPlan) -> Iterator[Path]:
    """A folder for the roles' files, which replaces the earlier one only once it is complete."""
    index = _Index(1, step, _layout(plan), f"step-{step}-{os.urandom(4).hex()}")
    yield root / index.folder
    with replacing(root / INDEX_NAME) as partial:
        partial.write_bytes(msgspec.json.encode(index) + b"\n")
    for path in root.iterdir():
        if _FOLDER.fullmatch(path.name) and path.name != index.folder:
            shutil.rmtree(path, ignore_errors=True)


def _layout(plan: SplitPlan) -> str:
    facts = [plan.servers, plan.trainers, plan.mode == "geo", msgspec.to_builtins(plan.parameters)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
