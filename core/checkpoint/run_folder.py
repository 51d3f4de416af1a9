"""The folder of `--checkpoint`: finding its checkpoint, and replacing that in one step."""

import json
import os
import re
import shutil
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec

from ..data.position import Position
from ..errors import InputError, RunError
from ..files.inputs import read_bounded
from ..files.output import replacing
from ..partition.placement import Count
from ..partition.plan import Placement
from .loading import Checkpoint
from .migrations import STATE_NAME, WholeCheckpoint, current_manifest, sharded_checkpoint
from .parameter_files import not_finite
from .pieces import Manifest

_T = TypeVar("_T")

INDEX_NAME = "checkpoint.json"
_FOLDER = re.compile(r"step-\d+-[0-9a-f]{8}")
_MOST_BYTES = 2**26


class _Index(msgspec.Struct, omit_defaults=True):
    """The one small file that makes the roles' files count."""

    schema_version: Literal[1, 2]
    step: Count
    folder: Annotated[str, msgspec.Meta(pattern=rf"\A{_FOLDER.pattern}\Z")]
    parts: tuple[Annotated[str, msgspec.Meta(pattern=r"\A[^/\\\x00]+\Z")], ...] = ()
    data: Position | None = None
    # In version 1, a digest of the roles and the placement.
    layout: str = ""


def latest_checkpoint(root: Path, parameters: Sequence[Placement] = ()) -> Checkpoint | None:
    """The reader's own `parameters` help to put together what the first release's split wrote."""
    path = root / INDEX_NAME
    if not os.path.lexists(path):
        return WholeCheckpoint.read(root / STATE_NAME) if (root / STATE_NAME).exists() else None
    index = _read(path, _Index)
    folder = root / index.folder
    if index.schema_version == 1:
        return sharded_checkpoint(index.step, folder, index.layout, parameters)
    if index.data is None or not index.data.is_sound:
        raise InputError(f"{path} does not say where its data stood.", "Name another folder.")
    return Checkpoint(index.step, root, _parts(folder, index.parts), index.data)


def checkpoint_step(root: Path) -> int | None:
    path = root / INDEX_NAME
    return _read(path, _Index).step if path.exists() else None


def write_checkpoint(
    root: Path,
    step: int,
    position: Position,
    write: Callable[[Path], None],
    constants: Container[str] = (),
) -> None:
    """`write` has the roles fill a folder, which replaces the earlier one if all of it is finite.

    `constants` need not be: a mask may hold infinities.
    """
    folder = root / f"step-{step}-{os.urandom(4).hex()}"
    try:
        write(folder)
        names = tuple(sorted(path.stem for path in folder.glob("*.json")))
        if not names:
            remedy = "Every node needs the --checkpoint folder under the same path."
            raise RunError(f"the roles' files did not appear in {root}.", remedy)
        written = Checkpoint(step, root, _parts(folder, names))
        if name := next((n for n in written.not_finite() if n not in constants), None):
            raise not_finite(f"after step {step:,}, {name}", root)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    with replacing(root / INDEX_NAME) as partial:
        index = _Index(2, step, folder.name, names, position)
        partial.write_text(json.dumps(msgspec.to_builtins(index)) + "\n")
    (root / STATE_NAME).unlink(missing_ok=True)
    for path in root.iterdir():
        if _FOLDER.fullmatch(path.name) and path != folder:
            shutil.rmtree(path, ignore_errors=True)


def _parts(folder: Path, names: Sequence[str]) -> dict[Path, Manifest]:
    manifests = {folder / f"{name}.npz": _read(folder / f"{name}.json", Manifest) for name in names}
    return {path: current_manifest(manifest, path) for path, manifest in manifests.items()}


def _read(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(json.loads(read_bounded(path, _MOST_BYTES)), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = f"{path} is a file that ampify did not write for a checkpoint: {error}."
        raise InputError(cause, "Name another folder.") from None
