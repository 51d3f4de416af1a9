"""`verify`: type-check a conversion, run it beside its original, and compare."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...analysis.graph import is_training
from ...formats.folders import is_split, load_program
from ...options import StrPath
from ...options.combinations import check_combinations
from ...options.combinations.verify import VERIFY
from ...options.config_file import configured_target
from ...options.train import ReadingOptions
from ...options.verify import VerifyOptions
from ...partition.split_folder import main_program, read_plan
from ...progress import Progress
from ...report.verdict import Verdict
from ...targets import target_named, target_of
from ...verification.inference.goal import Goal, metric_choices
from ..inputs import as_given, opened_inputs
from ..model_folders import FolderResult
from .exported import file_in, named_file
from .inference import verify_inference
from .several_models import verify_each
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


def verify(
    original: StrPath, converted: StrPath, *, progress: Progress | None = None, **options: Any
) -> VerifyResult | FolderResult[VerifyResult]:
    """Runs both models and compares them. `options` are the flags of `ampify verify`."""
    settings = VerifyOptions.of(**options)
    check_combinations(VERIFY, settings)
    wanted, training = settings.goal, settings.training
    goal = Goal(wanted.tolerance, wanted.min_agreement, metric_choices(wanted.metric))
    # What auto chose, only the folder can say.
    flag = None if settings.target == "auto" else settings.target

    def verify_one(before: Path, after: Path, name: str | None) -> VerifyResult:
        old = load_program(before)
        exported = named_file(after, old, flag)
        path, program = old if exported else load_program(main_program(after))
        split = after if is_split(after) else None
        trains = bool(split) or is_training(old[1]) or is_training(program)
        check_combinations(VERIFY, settings, before, ["training" if trains else "inference"])
        named = flag or (configured_target(split) if split else None)
        target = target_named(named) if named else target_of(program, path.parent)
        if exported:
            target = exported.target
        elif after.is_dir():
            exported = file_in(path.parent, program, target, is_named=bool(flag))
        trial = Trial(
            original=old,
            converted=(path, program),
            params=settings.params,
            inputs=settings.inputs,
            shape=settings.shape,
            tolerance=goal.tolerance,
            device=settings.device,
            progress=progress or Progress(),
            target=target,
            steps=training.steps,
            batch_size=training.batch_size,
            init=training.init,
            split=split,
            reading=ReadingOptions(**training.samples.flat()),
            exported=exported,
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
            opened = replace(trial, inputs=own)
            report |= _verify_training(opened) if trains else verify_inference(opened, goal)
        for texts in (report["failures"], report["warnings"]):
            texts[:] = as_given(texts, own, trial.inputs)
        return VerifyResult(report | {"passed": not report["failures"]})

    own_flags = {"params": settings.params, "init": training.init}
    return verify_each(Path(original), Path(converted), verify_one, own_flags)


def _verify_training(trial: Trial) -> Verdict:
    if trial.split:
        # The roles' code is large, and some of it loads only on Unix.
        from .fleet import verify_fleet
        from .training import verify_split

        is_fleet = read_plan(trial.split).runtime == "fleet"
        return verify_fleet(trial, trial.split) if is_fleet else verify_split(trial, trial.split)
    return verify_training(trial)
