"""What a conversion must meet: the gates of `verify`, and the aim of `convert --inputs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InputError
from ...options.declaration import Options, option
from ...options.parsers import number
from .answers import Metric, parse_metric


class MetricChoice(NamedTuple):
    """`output` is a name or a position, or None for all."""

    output: str | None
    metric: Metric


def metric_choices(given: str | Sequence[str]) -> tuple[MetricChoice, ...]:
    """Each is written [OUTPUT=]METRIC."""
    choices = []
    for item in given if isinstance(given, list | tuple) else [given]:
        output, _, text = str(item).rpartition("=")
        try:
            choices.append(MetricChoice(output or None, parse_metric(text)))
        except ValueError as remedy:
            raise InputError(f"{item!r} is not a valid metric.", str(remedy)) from None
    return tuple(choices)


@dataclass(frozen=True)
class Goal(Options):
    """Each field is the flag of the same name. Without a tolerance, the dtype's default holds."""

    tolerance: float | None = option(None, number(float, "a number such as 1e-2", lambda n: n >= 0))
    min_agreement: float | None = option(
        None, number(float, "a share from 0 to 1, such as 0.99", lambda n: 0 <= n <= 1)
    )
    metric: tuple[MetricChoice, ...] = option((), tuple)
