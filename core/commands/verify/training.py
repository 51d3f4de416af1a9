"""`verify` for training programs, split or not: the same steps from the same state, in both."""

from collections.abc import Iterable
from pathlib import Path

from ...analysis.graph import is_training
from ...data.data_files import find_input_files
from ...data.seeding import parse_shapes
from ...errors import InputError
from ...execution.child import run_in_child
from ...execution.emulation import uses_low_precision
from ...ir.dtypes import BF16, FP16
from ...ir.model import Program
from ...options.config_file import recorded_options
from ...partition.split_folder import read_split
from ...passes.plain import make_runnable
from ...passes.schedule import recorded_schedule
from ...passes.table_optimizer import adopt_table_optimizer
from ...report.verdict import Verdict
from ...verification.training.deviations import TrainingComparison
from ...verification.training.replay import TrainingTrial
from ...verification.training.splits import compare_split
from ...verification.training.unsplit import compare_unsplit
from .trial import Trial, folder_type_failures, type_failures

_STEPS = 20
TOLERANCES = {FP16: 0.05, BF16: 0.25}
# Without low precision, only the order of sums differs.
_FP32_TOLERANCE = 1e-3


def verify_training(trial: Trial) -> Verdict:
    (old_path, old), (new_path, new) = trial.original, trial.converted
    if not (is_training(old) and is_training(new)):
        cause = f"only one of {old_path} and {new_path} is a training program."
        raise InputError(cause, "Give a program and its own conversion.")
    tolerance = trial.tolerance_or(TOLERANCES)
    run = training_trial(trial, new_path, [new])
    if failures := type_failures(new_path, new):
        return {"tolerance": tolerance, "failures": failures}
    adopt_table_optimizer(old_path, old, None, run.options)
    if lost := sorted(old.persistables().keys() - new.persistables().keys()):
        return {
            "tolerance": tolerance,
            "failures": [f"{new_path} lacks {lost[0]}, which the original has"],
        }
    found = run_in_child(compare_unsplit, run, progress=trial.progress)
    return judged(found, run, tolerance)


def verify_split(trial: Trial, folder: Path) -> Verdict:
    split = read_split(folder)
    programs, wires = split.programs, [TOLERANCES[p.wire] for p in split.plan.parameters if p.wire]
    is_low = any(map(uses_low_precision, programs.values()))
    exact = dict.fromkeys(TOLERANCES, max(wires, default=_FP32_TOLERANCE))
    tolerance = trial.tolerance_or(TOLERANCES if is_low else exact)
    if failures := folder_type_failures(folder, programs):
        return {"tolerance": tolerance, "failures": failures}
    run = training_trial(trial, folder, programs.values())
    found = run_in_child(compare_split, run, progress=trial.progress)
    return judged(found, run, tolerance)


def training_trial(trial: Trial, converted: Path, programs: Iterable[Program]) -> TrainingTrial:
    folder = trial.split or converted.parent
    make_runnable(trial.original[1], None)
    return TrainingTrial(
        trial.original[0],
        converted,
        find_input_files(trial.inputs) if trial.inputs else [],
        parse_shapes(trial.shape, trial.original[1].feeds()),
        trial.init,
        trial.steps or _STEPS,
        trial.batch_size,
        recorded_schedule(programs, folder),
        recorded_options(folder),
        trial.device,
        trial.reading,
    )


def judged(found: TrainingComparison, run: TrainingTrial, tolerance: float) -> Verdict:
    files = run.files
    seeded = "the data was seeded noise; give --inputs to judge the training on real data"
    return {
        "tolerance": tolerance,
        "error": found.error,
        "loss_error": found.loss_error,
        "failures": list(found.failures(tolerance)),
        "warnings": [*found.warnings, *([] if files else [seeded])],
        "emulated": found.emulated,
        "inputs": {"files": len(files), "seeded": None if files else {}},
        "outputs": [{"name": name, "error": e} for name, e in found.parameter_errors().items()],
        "steps": len(found.losses),
        "skipped_steps": found.skipped,
        "losses": {
            "original": [original for original, _ in found.losses],
            "converted": [converted for _, converted in found.losses],
        },
    }
