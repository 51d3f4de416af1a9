"""`verify` for inference programs: the same feeds through both."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ...data.feeds import checked_files
from ...data.seeding import parse_shapes
from ...errors import CheckError, InputError
from ...execution.child import run_in_child
from ...execution.deployed import Predictor, runtime_for
from ...execution.emulation import is_emulated, uses_low_precision
from ...execution.executor import executor_environment
from ...execution.failures import SEE_LOG, CrashError
from ...execution.gpu_passes import APPLYING_PASSES
from ...execution.runtime import Runtime
from ...formats.weights import Weights, find_weights, require_weights
from ...ir.model import Program
from ...report.units import counted, share
from ...report.verdict import OutputEntry, Verdict
from ...targets import GPU
from ...verification.inference.agreement import Score
from ...verification.inference.comparison import Comparison, FileRun, compare
from ...verification.inference.goal import Goal, Limits
from ...verification.inference.graph_passes import (
    Outcome,
    compare_and_judge,
    judge_gpu_passes,
    outcome_of,
)
from ...verification.inference.measures import TOLERANCES
from ...verification.inference.running import (
    NOT_THE_CONVERSION,
    OTHER_RUNTIME,
    RUNNING_CONVERSION,
    RUNNING_ORIGINAL,
    OriginalError,
    SavedModel,
)
from .trial import Trial, type_failures


def verify_inference(trial: Trial, goal: Goal) -> Verdict:
    (old_path, old), (new_path, new) = trial.original, trial.converted
    if not old.fetches():
        raise InputError(f"{old_path} has no outputs.", "Give a model saved for inference.")
    tolerance = trial.tolerance_or(TOLERANCES)
    limits = goal.limits(tolerance)
    gates: Verdict = {
        "tolerance": tolerance,
        "min_agreement": limits.min_agreement,
        "default_agreement": limits.is_default,
    }
    exported = trial.exported
    is_alone = bool(exported and exported.is_alone)
    faults = [] if is_alone else type_failures(new_path, new, trial.target)
    if failures := faults or _interface_failures(old, new):
        return gates | {"failures": failures}

    runtime = _runtime(trial)
    shapes = parse_shapes(trial.shape, old.feeds())
    files = checked_files(trial.inputs, old.feeds())
    warnings = [] if is_alone else _interface_warnings(old, new)
    meets_passes = trial.target is GPU and uses_low_precision(new)
    emulated = runtime is None and is_emulated(trial.device, new)
    names = [name for name, _ in old.fetches()]
    # The weights' records lie scattered among the programs' objects, and would keep Python from
    # returning that memory to the system. So they are packed while the programs are released.
    packed = pickle.dumps(_saved_models(trial, is_alone))
    trial.release_programs()
    models: tuple[SavedModel, SavedModel] = pickle.loads(packed)
    comparing = partial(compare, *models, files, shapes, limits, goal.metric, trial.device)
    if exported:
        file = FileRun(exported.path, is_alone, times_float32=not exported.was_chosen)
        comparing = partial(comparing, exported=file)

    def compared_in(runtime: Runtime | None) -> Comparison:
        environment = None if runtime else executor_environment()
        with _attributing_crashes(runtime):
            if meets_passes:
                return _with_gpu_passes(comparing, models, trial)
            return run_in_child(
                comparing, progress=trial.progress, environment=environment, runtime=runtime
            )

    try:
        found = compared_in(runtime)
    except OriginalError:
        if not exported:
            raise
        # The file is not to run in Paddle Inference, so a fault there must not decide on it.
        found = compared_in(None)
        warnings.append(
            "Paddle Inference itself fails on the original, so the file was compared with "
            "Paddle's executor, and not timed"
        )
    if not files:
        warnings.append(
            "the feeds were seeded noise; give --inputs to judge the model on real data"
        )
    outputs = _outputs(names, found)
    warnings += _few_answers(outputs, found, limits)
    verdict = gates | {
        "error": found.scores.error,
        "agreement": found.scores.agreement,
        "failures": _failures(outputs, found, limits, len(files), is_foreign=is_alone),
        "warnings": warnings + found.warnings,
        "emulated": emulated,
        "runtime": found.runtime,
        "latency": found.latency,
        "inputs": {"files": len(files), "seeded": found.seeded_shapes if not files else None},
        "outputs": outputs,
        "culprit": found.culprit,
    }
    if exported:
        verdict["file"] = str(exported.path)
    if found.gpu_passes:
        verdict["gpu_passes"] = found.gpu_passes
    return verdict


def _saved_models(trial: Trial, is_alone: bool) -> tuple[SavedModel, SavedModel]:
    (old_path, old), (new_path, new) = trial.original, trial.converted
    weights = require_weights(old, old_path, trial.params)
    own = weights if is_alone else find_weights(new, new_path)
    return SavedModel(old_path, weights), SavedModel(new_path, own or _lent(weights, new, new_path))


@contextmanager
def _attributing_crashes(runtime: Runtime | None) -> Iterator[None]:
    try:
        yield
    except CrashError as crash:
        if crash.activity == RUNNING_CONVERSION:
            raise CheckError(f"the original runs, but {crash.cause}", SEE_LOG) from crash
        if crash.activity == RUNNING_ORIGINAL:
            remedy = OTHER_RUNTIME if runtime else "Use a release of Paddle that runs it."
            raise OriginalError(crash.cause, f"{NOT_THE_CONVERSION} {remedy} {SEE_LOG}") from crash
        raise


def _with_gpu_passes(
    comparing: Callable[..., Comparison], models: tuple[SavedModel, SavedModel], trial: Trial
) -> Comparison:
    """One child does both, since importing Paddle is most of either's time."""
    environment, progress = executor_environment(), trial.progress
    try:
        return run_in_child(
            compare_and_judge, comparing, *models, progress=progress, environment=environment
        )
    except CrashError as crash:
        if not crash.activity.startswith(APPLYING_PASSES):
            raise
    # Each gets a child of its own, to tell whether the original crashes the passes too.
    found = run_in_child(comparing, progress=progress, environment=environment)
    with progress.task("Applying the GPU passes"):
        return judge_gpu_passes(*models, _outcome_in_child).add_to(found)


