"""`verify` for inference programs: the same feeds through both."""

from dataclasses import asdict
from pathlib import Path

from ...data.feeds import checked_files
from ...data.seeding import parse_shapes
from ...errors import InputError
from ...execution.child import run_in_child
from ...execution.emulation import is_emulated, uses_low_precision
from ...formats.weights import Weights, find_weights, require_weights
from ...ir.model import Program
from ...report.survey import Json
from ...verification.comparison import Comparison, SavedModel, compare
from ...verification.measures import TOLERANCES
from .trial import Trial, blank_report, type_failures


def verify_inference(trial: Trial) -> Json:
    if trial.steps or trial.batch_size or trial.init:
        cause = "--steps, --batch-size and --init are for training programs."
        raise InputError(cause, "Leave them out.")
    (old_path, old), (new_path, new) = trial.original, trial.converted
    if not old.fetches():
        raise InputError(f"{old_path} has no outputs.", "Give a model saved for inference.")
    tolerance = trial.tolerance_or(TOLERANCES)
    report = blank_report(tolerance)
    if failures := type_failures(new_path, new, trial.target) or _interface_failures(old, new):
        return report | {"failures": failures}

    shapes = parse_shapes(trial.shape, old.feeds())
    files = checked_files(trial.inputs, old.feeds())
    warnings = _interface_warnings(old, new)
    weights = require_weights(old, old_path, trial.params)
    own = find_weights(new, new_path)
    models = (
        SavedModel(old_path, weights),
        SavedModel(new_path, own or _lent(weights, new, new_path)),
    )
    found = run_in_child(
        compare, *models, files, shapes, tolerance, trial.device, progress=trial.progress
    )
    if not files:
        warnings.append(
            "the feeds were seeded noise; give --inputs to judge the model on real data"
        )
    names = [name for name, _ in old.fetches()]
    return report | {
        "error": max(found.errors),
        "failures": _failures(names, found, tolerance, len(files)),
        "warnings": warnings + found.warnings,
        "emulated": is_emulated(trial.device, new),
        "inputs": {"files": len(files), "seeded": found.seeded_shapes if not files else None},
        "outputs": [{"name": n, "error": e} for n, e in zip(names, found.errors, strict=True)],
        "culprit": found.culprit and asdict(found.culprit),
    }


def _lent(weights: Weights, program: Program, path: Path) -> Weights:
    """The original's weights, for a program that was converted without any."""
    for name, value in program.persistables().items():
        if name not in weights.records or weights.records[name].dtype not in (value.dtype, "int8"):
            raise InputError(
                f"{path} has no weights beside it, and the original's do not fit its {name}.",
                "Put the converted weights beside it.",
            )
    return weights


def _interface_failures(old: Program, new: Program) -> list[str]:
    counts = {
        "feeds": (len(old.feeds()), len(new.feeds())),
        "outputs": (len(old.fetches()), len(new.fetches())),
    }
    return [
        f"the converted program has {after} {what}, and the original {before}"
        for what, (before, after) in counts.items()
        if before != after
    ]


def _interface_warnings(old: Program, new: Program) -> list[str]:
    feeds = [[(value.name, value) for value in program.feeds()] for program in (old, new)]
    if dict(feeds[0]).keys() == dict(feeds[1]).keys():
        feeds = [sorted(named, key=lambda pair: pair[0]) for named in feeds]
    warnings = []
    for what, (olds, news) in (("feed", feeds), ("output", [old.fetches(), new.fetches()])):
        for (name, before), (new_name, after) in zip(olds, news, strict=True):
            if new_name != name:
                warnings.append(f"the {what} {name} is now named {new_name}")
            if after.dtype != before.dtype:
                warnings.append(f"the {what} {name} is now {after.dtype}, not {before.dtype}")
    if not uses_low_precision(new):
        warnings.append("nothing in the converted program is in low precision")
    return warnings


def _failures(names: list[str], found: Comparison, tolerance: float, files: int) -> list[str]:
    failures = [
        f"the output {name} {flaw or f'has an error of {error:.3g}, above {tolerance:g}'}"
        for name, error, flaw in zip(names, found.errors, found.flaws, strict=True)
        if error > tolerance
    ]
    if found.culprit:
        where = f"on {found.file}, " if files > 1 else ""
        failures.insert(0, where + found.culprit.text)
    return failures
