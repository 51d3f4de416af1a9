"""Converting an inference program and its weights."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from ...amp.plan import Context
from ...amp.planner import make_plan, overruling_worst_cases
from ...amp.weight_sums import WeightSums
from ...analysis.folds import find_folds
from ...errors import InputError
from ...files.output import Stage
from ...formats.programs import serialise_program
from ...formats.weights import Weights, find_weights, require_weights
from ...formats.weights.streaming import peaks, write_weights
from ...ir.dtypes import FP32, ITEM_SIZE
from ...ir.model import Program
from ...options.convert import PrecisionOptions
from ...passes.casts import apply_plan
from ...passes.folding import apply_folds, overflowing_peaks, wanted_folds
from ...passes.masks import Clamped
from ...report.fusions import fusions_section
from ...report.units import counted
from .clamping import clamped, report_masks, wants_clamping
from .job import ConvertJob
from .rewrite import Rewrite

if TYPE_CHECKING:
    from ...verification.inference.calibration import Calibration


def convert_inference(job: ConvertJob) -> Rewrite:
    program, options = job.main, job.options.precision
    weights = _weights(job)
    originals, found, notes = weights, dict[str, float](), list[str]()
    if weights is not None:
        weights, found, notes = _folded(job, weights)
    unclamped, masks = None, list[Clamped]()
    if wants_clamping(job, weights, found):
        if job.inputs and weights:
            unclamped = serialise_program(program), weights
        weights, found, masks = clamped(job, weights, found)
    if weights and not options.no_params:
        weights = _with_balanced_filters(program, weights)
    sums = WeightSums(weights.records) if weights else None
    context = Context(found, stores_low=not options.no_params, weights=sums)
    calibration = None
    if job.inputs and weights:
        options = overruling_worst_cases(program, options, context)
        calibration = _calibration(job, options, weights, context, unclamped)
        options = replace(options, region=(*options.region, *calibration.regions))

    plan = make_plan(program, options, context)
    apply_plan(program, plan)
    rewrite = Rewrite(
        {job.path.name: program}, plan.reasons, replace(job.options, precision=options)
    )
    rewrite.notes += notes + plan.notes
    rewrite.warnings += plan.warnings
    if masks or options.clamp_masks:
        report_masks(rewrite, masks)
    if plan.fusions:
        rewrite.sections["fusions"] = fusions_section(plan, program)
    if calibration:
        rewrite.warnings += calibration.warnings
        rewrite.sections["data"] = calibration.section
    if weights is None or originals is None:
        rewrite.warnings.append("no weights were read, so none was checked for overflow")
    else:
        rewrite.read += originals.paths()
        if not options.no_params:
            _add_weights(rewrite, weights, originals.nbytes, job)
    return rewrite


def _folded(job: ConvertJob, weights: Weights) -> tuple[Weights, dict[str, float], list[str]]:
    """Folds what the target needs. Returns the weights, their peaks as it will see them, notes."""
    folds = find_folds(job.main, weights)
    wanted = wanted_folds(job.main, folds, job.options.precision)
    folded = apply_folds(job.main, weights, wanted)
    with job.progress.task("Checking weights", folded.nbytes) as advance:
        found = peaks(folded, advance)
    left = [fold for fold in folds if fold not in wanted]
    found |= overflowing_peaks(left, folded, found, job.options.precision.dtype)
    count = counted(len(wanted), "batch norm")
    return folded, found, [f"folded {count} into convolutions, in float32"] if wanted else []


def _with_balanced_filters(program: Program, weights: Weights) -> Weights:
    """A transposed convolution's filters do not lie along its weight's first axis."""
    layers = (op for op in program.walk() if "filter" in op.inputs)
    plain = (op for op in layers if not op.kind.endswith("_transpose"))
    filters = {value.name for op in plain for value in op.inputs["filter"]}
    balanced = {
        name: structs.replace(record, is_balanced=True)
        for name, record in weights.records.items()
        if name in filters and record.shape
    }
    return replace(weights, records=weights.records | balanced)


def _calibration(
    job: ConvertJob,
    options: PrecisionOptions,
    weights: Weights,
    context: Context,
    unclamped: tuple[bytes, Weights] | None,
) -> "Calibration":
    from tempfile import TemporaryDirectory

    from ...data.feeds import checked_files
    from ...execution.child import run_in_child
    from ...execution.deployed import runtime_for
    from ...execution.executor import executor_environment
    from ...verification.inference.calibration import calibrate
    from ...verification.inference.goal import Goal, metric_choices
    from ...verification.inference.running import SavedModel

    wanted = job.options.calibration
    goal = Goal(wanted.tolerance, wanted.min_agreement, metric_choices(wanted.metric))
    files = checked_files(job.inputs, job.main.feeds())
    # ONNX Runtime on a CPU does no float16 arithmetic, so emulation is the stricter judge.
    runtime = None if job.target.name == "onnx" else runtime_for(job.target.name)
    with TemporaryDirectory() as folder:
        model = SavedModel(Path(folder, job.path.name), weights)
        model.path.write_bytes(serialise_program(job.main))
        original = None
        if unclamped:
            original = SavedModel(Path(folder, f"unclamped.{job.path.name}"), unclamped[1])
            original.path.write_bytes(unclamped[0])
        return run_in_child(
            calibrate,
            model,
            options,
            context,
            files,
            goal,
            progress=job.progress,
            environment=None if runtime else executor_environment(),
            runtime=runtime,
            original=original,
        )


def _weights(job: ConvertJob) -> Weights | None:
    if not job.options.precision.no_params or job.params or job.inputs:
        return require_weights(job.main, job.path, job.params)
    try:
        return find_weights(job.main, job.path)
    except InputError:
        return None  # --no-params asks for the program alone, whatever lies beside it


def _add_weights(rewrite: Rewrite, weights: Weights, bytes_before: int, job: ConvertJob) -> None:
    declared = {name: value.dtype for name, value in job.main.persistables().items()}
    dtype = job.options.precision.dtype
    records = weights.records.values()
    lowered = {r.name: dtype for r in records if r.dtype == FP32 and declared[r.name] == dtype}

    def stream(stage: Stage) -> None:
        with job.progress.task("Writing weights", weights.nbytes) as advance:
            write_weights(weights, stage.path, lowered, advance)

    rewrite.streamed += list(dict.fromkeys(map(weights.file_name, records)))
    rewrite.stream, rewrite.weights = stream, weights
    after = sum(r.size * ITEM_SIZE[lowered.get(r.name, r.dtype)] for r in records)
    rewrite.weight_bytes = (bytes_before, after)