def _outcome_in_child(model: SavedModel) -> Outcome:
    try:
        return run_in_child(outcome_of, model)
    except CrashError as crash:
        return Outcome.of_crash(crash.cause)


def _runtime(trial: Trial) -> Runtime | None:
    runtime = runtime_for(trial.target.name)
    if runtime and trial.device != "cpu":
        cause = f"a conversion for {trial.target.name} is verified on the CPU."
        raise InputError(cause, "Leave --device out.")
    # An exported file is held to what the original gives in Paddle.
    return Predictor() if trial.exported else runtime


def _outputs(names: list[str], found: Comparison) -> list[OutputEntry]:
    return [
        {
            "name": name,
            "error": score.error,
            "metric": metric,
            "agreement": score.agreement,
            "answers": score.answers,
            "near_ties": score.near_ties,
        }
        for name, score, metric in zip(names, found.scores.outputs, found.metrics, strict=True)
    ]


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
    names = {
        "feeds": [[value.name for value in program.feeds()] for program in (old, new)],
        "outputs": [[name for name, _ in program.fetches()] for program in (old, new)],
    }
    failures = []
    for what, (before, after) in names.items():
        if len(before) != len(after):
            failures.append(
                f"the converted program has {len(after)} {what}, and the original {len(before)}"
            )
        elif before != after and sorted(before) == sorted(after):
            failures.append(
                f"the {what} were in the order {', '.join(before)} and are now {', '.join(after)}, "
                "so callers that go by position get wrong answers"
            )
    return failures


def _interface_warnings(old: Program, new: Program) -> list[str]:
    feeds = [[(value.name, value) for value in program.feeds()] for program in (old, new)]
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


def _failures(
    outputs: list[OutputEntry], found: Comparison, limits: Limits, files: int, is_foreign: bool
) -> list[str]:
    where = f"on {found.file}, " if files > 1 else ""
    failures = [where + found.culprit["text"]] if found.culprit else []
    failures += found.failures
    for output, score in zip(outputs, found.scores.outputs, strict=True):
        subject = f"the output {output['name']}"
        if score.error > limits.tolerance:
            fault = score.flaw or f"has an error of {score.error:.3g}, above {limits.tolerance:g}"
            failures.append(f"{subject} {fault}")
        if limits.changes_too_many(score):
            flags = "--inputs" if limits.is_default else "--inputs --min-agreement"
            remedy = "" if is_foreign else f". `convert {flags}` keeps in float32 what changes them"
            failures.append(
                f"{subject} has an agreement of {share(score.agreement)} by {output['metric']}, "
                f"below {share(limits.min_agreement)}: {_changes(score, limits)}{remedy}"
            )
    return failures


def _few_answers(outputs: list[OutputEntry], found: Comparison, limits: Limits) -> list[str]:
    """Warnings for the outputs that pass only because a handful of changes is let through."""
    return [
        f"in the output {output['name']}, {_changes(score, limits)}; that is above "
        f"{share(1 - limits.min_agreement)} but may be chance, so give more inputs"
        for output, score in zip(outputs, found.scores.outputs, strict=True)
        if limits.without_handful().changes_too_many(score) and not limits.changes_too_many(score)
    ]


def _changes(score: Score, limits: Limits) -> str:
    text = f"{round(score.changed, 2):,.12g} of {counted(score.answers, 'answer')} changed"
    if limits.is_default and score.near_ties:
        text += f", {score.near_ties:,} of them in near ties"
    return text
