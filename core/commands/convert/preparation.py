"""What is checked and done before a training program is converted, be it split or not."""

from pathlib import Path

from ...analysis.anatomy import Anatomy, analyse, is_training
from ...errors import InputError
from ...formats.checkpoints import checkpoint_files
from ...ir.edit import empty_like
from ...ir.model import Program, Value
from ...passes.rates import last_values, refuse_zero_rate, set_rates
from ...passes.schedule import COUNTER, add_schedule, parse_schedule
from ...passes.state import State
from .job import Job
from .rewrite import Rewrite


def refuse_inputs(job: Job) -> None:
    if job.inputs:
        raise InputError(
            "--inputs calibrates inference programs, and this one trains.",
            "Convert it without, and compare the two with `ampify verify --inputs`.",
        )


def required_startup(job: Job) -> tuple[Path, Program]:
    if job.startup is None:
        remedy = "Give it with --startup: each role's starting values are made by it."
        raise InputError("a split needs the startup program.", remedy)
    return job.startup


def unsplit_checkpoint_notes(job: Job) -> list[str]:
    found = checkpoint_files(job.path, job.params)[:1]
    return [f"{file.name} was not split; give it to `ampify train --init`" for file in found]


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


def _anatomy(program: Program) -> Anatomy:
    anatomy = analyse(program)
    assert anatomy is not None
    return anatomy
