"""`verify` for a split: its roles step together in one process, beside the original."""

from pathlib import Path

from ...execution.child import run_in_child
from ...execution.emulation import uses_low_precision
from ...partition.split_folder import read_split
from ...report.verdict import Verdict
from ...verification.training.splits import compare_split
from .training import TOLERANCES, judged, training_trial
from .trial import Trial, folder_type_failures

# Without low precision, only the order of sums differs.
_FP32_TOLERANCE = 1e-3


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
