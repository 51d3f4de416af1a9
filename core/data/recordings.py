"""Finds a model's own files in a folder that holds the feeds of several."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import msgspec

from ..analysis.graph import is_training
from ..errors import InputError
from ..files.inputs import read_bounded, unreadable
from ..formats.arrays import array_files, read_arrays
from ..ir.model import Program
from ..recording.identity import Identity
from ..recording.writer import MANIFEST_NAME

_MANIFEST_BYTES = 2**16
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Recorded:
    """One model's folder. One that was filled by other means than `record` has no identity."""

    folder: Path
    identity: Identity | None
    files: list[Path]


def recorded_models(folder: Path) -> list[Recorded]:
    """Empty unless `folder` holds a folder for each model, and no feeds of its own."""
    try:
        if not folder.is_dir() or _feed_files(folder):
            return []
        inner = [path for path in sorted(folder.iterdir()) if path.is_dir()]
        found = [Recorded(path, _identity(path), _feed_files(path)) for path in inner]
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from error
    return [model for model in found if model.identity or model.files]


def own_inputs(
    inputs: Path, path: Path, program: Program, params: Path | None, name: str | None
) -> Path:
    """The part of `inputs` that belongs to the program at `path`, which a folder calls `name`."""
    if name and _feed_files(inputs / name) and not _identity(inputs / name):
        return inputs / name
    if not (models := recorded_models(inputs)):
        return inputs
    try:
        identity = Identity.of_files(path, params)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error
    found = _recorded_as(identity, models) or _named(identity.names(), models)
    found = found or _with_feeds_of(program, models)
    if len(found) == 1 and found[0].files:
        return found[0].folder
    if len(found) == 1:
        cause = f"{found[0].folder} holds no feeds: the recording was full before {path} ran."
        raise InputError(cause, "Record again with a larger --max-bytes.")
    if is_training(program) and not any(model.identity for model in models):
        return inputs  # its data may be text, beside a folder of checkpoints
    names = ", ".join(model.folder.name for model in (found or models)[:_NAMES_SHOWN])
    if found:
        cause = f"{inputs} holds several folders that may be the feeds of {path}: {names}."
    else:
        cause = f"{inputs} holds no feeds of {path}, only those of {names}."
    raise InputError(cause, f"Record a command that runs it, or name one: --inputs {inputs}/NAME.")


def _feed_files(folder: Path) -> list[Path]:
    try:
        return array_files(folder) if folder.is_dir() else []
    except InputError:
        return []


def _identity(folder: Path) -> Identity | None:
    path = folder / MANIFEST_NAME
    if not path.exists():
        return None
    try:
        return msgspec.json.decode(read_bounded(path, _MANIFEST_BYTES), type=Identity)
    except (ValueError, RecursionError) as error:
        cause = f"{path} is not what `ampify record` wrote: {error}."
        raise InputError(cause, f"Record again, or give --inputs {folder}.") from error


def _recorded_as(identity: Identity, models: list[Recorded]) -> list[Recorded]:
    """The same bytes wherever they lie now, or else what was saved again in the same place."""
    known = [(model, model.identity) for model in models if model.identity]
    copies = [(model, other) for model, other in known if other.digest == identity.digest]
    if not copies:
        return [model for model, other in known if other.path == identity.path]
    # Two copies of one model may have different jobs.
    nearest = max(_shared_end(identity, other) for _, other in copies)
    return [model for model, other in copies if _shared_end(identity, other) == nearest]


def _shared_end(one: Identity, other: Identity) -> int:
    ends = (reversed(Path(identity.path or "").parts) for identity in (one, other))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))))


def _named(names: list[str], models: list[Recorded]) -> list[Recorded]:
    unknown = {model.folder.name: model for model in models if model.identity is None}
    return [unknown[name] for name in names if name in unknown][:1]


def _with_feeds_of(program: Program, models: list[Recorded]) -> list[Recorded]:
    """A program that the command built, and did not load, is known only by its feeds' names."""
    wanted = {feed.name for feed in program.feeds()}
    built = (m for m in models if m.identity and not m.identity.is_saved and m.files)
    return [model for model in built if wanted <= read_arrays(model.files[0]).keys()]
