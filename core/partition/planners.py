"""Splits training programs for the runtime that their options name."""

from collections.abc import Sequence

from ..options.convert import SplitOptions
from ..passes.pipeline import TrainingProgram
from .cut.planner import split_and_cut
from .federated.planner import split_federated
from .fleet.planner import split_for_fleet
from .servers.planner import split_for_servers
from .split import Outcome

_SPLITTERS = {"ray": split_for_servers, "fleet": split_for_fleet}


def split_programs(trainings: Sequence[TrainingProgram], options: SplitOptions) -> Outcome:
    """They share their options and startup program. Each main program becomes the trainer's."""
    if options.mode == "federated":
        return split_federated(trainings, options)
    return (split_and_cut if options.cuts else _SPLITTERS[options.runtime])(trainings, options)
