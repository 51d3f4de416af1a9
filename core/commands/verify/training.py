"""`verify` for training programs: the same steps from the same state, in both."""

import math
from pathlib import Path

from ...analysis.graph import is_training
from ...config import CONFIG_NAME, read_config
from ...data.seeding import parse_shapes
from ...errors import InputError
from ...execution.child import run_in_child
from ...formats.arrays import array_files
from ...ir.dtypes import BF16, FP16
from ...passes.schedule import COUNTER, Schedule, parse_schedule
from ...report.survey import Json
from ...report.units import counted
from ...training.comparison import TrainingComparison, TrainingTrial, overall
from ...training.local.comparison import compare_unsplit
from .trial import Trial, blank_report, type_failures

_STEPS = 20
TOLERANCES = {FP16: 0.05, BF16: 0.25}


def verify_training(trial: Trial) -> Json:
    (old_path, old), (new_path, new) = trial.original, trial.converted
    if not (is_training(old) and is_training(new)):
        cause = f"only one of {old_path} and {new_path} is a training program."
        raise InputError(cause, "Give a program and its own conversion.")
    tolerance = trial.tolerance_or(TOLERANCES)
    report = blank_report(tolerance)
    run = training_trial(trial, new_path, COUNTER in new.persistables())
    if failures := type_failures(new_path, new):
        return report | {"failures": failures}
    if lost := sorted(old.persistables().keys() - new.persistables().keys()):
        return report | {"failures": [f"{new_path} lacks {lost[0]}, which the original has"]}
    found = run_in_child(compare_unsplit, run, progress=trial.progress)
    return report | judged(found, run, tolerance)


def training_trial(trial: Trial, converted: Path, counts_steps: bool) -> TrainingTrial:
    if trial.params:
        raise InputError("--params is for inference programs.", "Give the parameters with --init.")
    return TrainingTrial(
        trial.original[0],
        converted,
        array_files(trial.inputs) if trial.inputs else [],
        parse_shapes(trial.shape, trial.original[1].feeds()),
        trial.init,
        trial.steps or _STEPS,
        trial.batch_size,
        _schedule(trial.split or converted.parent) if counts_steps else None,
        trial.device,
    )


def judged(found: TrainingComparison, run: TrainingTrial, tolerance: float) -> Json:
    files = run.files
    seeded = "the data was seeded noise; give --inputs to judge the training on real data"
    return {
        "error": max(overall(found.gradients), overall(found.updates))
        if found.losses
        else math.inf,
        "loss_error": _loss_error(found),
        "failures": _failures(found, tolerance),
        "warnings": [] if files else [seeded],
        "emulated": found.emulated,
        "inputs": {"files": len(files), "seeded": None if files else {}},
        "outputs": [
            {"name": name, "error": own.error}
            for name, own in (found.updates | found.gradients).items()
        ],
        "steps": len(found.losses),
        "skipped_steps": found.skipped,
        "losses": {
            "original": [original for original, _ in found.losses],
            "converted": [converted for _, converted in found.losses],
        },
    }


def _schedule(folder: Path) -> Schedule | None:
    """What the conversion was asked to add. The original's rate then follows its formula."""
    path = folder / CONFIG_NAME
    text = read_config(path).get("lr_schedule") if path.is_file() else None
    return parse_schedule(text) if text else None


def _loss_error(found: TrainingComparison) -> float:
    apart = math.hypot(*(old - new for old, new in found.losses))
    size = math.hypot(*(old for old, _ in found.losses))
    return apart / size if size else apart


def _failures(found: TrainingComparison, tolerance: float) -> list[str]:
    if not found.losses:
        return [
            "every step overflowed and was skipped; "
            "give more --steps, or convert with a lower --init-loss-scaling"
        ]
    failures = []
    for what, parts in (("gradients", found.gradients), ("weights", found.updates)):
        if (error := overall(parts)) > tolerance:
            worst = max(parts, key=lambda name: parts[name].apart)
            failures.append(
                f"over {counted(len(found.losses), 'step')} the {what} have an error of "
                f"{error:.3g}, above {tolerance:g}; the furthest is {worst}"
            )
    if not _loss_error(found) <= tolerance:
        failures.append(
            f"the losses have an error of {_loss_error(found):.3g}, above {tolerance:g}"
        )
    return failures
