"""What is checked and done around the passes of a training program, be it split or not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...analysis.graph import analyse, is_training
from ...checkpoint.signature import placed_arrays, signature_of
from ...data.features import fitted_transforms
from ...errors import InputError, listed
from ...formats.weights.pdparams import Contents, checkpoint_files, fitted, read_contents
from ...formats.weights.streaming import finite_peak
from ...ir.edit import copy_program, empty_like
from ...ir.model import Program, Value
from ...options.transforms import TRANSFORMS_NAME, Transforms, read_transforms, transforms_text
from ...partition.hashed.finding import find_hash_tables
from ...passes.feature_ops import add_features
from ...passes.pipeline import TrainingProgram
from ...passes.plain import fit_metric_state, make_runnable, plain_form
from ...passes.rates import assigned_peaks, filled_numbers, last_values
from ...passes.table_optimizer import adopt_table_optimizer
from .job import ConvertJob
from .rewrite import Rewrite

# The arrays of each file of a checkpoint.
Checkpoint = dict[Path, Contents]


def saved_checkpoint(job: ConvertJob) -> Checkpoint:
    if job.options.precision.no_params and not job.params:
        return {}
    stored = job.main.persistables()
    checkpoint = {}
    for path in checkpoint_files(job.path, job.params):
        arrays, notes = read_contents(path, stored)
        signature = partial(signature_of, job.main, None, (), _transforms(job))
        arrays = placed_arrays(arrays, signature, path)
        checkpoint[path] = Contents(arrays, notes)
        if arrays and stored.keys().isdisjoint(arrays):
            remedy = "Name the right one with --params, or leave it out with --no-params."
            raise InputError(f"{path} holds none of the tensors of {job.path}.", remedy)
        for name in filter(stored.__contains__, arrays):
            fitted(arrays[name], stored[name], path)
    return checkpoint


def training_programs(job: ConvertJob, checkpoint: Checkpoint) -> list[TrainingProgram]:
    """One for each MODEL."""
    if job.startup:
        for path, main in job.mains.items():
            _check_startup(path, main, *job.startup)
    startup = job.startup[1] if job.startup else empty_like(job.main)
    saved = {name: array for arrays, _ in checkpoint.values() for name, array in arrays.items()}
    numbers = filled_numbers(startup)
    if not job.options.split.splits:  # which take only the parameters from a checkpoint
        numbers |= {name: float(a.item().real) for name, a in saved.items() if a.size == 1}
    peaks = assigned_peaks(startup) | {name: abs(number) for name, number in numbers.items()}
    floats = {name: a for name, a in saved.items() if a.dtype == np.float32 and a.size}
    peaks |= {name: finite_peak(a.reshape(-1)) for name, a in floats.items()}
    trainings = [
        replace(TrainingProgram.of(path, main, startup, job.options), numbers=numbers, peaks=peaks)
        for path, main in job.mains.items()
    ]
    transforms = _transforms(job)
    for training in trainings:
        training.transforms = transforms
        if job.options.update.feature:
            training.run(plain_form, add_features)
    return trainings


def _transforms(job: ConvertJob) -> Transforms:
    """Those of --feature. A program that has been converted with some keeps its own."""
    options, inherited = job.options, read_transforms(job.path.parent)
    if not options.update.feature:
        return inherited
    if inherited:
        cause = f"{job.path} has been converted with --feature already."
        raise InputError(cause, "Convert the original, or leave --feature out to keep those.")
    # Hash tables are found in copies, since --table-optimizer may be what lets a table be one.
    mains, hash_tables = [], set[str]()
    for path, original in job.mains.items():
        main, startup = copy_program(original), job.startup and copy_program(job.startup[1])
        make_runnable(main, startup)
        adopt_table_optimizer(path, main, startup, options)
        if options.split.runtime != "fleet" and (graph := analyse(main)):
            globs = options.update.hash_tables
            hash_tables.update(find_hash_tables(main, graph, startup, globs, warnings=[]))
        mains.append(main)
    return fitted_transforms(options.update.feature, mains, hash_tables)


def rewrite_of(
    job: ConvertJob, programs: dict[str, Program], trainings: Sequence[TrainingProgram]
) -> Rewrite:
    reasons = {op: reason for training in trainings for op, reason in training.reasons.items()}
    rewrite = Rewrite(programs, reasons, job.options, trains=True)
    rewrite.notes += dict.fromkeys(note for each in trainings for note in each.notes)
    rewrite.warnings += dict.fromkeys(warning for each in trainings for warning in each.warnings)
    if transforms := trainings[0].transforms:
        rewrite.files[TRANSFORMS_NAME] = transforms_text(transforms).encode()
        rewrite.notes += _feature_notes(transforms)
    return rewrite


def _feature_notes(transforms: Transforms) -> list[str]:
    """One for all the feeds that differ only in being their own salt."""
    alike: dict[str, list[str]] = {}
    for feed, transform in transforms.items():
        text = str(transform).replace(f" with the salt {feed} ", " ")
        alike.setdefault(text, []).append(feed)
    return [f"{listed(feeds, 4)}: {text}" for text, feeds in alike.items()]


def _check_startup(main_path: Path, main: Program, path: Path, startup: Program) -> None:
    remedy = "Give --startup the startup program that was saved with this main program."
    if startup.format != main.format:
        raise InputError(f"{path} and {main_path} are in different formats.", remedy)
    fit_metric_state(main, startup)
    stored, started = main.persistables(), last_values(startup)
    if is_training(startup) or (stored and stored.keys().isdisjoint(started)):
        raise InputError(f"{path} is not the startup program of {main_path}.", remedy)
    for name in filter(started.__contains__, stored):
        ours, theirs = stored[name], started[name]
        if ours.size and theirs.size and (ours.size, ours.dtype) != (theirs.size, theirs.dtype):
            cause = f"{path} makes {name} as {_type(theirs)}, but {main_path} has {_type(ours)}."
            raise InputError(cause, remedy)


def _type(value: Value) -> str:
    return f"{value.dtype} {list(value.shape or ())}"
