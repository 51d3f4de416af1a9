"""The limits that a CI script sets on casts and coverage. Each main program must meet them."""

from ..options.convert import GateOptions
from .schema import Surveys
from .survey import each_program
from .units import counted


def gate_failures(surveys: Surveys, options: GateOptions) -> list[str]:
    failures = []
    is_alone = not surveys["other_programs"]
    for survey in each_program(surveys):
        name, casts, coverage = survey["program"], len(survey["casts"]), survey["coverage"]
        if options.max_casts is not None and casts > options.max_casts:
            failures.append(
                f"{'the program' if is_alone else name} has {counted(casts, 'cast')}, "
                f"and --max-casts allows {options.max_casts}"
            )
        if options.min_coverage is not None and coverage < options.min_coverage:
            failures.append(
                f"coverage{'' if is_alone else f' of {name}'} is {coverage:.1%}, "
                f"and --min-coverage asks for {options.min_coverage:.1%}"
            )
    return failures
