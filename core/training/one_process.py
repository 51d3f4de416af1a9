"""Trains a program that is not split. Runs in a child process."""

import time
from itertools import chain
from pathlib import Path

import numpy as np

from ..data.batches import id_limits, needed_feeds, open_data
from ..errors import InputError
from ..formats.checkpoints import read_checkpoint
from ..formats.tensors import Array
from ..passes.state import stored_inputs
from ..progress import Progress
from .job import TrainOptions, TrainResult, outcome_warnings, status
from .parameter_files import matching, read_init, write_save
from .trainer import Trainer, load_model

_STATE_FILE = "state.pdparams"
_STEPS_DONE = "ampify.steps_done"


def train_in_one_process(folder: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    model = load_model(folder)
    main = model.main
    if not model.graph.trains:
        raise InputError(
            f"{model.path} computes gradients, but has no optimizer to apply them.",
            "Convert the main program that was saved after the optimizer's minimize().",
        )
    data = open_data(options.data, needed_feeds(main), options.batch_size, id_limits(main))
    given = read_init(options.init, main.persistables()) if options.init else {}
    trainer = Trainer(model, options.device)
    first, resumed = _resumed(trainer, options)
    trainer.start(given | resumed, options.seed)

    losses: list[float] = []
    skipped, last, began = 0, data.steps(options.steps), time.perf_counter()
    with progress.task("Training", None if last is None else max(last - first, 0)) as advance:
        for number, batch in enumerate(data.batches(start=first, steps=last), first):
            # Seeding each step gives a resumed run the dropout of an unbroken one.
            trainer.session.seed(options.seed + number + 1)
            step = trainer.step(batch)
            losses.append(step.loss)
            skipped += step.skipped
            advance(status=status(step.loss, trainer.loss_scale(), skipped))
            if (number + 1) % options.checkpoint_every == 0:
                _keep(trainer, options, number + 1)
    seconds = time.perf_counter() - began
    done = first + len(losses)
    if not losses or done % options.checkpoint_every:
        _keep(trainer, options, done)
    if options.save:
        write_save(options.save, trainer.parameters())
    return TrainResult(
        losses=losses,
        first_step=first,
        loss_scale=trainer.loss_scale(),
        skipped_steps=skipped,
        emulated=trainer.emulated,
        seconds=seconds,
        warnings=_warnings(trainer, options, given, losses, skipped),
    )


def _resumed(trainer: Trainer, options: TrainOptions) -> tuple[int, dict[str, Array]]:
    """The steps that the checkpoint has behind it, and its tensors."""
    if options.checkpoint is None:
        return 0, {}
    path = options.checkpoint / _STATE_FILE
    options.check_resume(path.exists())
    if not options.resume:
        return 0, {}
    arrays = read_checkpoint(path)
    done = arrays.get(_STEPS_DONE, np.empty(0))
    needed = {value.name for value in stored_inputs(trainer.model.main)}
    if done.shape or done.dtype != np.int64 or done < 0 or not needed <= arrays.keys():
        cause = f"{path} is no checkpoint of {trainer.model.path}."
        raise InputError(cause, "Name the folder that this program's training wrote.")
    return int(done), matching(arrays, trainer.stored, path)


def _keep(trainer: Trainer, options: TrainOptions, done: int) -> None:
    if options.checkpoint:
        count = (_STEPS_DONE, np.array(done, np.int64))
        write_save(options.checkpoint / _STATE_FILE, chain([count], trainer.state()))


def _warnings(
    trainer: Trainer,
    options: TrainOptions,
    given: dict[str, Array],
    losses: list[float],
    skipped: int,
) -> list[str]:
    lacking = [name for name in trainer.parameter_names() if name not in given]
    warnings = outcome_warnings(options, lacking, losses, skipped == len(losses))
    if trainer.assumed:
        warnings.append("no startup program made the optimizer's state, so it began at its default")
    return warnings
