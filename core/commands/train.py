"""`train`: runs what `convert` wrote."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..execution.child import run_in_child
from ..options import StrPath
from ..partition.folder import is_split, read_plan
from ..progress import Progress
from ..training.job import TrainOptions, TrainResult
from ..training.one_process import train_in_one_process
from ..validation import known_keys

__all__ = ["TrainResult", "train"]

_PATHS = ("init", "save", "checkpoint")
_OF_A_SPLIT = ("address", "max_restarts", "launch_barrier", "timeout")


def train(
    folder: StrPath,
    data: StrPath,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> TrainResult:
    """Trains the programs in `folder`. `options` are the flags of `ampify train`."""
    given = {k: v for k, v in known_keys(TrainOptions, options).items() if v is not None}
    given |= {key: Path(given[key]).absolute() for key in _PATHS if key in given}
    settings = TrainOptions(data=os.fspath(data), **given)
    _check_outputs(settings)
    return _dispatch(Path(folder), settings, progress or Progress())


def _dispatch(folder: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    # A split's runtime is imported on demand: it is large, and some of it loads only on Unix.
    if is_split(folder) and read_plan(folder).runtime == "fleet":
        from ..training.fleet.launcher import train_on_fleet

        return run_in_child(train_on_fleet, folder, options, progress=progress)

    if is_split(folder):
        from ..training.ray.job import train_on_ray

        return run_in_child(train_on_ray, folder, options, progress=progress)

    for option in fields(options):
        if option.name in _OF_A_SPLIT and getattr(options, option.name) != option.default:
            raise InputError(
                f"--{option.name.replace('_', '-')} is for a split, and {folder} holds none.",
                "Leave the option out, or convert with --servers.",
            )
    return run_in_child(train_in_one_process, folder, options, progress=progress)


def _check_outputs(options: TrainOptions) -> None:
    """Finds out before the first step, and not after the last, that nothing could be saved."""
    if options.save and options.save.resolve() == Path(options.data).resolve():
        raise InputError(
            f"--save would overwrite the data in {options.save}.", "Name another file."
        )
    for folder in filter(None, (options.save and options.save.parent, options.checkpoint)):
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"{existing} is no folder that can be written to.", "Name another.")
