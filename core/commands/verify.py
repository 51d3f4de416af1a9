"""`verify`: type-check a conversion, run it beside its original, and compare."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

from ..errors import InputError, did_you_mean
from ..formats.folders import load_program
from ..formats.programs import source_line
from ..formats.weights import Weights, find_weights, require_weights
from ..ir.check import type_faults
from ..ir.dtypes import BF16, FP16
from ..ir.model import Program
from ..progress import Progress
from ..report.survey import Json
from ..runtime.child import run_in_child
from ..runtime.emulation import uses_low_precision
from ..runtime.inference.comparison import Comparison, SavedModel, compare
from ..runtime.inference.feeds import checked_files
from ..runtime.inference.measures import TOLERANCES
from ..runtime.inference.seeding import Shapes, parse_shapes
from ..runtime.session import DEVICES
from ..split.cluster import is_split, main_program
from ..training.anatomy import is_training

StrPath = str | PathLike[str]


@dataclass(frozen=True)
class VerifyResult:
    """`report` is what `verify --json` prints."""

    report: Json

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        return tuple(self.report["failures"])

    @property
    def error(self) -> float | None:
        """The worst output's error: infinite for a new NaN, and None if nothing could run."""
        error: float | None = self.report["error"]
        return error


@dataclass(frozen=True)
class Trial:
    """What to verify, and on what."""

    original: tuple[Path, Program]
    converted: tuple[Path, Program]
    params: Path | None
    inputs: Path | None
    shape: str | Sequence[str] | Shapes
    tolerance: float | None
    device: str
    progress: Progress
    # For training programs.
    steps: int | None = None
    batch_size: int | None = None
    init: Path | None = None
    # The folder of a split, whose trainer's program is then `converted`.
    split: Path | None = None


def verify(
    original: StrPath,
    converted: StrPath,
    *,
    inputs: StrPath | None = None,
    tolerance: float | None = None,
    shape: str | Sequence[str] | Shapes = (),
    params: StrPath | None = None,
    device: str = "cpu",
    steps: int | None = None,
    batch_size: int | None = None,
    init: StrPath | None = None,
    progress: Progress | None = None,
) -> VerifyResult:
    """Runs both models in Paddle and compares them. The options are those of `ampify verify`."""
    _check_usage(inputs, tolerance, shape, device)
    for name, count in (("steps", steps), ("batch-size", batch_size)):
        if count is not None and not 0 < count < 2**31:
            raise InputError(f"{count!r} is not a valid {name}.", "Give a whole number above 0.")
    trial = Trial(
        load_program(Path(original)),
        load_program(main_program(Path(converted))),
        Path(params) if params else None,
        Path(inputs) if inputs else None,
        shape,
        tolerance,
        device.lower(),
        progress or Progress(),
        steps,
        batch_size,
        Path(init) if init else None,
        Path(converted) if is_split(Path(converted)) else None,
    )
    report: Json = {"error": None, "failures": [], "warnings": [], "device": trial.device}
    report |= _verify_either(trial)
    return VerifyResult({"passed": not report["failures"], **report})


def _verify_either(trial: Trial) -> Json:
    if trial.split:
        from .verify_split import verify_split

        return verify_split(trial, trial.split)
    if is_training(trial.original[1]) or is_training(trial.converted[1]):
        from .verify_training import verify_training

        return verify_training(trial)
    if trial.steps or trial.batch_size or trial.init:
        cause = "--steps, --batch-size and --init are for training programs."
        raise InputError(cause, "Leave them out.")
    return _verify_inference(trial)


def _check_usage(inputs: object, tolerance: float | None, shape: object, device: str) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"{tolerance!r} is not a valid tolerance.", "Give a number such as 1e-2.")
    if inputs and shape:
        raise InputError("--shape is for seeded feeds.", "Leave it out, or leave out --inputs.")
    if device.lower() not in DEVICES:
        remedy = f"{did_you_mean(device, DEVICES)}Use {' or '.join(DEVICES)}."
        raise InputError(f"{device!r} is not a valid device.", remedy)


def type_failures(path: Path, program: Program) -> list[str]:
    numbers, failures = program.numbered(), []
    for fault in type_faults(program):
        line = source_line(fault.op) if fault.op else None
        failures.append(
            f"{path} is ill-typed: {fault.describe(numbers)}" + (f". From {line}" if line else "")
        )
    return failures


def _verify_inference(trial: Trial) -> Json:
    (old_path, old), (new_path, new) = trial.original, trial.converted
    if not old.fetches():
        raise InputError(f"{old_path} has no outputs.", "Give a model saved for inference.")
    is_bfloat = any(value.dtype == BF16 for value in new.values())
    tolerance = TOLERANCES[BF16 if is_bfloat else FP16]
    tolerance = tolerance if trial.tolerance is None else trial.tolerance
    report: Json = {"tolerance": tolerance, "outputs": [], "culprit": None}
    if failures := type_failures(new_path, new) or _interface_failures(old, new):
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
        "emulated": trial.device == "cpu" and uses_low_precision(new),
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
        failures.insert(0, f"on {found.file}, " * (files > 1) + found.culprit.text)
    return failures
