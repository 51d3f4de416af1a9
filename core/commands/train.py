"""`train`: runs what `convert` wrote."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from signal import SIGINT, SIGTERM, Signals
from typing import Any

from ..checkpoint.run_folder import checkpoint_step
from ..errors import InputError
from ..execution.child import run_in_child
from ..execution.stopping import StopSignals
from ..files.locks import sole_writer
from ..options import StrPath
from ..progress import Progress
from ..training.launch import launch
from ..training.options import TrainOptions
from ..training.result import TrainResult

__all__ = ["Stopped", "TrainResult", "train"]


class Stopped(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended the job. Its `result` says where, and what has been kept."""

    def __init__(self, signal: Signals, result: TrainResult | None, root: Path | None) -> None:
        step = result.first_step + len(result.losses) if result else None
        where = "" if step is None else f" after step {step:,}"
        if root is None:
            kept = "There is no checkpoint to go on from: --checkpoint keeps one."
        elif (last := checkpoint_step(root)) is None:
            kept = f"{root} has no new checkpoint."
        else:
            kept = f"{root} holds the checkpoint of step {last:,}, from which --resume goes on."
        super().__init__(text := f"stopped by {signal.name}{where}. {kept}")
        self.exit_code = 128 + signal
        self.result = replace(result or TrainResult(losses=[]), stopped=True, failures=(text,))


def train(
    folder: StrPath,
    data: StrPath | Sequence[StrPath],
    *,
    progress: Progress | None = None,
    **options: Any,
) -> TrainResult:
    """Trains the programs in `folder`. `options` are the flags of `ampify train`."""
    settings = TrainOptions.of(data=data, **options)
    if not settings.data:
        raise InputError(
            "--data names nothing.", "Give files, folders or globs, or module:function."
        )
    _check_outputs(settings)
    kept = settings.checkpoint
    with sole_writer(kept, "--checkpoint") if kept else nullcontext():
        signals, shown = StopSignals(), progress or Progress()
        try:
            result = run_in_child(launch, Path(folder), settings, progress=shown, signals=signals)
        except KeyboardInterrupt:
            result = None
        if result is None or result.stopped:
            raise Stopped(signals.received or (SIGTERM if result else SIGINT), result, kept)
    return result


def _check_outputs(options: TrainOptions) -> None:
    """Finds out before the first step, and not after the last, that nothing could be saved."""
    read = {Path(data).resolve() for data in (*options.data, *(options.eval_data or ()))}
    if options.save and options.save.resolve() in read:
        raise InputError(
            f"--save would overwrite the data in {options.save}.", "Name another file."
        )
    read.update(Path(path).resolve() for path in (*options.init, options.save) if path)
    if delta := options.save_delta:
        if delta.resolve() in read:
            raise InputError(f"--save-delta would overwrite {delta}.", "Name another file.")
        read.add(delta.resolve())
    if options.log and options.log.resolve() in read:
        raise InputError(f"--log would overwrite {options.log}.", "Name another file.")
    folders = (file.parent for file in (options.save, delta) if file)
    for folder in filter(None, (*folders, options.checkpoint, options.table_dir)):
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"{existing} is no folder that can be written to.", "Name another.")
