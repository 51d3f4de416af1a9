"""A checkpoint's folder: a file for each role, and the one small file that makes them count."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from ...errors import InputError
from ...formats.files import read_bounded
from ...formats.output import replacing
from ...formats.typed_json import parsed
from ...partition.plan import SplitPlan

INDEX_NAME = "checkpoint.json"
SCHEMA_VERSION = 1

_FOLDER = re.compile(r"step-\d+-[0-9a-f]{8}")
_MOST_BYTES = 2**16


@dataclass(frozen=True)
class Checkpoint:
    schema_version: int
    step: int
    # A digest of the roles and the placement, which must be the same on resuming.
    layout: str
    folder: str


def _layout(cluster: SplitPlan) -> str:
    placement = msgspec.to_builtins(cluster.parameters)
    facts = [cluster.servers, cluster.trainers, cluster.mode == "geo", placement]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def latest(root: Path, cluster: SplitPlan) -> Checkpoint | None:
    path = root / INDEX_NAME
    if not os.path.lexists(path):
        return None
    try:
        found: Checkpoint = parsed(Checkpoint, json.loads(read_bounded(path, _MOST_BYTES)))
        if found.schema_version != SCHEMA_VERSION or not _FOLDER.fullmatch(found.folder):
            raise ValueError("it has another version, or names a folder that ampify did not write")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no checkpoint of a split: {error}.", "Name another.") from None
    if found.layout != _layout(cluster):
        raise InputError(
            f"{path} is of a split with other roles or another placement.",
            "Resume with the folder that wrote it; --save and --init move weights between splits.",
        )
    return found


@contextmanager
def writing(root: Path, cluster: SplitPlan, step: int) -> Iterator[Path]:
    """A folder for the roles' files, which replaces the earlier one only once it is complete."""
    written = Checkpoint(
        SCHEMA_VERSION, step, _layout(cluster), f"step-{step}-{os.urandom(4).hex()}"
    )
    yield root / written.folder
    with replacing(root / INDEX_NAME) as partial:
        partial.write_text(json.dumps(asdict(written)) + "\n")
    for path in root.iterdir():
        if _FOLDER.fullmatch(path.name) and path.name != written.folder:
            shutil.rmtree(path, ignore_errors=True)
