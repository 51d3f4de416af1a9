"""What a conversion is given: its programs and its options, read and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config import FILE_KEYS
from ...errors import InputError
from ...formats.folders import load_program
from ...formats.programs import read_program
from ...ir.model import Program
from ...options import SPLIT_OPTIONS, ConvertOptions
from ...progress import Progress
from ...targets import Target, target_named

_NOT_FOR_PARTIES = ("servers", "trainers", "mode", "k_steps", "heter", "stage_workers", "endpoints")


@dataclass(frozen=True)
class Job:
    """The programs are the conversion's own, to rewrite in place. `options` are resolved."""

    mains: dict[Path, Program]
    startup: tuple[Path, Program] | None
    params: Path | None
    inputs: Path | None
    tolerance: float | None
    min_agreement: float | None
    metric: str | Sequence[str]
    options: ConvertOptions
    progress: Progress

    @property
    def path(self) -> Path:
        return next(iter(self.mains))

    @property
    def target(self) -> Target:
        return target_named(self.options.target)

    @property
    def originals(self) -> dict[Path, Program]:
        return self.mains | dict([self.startup] if self.startup else [])

    @property
    def main(self) -> Program:
        return self.mains[self.path]


def read_job(
    models: list[Path], configured: dict[str, Any], given: dict[str, Any], progress: Progress
) -> Job:
    """`given` are the flags, which win over the `configured` options."""
    settings = configured | given
    options = read_options(settings)
    mains = dict(map(load_program, models))
    _check_count(options, len(models), len(mains))

    def path(key: str) -> Path | None:
        # A config file is kept with its model, and names that model's other files.
        is_configured = key in ("params", "startup") and key not in given
        folder = next(iter(mains)).parent if is_configured else Path()
        return folder / settings[key] if key in settings else None

    startup = path("startup")
    return Job(
        mains,
        (startup, read_program(startup)) if startup else None,
        path("params"),
        path("inputs"),
        settings.get("tolerance"),
        settings.get("min_agreement"),
        settings.get("metric", ()),
        options.resolved(),
        progress,
    )


def changed_flags(options: ConvertOptions, names: Sequence[str]) -> list[str]:
    """The flags among `names` that are not at their defaults."""
    defaults = ConvertOptions()
    changed = (name for name in names if getattr(options, name) != getattr(defaults, name))
    return [f"--{name.replace('_', '-')}" for name in changed]


def _check_count(options: ConvertOptions, named: int, found: int) -> None:
    if not found or found < named:
        raise InputError("each MODEL must be another program.", "Name each program once.")
    if not options.servers and found > 1:
        remedy = "Give the folder that holds their folders, or add --servers to share one split."
        raise InputError("several programs are converted together only in a split.", remedy)


def read_options(settings: dict[str, Any]) -> ConvertOptions:
    options = ConvertOptions(**{k: v for k, v in settings.items() if k not in FILE_KEYS})
    if not options.splits and (flags := changed_flags(options, SPLIT_OPTIONS)):
        raise InputError(f"{flags[0]} needs --servers.", "Say how many servers to split between.")
    _check_cut(options)
    _check_cache(options)
    for key in ("tolerance", "min_agreement", "metric"):
        if key in settings and "inputs" not in settings:
            cause = f"--{key.replace('_', '-')} needs --inputs."
            raise InputError(cause, "Give the data to measure it on.")
    if not 0 < settings.get("tolerance", 1) < math.inf:
        cause = f"{settings['tolerance']!r} is not a valid tolerance."
        raise InputError(cause, "Give a number above 0, such as 1e-2.")
    return options


def _check_cache(options: ConvertOptions) -> None:
    if options.cache_staleness and not options.cache_rows:
        raise InputError("--cache-staleness needs --cache-rows.", "Add it, or leave both out.")
    if not options.cache_rows:
        return
    if options.runtime != "ray":
        cause = "--cache-rows runs on Ray: Paddle's own servers do not hand out optimizer state."
        raise InputError(cause, "Leave --runtime out.")
    if flags := changed_flags(options, ("heter", "party")):
        cause = f"--cache-rows is for a trainer that makes the whole step, and {flags[0]} cuts it."
        raise InputError(cause, "Leave one of them out.")
    if options.mode not in ("sync", "async", "auto"):
        cause = (
            f"--cache-rows does not apply: in {options.mode} mode a trainer has its rows already."
        )
        raise InputError(cause, "Leave it out, or use --mode async.")
    if options.mode == "sync" and options.trainers > 1:
        raise InputError(
            "--cache-rows would hide a trainer's updates from the others, which sync mode forbids.",
            "Use --mode async, or --trainers 1.",
        )


def _check_cut(options: ConvertOptions) -> None:
    if not options.heter and (
        options.stage_workers or any(r.stage is not None for r in options.region)
    ):
        given = "--stage-workers" if options.stage_workers else "a region's stage"
        raise InputError(f"{given} needs --heter.", "Add it, to cut the program into stages.")
    if options.micro_batches and not (options.heter or options.party):
        raise InputError("--micro-batches needs --heter or --party.", "Add one, or leave it out.")
    foreign = changed_flags(options, _NOT_FOR_PARTIES)
    if options.party and foreign:
        raise InputError(
            f"{foreign[0]} does not apply with --party.",
            "Leave it out: each party is one process that keeps its own parameters.",
        )
