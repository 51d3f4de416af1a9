"""Converting a training program, with its startup program and its checkpoint."""

import numpy as np

from ...analysis.op_roles import is_optimizer
from ...files.output import Stage
from ...formats.tensors import numpy_dtype
from ...formats.weights.pdparams import write_checkpoint
from ...ir.conventions import conventions
from ...ir.dtypes import FP32
from ...ir.model import Value
from ...partition.hashed.finding import keep_hash_tables
from ...passes.guard import guard_update
from ...passes.masters import master_names
from ...passes.plain import plain_form
from ...passes.rates import last_values
from ...passes.state import stored_inputs
from ...passes.training_passes import RATES, lower
from ...report.training_section import training_section
from .job import ConvertJob
from .preparation import Checkpoint, rewrite_of, saved_checkpoint, training_programs
from .rewrite import Rewrite

# A split puts its own cut before `lower`, and its own exchange in place of `guard_update`.
UNSPLIT = (plain_form, *RATES, keep_hash_tables, lower, guard_update)


def convert_training(job: ConvertJob) -> Rewrite:
    checkpoint, options = saved_checkpoint(job), job.options
    (training,) = training_programs(job, checkpoint)
    training.run(*UNSPLIT)
    name = _startup_name(job)
    rewrite = rewrite_of(job, {job.path.name: job.main, name: training.startup}, [training])
    rewrite.read += list(checkpoint)
    if checkpoint and not options.precision.no_params:
        filled = training.state.initial.copy()
        if options.update.learning_rate:
            filled |= dict.fromkeys(training.graph.rates, options.update.learning_rate)
        _add_checkpoint(rewrite, job, checkpoint, training.lowered, filled)
    _describe(rewrite, job, name, bool(training.lowered))
    return rewrite


def _startup_name(job: ConvertJob) -> str:
    if job.startup:
        return job.startup[0].name
    name = f"startup{conventions(job.main).suffix}"
    return f"ampify_{name}" if name == job.path.name else name


def _add_checkpoint(
    rewrite: Rewrite,
    job: ConvertJob,
    checkpoint: Checkpoint,
    lowered: list[Value],
    filled: dict[Value, float],
) -> None:
    """Masters and the other new state go where paddle.static.load looks for them: the .pdopt."""
    read = {f"{job.path.stem}{path.suffix}": contents for path, contents in checkpoint.items()}
    files = {name: dict(contents.arrays) for name, contents in read.items()}
    masters = master_names(job.main)
    state = {v.name: np.full(v.shape or (), number, v.dtype) for v, number in filled.items()}
    for value in lowered:
        for arrays in (arrays for arrays in files.values() if value.name in arrays):
            if value.name in masters:
                state[masters[value.name]] = arrays[value.name].astype(FP32, copy=False)
            arrays[value.name] = arrays[value.name].astype(numpy_dtype(str(value.dtype)))
    if state:
        files.setdefault(f"{job.path.stem}.pdopt", {}).update(state)

    def stream(stage: Stage) -> None:
        for name, arrays in files.items():
            notes = read[name].notes if name in read else None
            write_checkpoint(stage.path(name), arrays.items(), notes)

    rewrite.streamed += list(files)
    rewrite.stream = stream
    before, after = (
        sum(array.nbytes for arrays in tables for array in arrays.values())
        for tables in ([contents.arrays for contents in read.values()], files.values())
    )
    rewrite.weight_bytes = (before, after)


def _describe(rewrite: Rewrite, job: ConvertJob, name: str, lowers_parameters: bool) -> None:
    main, startup = job.main, rewrite.programs[name]
    made = last_values(startup).keys() - {value.name for value in stored_inputs(startup)}
    lacking = [value.name for value in stored_inputs(main) if value.name not in made]
    if job.startup is None:
        rewrite.notes.append(
            f"there was no --startup, so {name} holds just the new state: run it after the "
            "model's own startup program"
            + (", whose float32 parameters it converts" if lowers_parameters else "")
        )
    elif lacking:
        more = f" and {len(lacking) - 1} more tensors" if len(lacking) > 1 else ""
        rewrite.warnings.append(f"{name} does not create {lacking[0]}{more}")
    unknown = (op for op in main.walk() if "ParamOut" in op.outputs and not is_optimizer(op))
    rewrite.notes += [
        f"ampify does not know the optimizer {op_type}, so its parameters stay float32"
        for op_type in sorted({op.type for op in unknown})
    ]
    section = rewrite.sections["training"] = training_section(main)
    section["startup"] = {"file": name, "complete": not lacking}
    section["checkpoints"] = rewrite.streamed
