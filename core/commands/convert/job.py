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
from ...options import ConvertOptions
from ...progress import Progress
from ...targets import Target, target_named
from .split_options import check_split_options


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


def _check_count(options: ConvertOptions, named: int, found: int) -> None:
    if not found or found < named:
        raise InputError("each MODEL must be another program.", "Name each program once.")
    if not options.servers and found > 1:
        remedy = "Give the folder that holds their folders, or add --servers to share one split."
        raise InputError("several programs are converted together only in a split.", remedy)


def read_options(settings: dict[str, Any]) -> ConvertOptions:
    options = ConvertOptions(**{k: v for k, v in settings.items() if k not in FILE_KEYS})
    check_split_options(options)
    for key in ("tolerance", "min_agreement", "metric"):
        if key in settings and "inputs" not in settings:
            cause = f"--{key.replace('_', '-')} needs --inputs."
            raise InputError(cause, "Give the data to measure it on.")
    if not 0 < settings.get("tolerance", 1) < math.inf:
        cause = f"{settings['tolerance']!r} is not a valid tolerance."
        raise InputError(cause, "Give a number above 0, such as 1e-2.")
    return options
