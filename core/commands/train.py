"""`train`: runs what `convert` wrote."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from signal import SIGINT, SIGTERM, Signals
from typing import Any

from ..checkpoint.parameter_files import is_saved_file
from ..checkpoint.run_folder import RunFolder
from ..data.data_files import named_paths
from ..errors import InputError
from ..execution.child import run_in_child
from ..execution.stopping import StopSignals
from ..files.locks import sole_writer
from ..files.overwriting import Output, check_outputs
from ..formats.folders import program_inputs
from ..options import StrPath
from ..options.combinations import check_combinations
from ..options.combinations.train import TRAIN
from ..options.train import TrainOptions
from ..paddlerec.defaults import with_job_defaults
from ..progress import Progress
from ..training.launch import launch
from ..training.result import TrainResult
from ..training.tuning import role_environment

__all__ = ["Stopped", "TrainResult", "train"]


class Stopped(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended the job. Its `result` says where, and what has been kept."""

    def __init__(self, signal: Signals, result: TrainResult | None, root: Path | None) -> None:
        step = result.last_step if result else None
        where = "" if step is None else f" after step {step:,}"
        if root is None:
            kept = "There is no checkpoint to go on from: --checkpoint keeps one."
        elif (last := RunFolder(root).latest()) is None:
            kept = f"{root} has no new checkpoint."
        else:
            kept = (
                f"{root} holds the checkpoint of step {last.step:,}, from which --resume goes on."
            )
        super().__init__(text := f"stopped by {signal.name}{where}. {kept}")
        self.exit_code = 128 + signal
        self.result = replace(result or TrainResult(losses=[]), stopped=True, failures=(text,))


def train(
    folder: StrPath,
    data: StrPath | Sequence[StrPath] = (),
    *,
    progress: Progress | None = None,
    **options: Any,
) -> TrainResult:
    """Trains the programs in `folder`. `options` are the flags of `ampify train`."""
    settings = TrainOptions.of(**with_job_defaults(Path(folder), {"data": data, **options}))
    check_combinations(TRAIN, settings)
    # A federation's server trains without data of its own.
    if not (settings.data or settings.connection.only_listens):
        settings = _only_evaluating(settings)
    check_outputs(_outputs(settings), _inputs(Path(folder), settings))
    kept = settings.state.checkpoint
    with sole_writer(kept, "--checkpoint") if kept else nullcontext():
        signals, shown = StopSignals(), progress or Progress()
        try:
            result = run_in_child(
                launch,
                Path(folder),
                settings,
                progress=shown,
                signals=signals,
                environment=role_environment(),
            )
        except KeyboardInterrupt:
            result = None
        if result is None or result.stopped:
            raise Stopped(signals.received or (SIGTERM if result else SIGINT), result, kept)
    return result


def _only_evaluating(options: TrainOptions) -> TrainOptions:
    """Without --data, a job scores the weights that it is given, and changes no checkpoint."""
    state = options.state
    has_weights = state.init or state.resumes or options.steps == 0
    if options.steps or not (options.evaluation.eval_data and has_weights):
        raise InputError(
            "there is no --data to train on.",
            "Give files, folders or globs, or module:function. To only evaluate, give --eval-data "
            "and --init.",
        )
    if state.checkpoint and state.resumes:
        step = "" if state.resume_from is None else f"step-{state.resume_from}"
        start = (str(state.checkpoint / step),)
        state = replace(state, init=start, checkpoint=None, resume=False, resume_from=None)
    return replace(options, steps=0, state=state)


def _outputs(options: TrainOptions) -> list[Output]:
    """They are checked before the first step, and not after the last."""
    kinds: list[tuple[str, Path | None, Callable[[Path], bool], bool]] = [
        ("--checkpoint", options.state.checkpoint, lambda path: RunFolder(path).exists(), True),
        ("--save", options.state.save, partial(is_saved_file, is_delta=False), False),
        ("--save-delta", options.state.save_delta, partial(is_saved_file, is_delta=True), False),
        ("--log", options.evaluation.log, _is_log, False),
        ("--tensorboard", options.evaluation.tensorboard, _has_curves, True),
        # Any scratch folder will do, since the files have names of ampify's own.
        ("--table-dir", options.tables.table_dir, lambda path: True, True),
    ]
    return [
        Output(flag, path, is_ours, is_folder) for flag, path, is_ours, is_folder in kinds if path
    ]


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'\{"step": \d+, "(loss|eval|restart)": ', file.read(64)) is not None


def _has_curves(folder: Path) -> bool:
    return any(folder.rglob("events.out.tfevents.*"))


def _inputs(model: Path, options: TrainOptions) -> Iterator[Path]:
    yield from program_inputs(model)
    yield from options.connection.files
    yield from named_paths([*options.data, *options.evaluation.eval_data, *options.state.init])
    if options.state.checkpoint:
        yield from RunFolder(options.state.checkpoint).own_paths()
