"""`--target auto`: converts a model in each precision, has them compete, and keeps the winner."""

import json
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

from ...data.feeds import checked_files
from ...errors import AmpifyError, CheckError, InputError, RunError
from ...execution.child import run_in_child
from ...execution.deployed import FILE_RUNTIMES, OpenVinoCpu, Predictor
from ...execution.failures import CrashError, as_ampify_error
from ...files.output import Stage
from ...formats.programs import read_program, serialise_program
from ...formats.weights import Weights, require_weights
from ...ir.dtypes import BF16, FP32
from ...options.convert import ConvertOptions, PrecisionOptions
from ...targets.auto import CANDIDATES, HALF, ORIGINAL, Candidate, options_for
from ...verification.inference.choosing import ChosenRuntime, choose, trying
from ...verification.inference.goal import Goal, metric_choices
from ...verification.inference.running import SavedModel
from .exports import check_export, written_weights
from .inference import convert_inference
from .job import ConvertJob
from .rewrite import Rewrite

_LOADER_NAME = "load.py"
_LOADER = """\
# Loads this folder's model, with the settings that ampify timed it with.

from pathlib import Path

{imports}

folder = Path(__file__).parent
{lines}"""
_PADDLE_ON_WINDOWS_LOADER = """\
# Loads this folder's model, with the settings that ampify timed it with.

import os
from pathlib import Path

{imports}

# On Windows, Paddle opens only paths in ASCII, so the files are named from within their folder.
before, folder = Path.cwd(), Path()
os.chdir(Path(__file__).parent)
try:
{lines}finally:
    os.chdir(before)
"""
_EXTRAS = {"onnxruntime": "onnx", "openvino": "openvino"}


def settle(job: ConvertJob) -> tuple[ConvertJob, ChosenRuntime | None]:
    """The job that converts for the winner, or for the candidate that the options name."""
    if name := job.options.auto.candidate:
        named = Candidate.named(name)
        precision = options_for(named.precision, job.options.precision)
        return _job_with(replace(job, candidate=named), precision), None
    threads, cores = job.options.auto.threads, os.cpu_count()
    if cores and threads > cores:
        cause = f"--threads {threads} cannot be timed on this machine, which runs {cores} at once."
        raise InputError(cause, "Convert on the kind of machine that you deploy on.")
    files = checked_files(job.inputs, job.main.feeds())
    wanted = job.options.calibration
    goal = Goal(wanted.tolerance, wanted.min_agreement, metric_choices(wanted.metric))
    missing = _missing_runtimes(job)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variants = _Variants(job, Path(folder))
        variants.convert(HALF, inputs=None)
        if "openvino" not in missing:
            variants.convert_to_bfloat16()
        choice = _outlasting_crashes(job, variants.models, missing, files, goal)
    winner = choice.winner
    auto = replace(job.options.auto, candidate=winner.name, onednn=choice.uses_onednn)
    job = replace(job, candidate=winner, inputs=None, options=replace(job.options, auto=auto))
    warnings = [*choice.warnings, *variants.warnings.get(winner.precision, ())]
    choice = replace(choice, warnings=list(dict.fromkeys(warnings)))
    return _job_with(job, variants.options[winner.precision]), choice


def _outlasting_crashes(
    job: ConvertJob,
    models: dict[str, SavedModel | str],
    obstacles: dict[str, str],
    files: list[Path],
    goal: Goal,
) -> ChosenRuntime:
    """A candidate that takes the process down is dropped, and the rest start again."""
    threads = job.options.auto.threads
    try:
        return run_in_child(choose, models, obstacles, files, goal, threads, progress=job.progress)
    except CrashError as crash:
        culprit = next((each for each in CANDIDATES if trying(each) == crash.activity), None)
        if culprit is None or culprit.name in obstacles:
            raise
        obstacles = obstacles | {culprit.name: _in_short(crash)}
    return _outlasting_crashes(job, models, obstacles, files, goal)


def _job_with(job: ConvertJob, precision: PrecisionOptions) -> ConvertJob:
    return replace(job, options=replace(job.options, precision=precision))


