"""Converting a training program, with its startup program and its checkpoint."""

from pathlib import Path

import numpy as np

from ..amp.masters import master_names
from ..amp.training import mix_training
from ..errors import InputError
from ..formats.checkpoints import checkpoint_files, fitted, read_checkpoint, write_checkpoint
from ..formats.output import Stage
from ..formats.streaming import finite_peak
from ..formats.tensors import Array, numpy_dtype
from ..ir.build import Builder
from ..ir.dtypes import FP32
from ..ir.edit import empty_like
from ..ir.model import Program, Value
from ..report.training import training_section
from ..training.anatomy import Anatomy, analyse, is_training
from ..training.rates import filled_numbers, last_values, refuse_zero_rate, set_rates
from ..training.schedule import COUNTER, add_schedule, parse_schedule
from ..training.stages import is_optimizer
from ..training.state import State, stored_inputs
from .rewrite import Job, Rewrite

# The arrays of each file of a checkpoint.
Checkpoint = dict[Path, dict[str, Array]]


def refuse_inputs(job: Job) -> None:
    if job.inputs:
        raise InputError(
            "--inputs calibrates inference programs, and this one trains.",
            "Convert it without, and compare the two with `ampify verify --inputs`.",
        )


def convert_training(job: Job) -> Rewrite:
    refuse_inputs(job)
    main, options = job.main, job.options
    name, startup = checked_startup(job, job.path)
    checkpoint = _checkpoint(job)
    saved = {name: array for arrays in checkpoint.values() for name, array in arrays.items()}
    numbers = filled_numbers(startup)
    numbers |= {name: float(a.item().real) for name, a in saved.items() if a.size == 1}
    peaks = {name: abs(number) for name, number in numbers.items()}
    peaks |= {name: finite_peak(a.reshape(-1)) for name, a in saved.items() if _is_fp32(a)}

    rewrite = Rewrite({job.path.name: main, name: startup}, {}, options, trains=True)
    state = State(Builder(main), startup)
    anatomy = with_rates(state, numbers, rewrite)
    mixed = mix_training(anatomy, state, options, peaks)
    rewrite.reasons = mixed.plan.reasons
    rewrite.notes += mixed.plan.notes
    rewrite.warnings += mixed.plan.warnings
    rewrite.read += list(checkpoint)
    if checkpoint and not options.no_params:
        filled = state.initial.copy()
        if options.learning_rate:
            filled |= dict.fromkeys(anatomy.rates, options.learning_rate)
        _add_checkpoint(rewrite, job, checkpoint, mixed.lowered, filled)
    _describe(rewrite, job, name, bool(mixed.lowered))
    return rewrite


def _is_fp32(array: Array) -> bool:
    return array.dtype == np.float32 and array.size > 0


def checked_startup(job: Job, main_path: Path) -> tuple[str, Program]:
    main = job.mains[main_path]
    if job.startup is None:
        name = "startup.json" if main.format == "pir" else "startup.pdmodel"
        return ("ampify_" if name == job.path.name else "") + name, empty_like(main)
    path, startup = job.startup
    remedy = "Give --startup the startup program that was saved with this main program."
    if startup.format != main.format:
        raise InputError(f"{path} and {main_path} are in different formats.", remedy)
    stored, started = main.persistables(), last_values(startup)
    if is_training(startup) or (stored and stored.keys().isdisjoint(started)):
        raise InputError(f"{path} is not the startup program of {main_path}.", remedy)
    for name in filter(started.__contains__, stored):
        ours, theirs = stored[name], started[name]
        if ours.size and theirs.size and (ours.size, ours.dtype) != (theirs.size, theirs.dtype):
            cause = f"{path} makes {name} as {_type(theirs)}, but {main_path} has {_type(ours)}."
            raise InputError(cause, remedy)
    return path.name, startup


def _type(value: Value) -> str:
    return f"{value.dtype} {list(value.shape or ())}"


def _checkpoint(job: Job) -> Checkpoint:
    if job.options.no_params and not job.params:
        return {}
    stored = job.main.persistables()
    checkpoint = {path: read_checkpoint(path) for path in checkpoint_files(job.path, job.params)}
    for path, arrays in checkpoint.items():
        if arrays and stored.keys().isdisjoint(arrays):
            remedy = "Name the right one with --params, or leave it out with --no-params."
            raise InputError(f"{path} holds none of the tensors of {job.path}.", remedy)
        for name in filter(stored.__contains__, arrays):
            fitted(arrays[name], stored[name], path)
    return checkpoint


def _anatomy(program: Program) -> Anatomy:
    anatomy = analyse(program)
    assert anatomy is not None
    return anatomy


def with_rates(state: State, numbers: dict[str, float], rewrite: Rewrite) -> Anatomy:
    """Applies --learning-rate and --lr-schedule, and returns the program's anatomy after them."""
    main = state.main.program
    options, anatomy = rewrite.options, _anatomy(main)
    if options.learning_rate is None:
        refuse_zero_rate(anatomy.rates, numbers)
    else:
        set_rates(state.startup, anatomy.rates, options.learning_rate)
        if len(anatomy.rates) > 1:
            rewrite.warnings.append(f"--learning-rate replaced all {len(anatomy.rates)} rates")
    if options.lr_schedule is None:
        return anatomy
    schedule = parse_schedule(options.lr_schedule)
    if not any(p.learning_rate for p in anatomy.parameters):
        cause = "--lr-schedule does not apply: no optimizer that ampify knows reads a rate."
        raise InputError(cause, "Leave the option out.")
    if COUNTER in main.persistables():
        rewrite.warnings.append("this program has a schedule already, so --lr-schedule is ignored")
        return anatomy
    add_schedule(anatomy, schedule, state)
    return _anatomy(main)


def _add_checkpoint(
    rewrite: Rewrite,
    job: Job,
    checkpoint: Checkpoint,
    lowered: list[Value],
    filled: dict[Value, float],
) -> None:
    """Masters and the other new state go where paddle.static.load looks for them: the .pdopt."""
    files = {f"{job.path.stem}{path.suffix}": dict(arrays) for path, arrays in checkpoint.items()}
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
            write_checkpoint(stage.path(name), arrays.items())

    rewrite.streamed += list(files)
    rewrite.stream = stream
    before, after = (
        sum(array.nbytes for arrays in tables for array in arrays.values())
        for tables in (checkpoint.values(), files.values())
    )
    rewrite.weight_bytes = (before, after)


def _describe(rewrite: Rewrite, job: Job, name: str, lowers_parameters: bool) -> None:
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
        more = f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""
        rewrite.warnings.append(f"{name} does not create {lacking[0]}{more}")
    unknown = (op for op in main.walk() if "ParamOut" in op.outputs and not is_optimizer(op))
    rewrite.notes += [
        f"ampify does not know the optimizer {op_type}, so its parameters stay float32"
        for op_type in sorted({op.type for op in unknown})
    ]
    rewrite.sections["training"] = (training_section(main) or {}) | {
        "startup": {"file": name, "complete": not lacking},
        "checkpoints": rewrite.streamed,
    }
