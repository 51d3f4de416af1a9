"""`verify` for a split: its roles step together in one process, beside the original."""

from pathlib import Path

from ..report.survey import Json
from ..runtime.child import run_in_child
from ..runtime.emulation import uses_low_precision
from ..runtime.servers.comparison import compare_split
from ..split.cluster import read_document
from ..split.folder import read_split
from .verify import Trial, type_failures
from .verify_training import judged, tolerance_of, training_trial

# Without low precision, only the order of sums differs.
_FP32_TOLERANCE = 1e-3


def verify_split(trial: Trial, folder: Path) -> Json:
    if read_document(folder)["runtime"] != "ray":
        from .verify_fleet import verify_fleet

        return verify_fleet(trial, folder)
    programs = read_split(folder).programs
    is_low = any(map(uses_low_precision, programs.values()))
    tolerance = tolerance_of(trial) if is_low or trial.tolerance is not None else _FP32_TOLERANCE
    report: Json = {"tolerance": tolerance, "outputs": [], "culprit": None}
    if failures := [
        f for n, program in programs.items() for f in type_failures(folder / n, program)
    ]:
        return report | {"failures": failures}
    run = training_trial(trial, folder, counts_steps=True)
    return report | judged(
        run_in_child(compare_split, run, progress=trial.progress), run, tolerance
    )