def _missing_runtimes(job: ConvertJob) -> dict[str, str]:
    """Why each runtime that cannot be tried cannot."""
    missing = {}
    for candidate in CANDIDATES:
        if candidate.exported_file is None:
            continue
        try:
            if find_spec(candidate.runtime) is None:
                raise as_ampify_error(ModuleNotFoundError(name=candidate.runtime))
            check_export(job.main, candidate.exported_file)
        except RunError:
            missing[candidate.runtime] = f"needs ampify's `{_EXTRAS[candidate.runtime]}` extra"
        except InputError as refusal:
            missing[candidate.runtime] = refusal.cause.removesuffix(".")
    return missing


class _Variants:
    """The model in each precision, saved in a temporary folder, or why it could not be made."""

    def __init__(self, job: ConvertJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        weights = require_weights(job.main, job.path, job.params)
        self.models: dict[str, SavedModel | str] = {FP32: SavedModel(job.path, weights)}
        # The options that make each one again without data.
        self.options = {FP32: options_for(FP32, job.options.precision)}
        self.warnings: dict[str, list[str]] = {}

    def convert_to_bfloat16(self) -> None:
        """With a search for the ops that must stay float32. It is no gain without the hardware."""
        try:
            if run_in_child(OpenVinoCpu().has_bfloat16):
                self.convert(BF16, self._job.inputs)
            else:
                self.models[BF16] = "this CPU has no bfloat16 instructions"
        except (InputError, RunError) as failure:
            # If the feeds are at fault, the original shows that in Paddle next.
            self.models[BF16] = _in_short(failure)

    def convert(self, precision: str, inputs: Path | None) -> None:
        path = self._job.path
        job = replace(self._job, mains={path: read_program(path)}, inputs=inputs)
        job = _job_with(job, options_for(precision, job.options.precision))
        try:
            rewrite = convert_inference(job)
        except CheckError as failure:
            self.models[precision] = _in_short(failure)
            return
        stage = Stage(self._folder / precision)
        stage.folder.mkdir()
        stage.path(path.name).write_bytes(serialise_program(job.main))
        assert rewrite.stream
        rewrite.stream(stage)
        self.models[precision] = SavedModel(
            stage.path(path.name), written_weights(job, rewrite, stage)
        )
        self.options[precision] = rewrite.options.precision
        self.warnings[precision] = rewrite.warnings


def _in_short(failure: AmpifyError) -> str:
    return failure.cause.split(". ")[0].removesuffix(".")


def add_choice(job: ConvertJob, rewrite: Rewrite, choice: ChosenRuntime | None) -> None:
    """Adds the loader, and records the choice so that ampify.toml repeats it."""
    candidate = job.candidate
    assert candidate
    code = _loader(job, rewrite, candidate)
    rewrite.files[_LOADER_NAME] = code.encode()
    rewrite.options = _as_auto(rewrite.options)
    rewrite.sections["chosen"] = {
        "name": candidate.name,
        "title": candidate.title,
        "runtime": candidate.runtime,
        "file": candidate.exported_file or job.path.name,
        "threads": job.options.auto.threads,
        "code": code,
    }
    if choice:
        rewrite.sections["candidates"] = choice.entries
        rewrite.warnings[:] = dict.fromkeys([*rewrite.warnings, *choice.warnings])
        if candidate == ORIGINAL:
            rewrite.notes.append("no candidate is clearly faster, so the output is the original")


def _as_auto(options: ConvertOptions) -> ConvertOptions:
    return replace(options, precision=replace(options.precision, target="auto"))


def _loader(job: ConvertJob, rewrite: Rewrite, candidate: Candidate) -> str:
    auto = job.options.auto
    if name := candidate.exported_file:
        code = FILE_RUNTIMES[Path(name).suffix](auto.threads).loading_code(_in_folder(name))
    else:
        predictor = Predictor(auto.threads)
        predictor.uses_onednn = auto.onednn
        code = predictor.loading_code(*_predictor_paths(job.path.name, rewrite.weights))
    imports, _, lines = code.partition("\n\n")
    if os.name == "nt" and not candidate.exported_file:
        return _PADDLE_ON_WINDOWS_LOADER.format(imports=imports, lines=indent(lines, "    "))
    return _LOADER.format(imports=imports, lines=lines)


def _predictor_paths(program: str, weights: Weights | None) -> list[str]:
    if not (weights and weights.records):
        return [_in_folder(program), '""']
    if weights.combined is None:
        return ["str(folder)"]
    return [_in_folder(program), _in_folder(weights.combined.name)]


def _in_folder(name: str) -> str:
    """The Python expression for that file's path."""
    return f"str(folder / {json.dumps(name, ensure_ascii=False)})"
