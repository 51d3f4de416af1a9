"""Converting an inference program and its weights."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ...amp.plan import Context
from ...amp.planner import make_plan
from ...analysis.anatomy import AFTER_MINIMIZE
from ...errors import InputError
from ...formats.output import Stage
from ...formats.streaming import peaks, write_weights
from ...formats.weights import Weights, find_weights, require_weights
from ...ir.dtypes import FP32, ITEM_SIZE
from ...options import TRAINING_OPTIONS
from ...passes.casts import apply_plan
from .job import Job, changed_flags
from .rewrite import Rewrite

if TYPE_CHECKING:
    from ...verification.calibration import Calibration


def convert_inference(job: Job) -> Rewrite:
    _refuse_training_flags(job)
    program, options = job.main, job.options
    weights = _weights(job)
    found = {}
    if weights is not None:
        with job.progress.task("Checking weights", weights.nbytes) as advance:
            found = peaks(weights, advance)
    context = Context(found, stores_low=not options.no_params)
    calibration = _calibration(job, weights, context) if job.inputs and weights else None
    if calibration:
        options = replace(options, region=(*options.region, *calibration.regions))

    plan = make_plan(program, options, context)
    apply_plan(program, plan)
    rewrite = Rewrite({job.path.name: program}, plan.reasons, options)
    rewrite.notes += plan.notes
    rewrite.warnings += plan.warnings
    if calibration:
        rewrite.warnings += calibration.warnings
        rewrite.sections["data"] = calibration.section
    if weights is None:
        rewrite.warnings.append("no weights were read, so none was checked for overflow")
    else:
        rewrite.read += weights.paths()
        if not options.no_params:
            _add_weights(rewrite, weights, job)
    unused = [name for name in TRAINING_OPTIONS if name != "loss_scaling"]
    if flags := changed_flags(job.options, unused):
        rewrite.warnings.append(f"{', '.join(flags)}: ignored, since this program does not train")
    return rewrite


def _refuse_training_flags(job: Job) -> None:
    if job.options.servers or job.startup:
        flag = "--servers" if job.options.servers else "--startup"
        raise InputError(
            f"{job.path} has no gradient or optimizer ops, so {flag} does not apply to it.",
            AFTER_MINIMIZE,
        )


def _calibration(job: Job, weights: Weights, context: Context) -> "Calibration":
    from ...data.feeds import checked_files
    from ...execution.child import run_in_child
    from ...verification.calibration import calibrate
    from ...verification.comparison import SavedModel

    files = checked_files(job.inputs, job.main.feeds())
    model = SavedModel(job.path, weights)
    return run_in_child(
        calibrate, model, job.options, context, files, job.tolerance, progress=job.progress
    )


def _weights(job: Job) -> Weights | None:
    if not job.options.no_params or job.params or job.inputs:
        return require_weights(job.main, job.path, job.params)
    try:
        return find_weights(job.main, job.path)
    except InputError:
        return None  # --no-params asks for the program alone, whatever lies beside it


def _add_weights(rewrite: Rewrite, weights: Weights, job: Job) -> None:
    declared = {name: value.dtype for name, value in job.main.persistables().items()}
    dtype = job.options.dtype
    records = weights.records.values()
    lowered = {r.name: dtype for r in records if r.dtype == FP32 and declared[r.name] == dtype}

    def stream(stage: Stage) -> None:
        with job.progress.task("Writing weights", weights.nbytes) as advance:
            write_weights(weights, lambda r: stage.path(weights.file_name(r)), lowered, advance)

    rewrite.streamed += list(dict.fromkeys(map(weights.file_name, records)))
    rewrite.stream = stream
    after = sum(r.size * ITEM_SIZE[lowered.get(r.name, r.dtype)] for r in records)
    rewrite.weight_bytes = (weights.nbytes, after)
