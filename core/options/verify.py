"""The options of `verify`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import DEVICES
from .convert import AGREEMENT_SHOWN, METRIC_HELP, TARGETS
from .declaration import Options, nested, option
from .parsers import Choice, count, number, path_as_given, share, texts
from .train import SampleFormatOptions

_tolerance = number(float, "a number such as 1e-2", lambda n: n >= 0)


def _shapes(given: Any) -> Any:
    """Which feed a shape is for is told once the program has been read."""
    return given if isinstance(given, Mapping) else texts(given)


@dataclass(frozen=True, kw_only=True)
class GoalOptions(Options):
    heading = "Comparison"

    tolerance: float | None = option(
        None,
        _tolerance,
        "Exit 1 if the relative error is larger.",
        "T",
        shown="1e-2; 1e-1 for bfloat16",
    )
    min_agreement: float | None = option(
        None,
        share,
        "Exit 1 if a smaller share of the answers is the same.",
        "F",
        shown=AGREEMENT_SHOWN,
    )
    metric: tuple[str, ...] = option(
        (), texts, METRIC_HELP, "[OUTPUT=]M", shown="inferred", repeats=True
    )


@dataclass(frozen=True, kw_only=True)
class TrainingRunOptions(Options):
    heading = "Training programs (the tolerance is then 0.05; 0.25 for bfloat16)"

    steps: int | None = option(None, count(1), "The number of steps to compare.", "N", shown="20")
    batch_size: int | None = option(None, count(1), "Rows of --inputs in a step.", "N", shown="64")
    init: Path | None = option(
        None, path_as_given, "An .npz or .pdparams of parameters to start from."
    )
    samples: SampleFormatOptions = nested(SampleFormatOptions)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    heading = "Comparison"

    target: str | None = option(
        None, Choice(TARGETS), "Where the model will run.", shown="as converted"
    )
    inputs: Path | None = option(
        None,
        path_as_given,
        "Sample inputs: a recording, .npz files or file.py:function.",
        shown="random",
    )
    goal: GoalOptions = nested(GoalOptions)
    shape: Sequence[str] | Mapping[str, tuple[int, ...]] = option(
        (), _shapes, "The shape of a random input, without --inputs.", "NAME=1,3,..", repeats=True
    )
    params: Path | None = option(
        None, path_as_given, "The original's weights, if not beside its program."
    )
    device: str = option(
        "cpu", Choice(DEVICES), "Where to run a gpu conversion. A CPU emulates low precision."
    )
    training: TrainingRunOptions = nested(TrainingRunOptions)
