"""`verify`: type-check a conversion, run it beside its original, and compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...analysis.graph import is_training
from ...data.reading_options import ReadingOptions
from ...data.seeding import Shapes
from ...errors import InputError
from ...formats.folders import is_split, load_program
from ...options import DEVICES, StrPath
from ...options.config_file import configured_target
from ...options.declaration import Options, option
from ...options.parsers import Choice, count, names_in_order
from ...partition.split_folder import main_program, read_plan
from ...progress import Progress
from ...report.verdict import Verdict
from ...targets import target_named, target_of
from ...verification.inference.goal import Goal, metric_choices
from ..folders import FolderResult
from ..inputs import as_given, opened_inputs
from .folder import verify_each
from .inference import verify_inference
from .training import verify_training
from .trial import Trial


@dataclass(frozen=True)
class VerifyResult:
    """`report` is what `verify --json` prints."""

    report: Verdict

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        return tuple(self.report["failures"])

    @property
    def error(self) -> float | None:
        """The worst output's error: infinite for a new NaN, and None if nothing could run."""
        return self.report["error"]

    @property
    def agreement(self) -> float | None:
        """The worst output's share of answers that are the same. None for a training program."""
        return self.report["agreement"]


@dataclass(frozen=True)
class _RunOptions(Options):
    device: str = option("cpu", Choice(DEVICES))
    steps: int | None = option(None, count(1))
    batch_size: int | None = option(None, count(1))


def verify(
    original: StrPath,
    converted: StrPath,
    *,
    target: str | None = None,
    inputs: StrPath | None = None,
    tolerance: float | None = None,
    min_agreement: float | None = None,
    metric: str | Sequence[str] = (),
    shape: str | Sequence[str] | Shapes = (),
    params: StrPath | None = None,
    device: str = "cpu",
    steps: int | None = None,
    batch_size: int | None = None,
    init: StrPath | None = None,
    data_format: str | None = None,
    slots: str | Sequence[str] = (),
    max_bad_lines: int = 0,
    progress: Progress | None = None,
) -> VerifyResult | FolderResult[VerifyResult]:
    """Runs both models in Paddle and compares them. The options are those of `ampify verify`."""
    goal = Goal(tolerance, min_agreement, metric_choices(metric))
    reading = ReadingOptions(
        data_format=data_format, slots=names_in_order(slots), max_bad_lines=max_bad_lines
    )
    run = _RunOptions(device, steps, batch_size)
    if inputs and shape:
        raise InputError("--shape is for seeded feeds.", "Leave it out, or leave out --inputs.")

    def verify_one(before: Path, after: Path, name: str | None) -> VerifyResult:
        old, (path, program) = load_program(before), load_program(main_program(after))
        named = target or (configured_target(after) if is_split(after) else None)
        trial = Trial(
            old,
            (path, program),
            Path(params) if params else None,
            Path(inputs) if inputs else None,
            shape,
            goal.tolerance,
            run.device,
            progress or Progress(),
            target_named(named) if named else target_of(program, path.parent),
            run.steps,
            run.batch_size,
            Path(init) if init else None,
            after if is_split(after) else None,
            reading,
        )
        report: Verdict = {
            "passed": False,
            "error": None,
            "agreement": None,
            "failures": [],
            "warnings": [],
            "device": trial.device,
            "target": trial.target.name,
            "min_agreement": goal.min_agreement,
            "outputs": [],
            "culprit": None,
        }
        with opened_inputs(trial.inputs, old, trial.params, name, trial.progress) as own:
            report |= _verified(replace(trial, inputs=own), goal)
        for texts in (report["failures"], report["warnings"]):
            texts[:] = as_given(texts, own, trial.inputs)
        return VerifyResult(report | {"passed": not report["failures"]})

    own_flags = {"params": params, "init": init}
    return verify_each(Path(original), Path(converted), verify_one, own_flags)


def _verified(trial: Trial, goal: Goal) -> Verdict:
    if not (trial.split or is_training(trial.original[1]) or is_training(trial.converted[1])):
        if trial.reading != ReadingOptions():
            cause = "--data-format, --slots and --max-bad-lines are for training programs."
            raise InputError(cause, "Leave them out.")
        return verify_inference(trial, goal)
    if goal.metric or goal.min_agreement is not None:
        cause = "--metric and --min-agreement are for inference programs."
        raise InputError(cause, "Leave them out.")
    if trial.split:
        # The roles' code is large, and some of it loads only on Unix.
        from .fleet import verify_fleet
        from .split import verify_split

        return (verify_fleet if read_plan(trial.split).runtime == "fleet" else verify_split)(
            trial, trial.split
        )
    return verify_training(trial)
