"""The limits that a CI script sets on casts and coverage."""

from ..options import ConvertOptions
from .survey import Json
from .units import counted


def gate_failures(survey: Json, options: ConvertOptions) -> list[str]:
    failures = []
    casts, coverage = len(survey["casts"]), survey["coverage"]
    if options.max_casts is not None and casts > options.max_casts:
        failures.append(
            f"the program has {counted(casts, 'cast')}, and --max-casts allows {options.max_casts}"
        )
    if options.min_coverage is not None and coverage < options.min_coverage:
        wanted = f"{options.min_coverage:.1%}"
        failures.append(f"coverage is {coverage:.1%}, and --min-coverage asks for {wanted}")
    return failures
