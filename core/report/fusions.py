"""The patterns that the runtime fuses, as report.json lists them."""

from ..amp.plan import Plan
from ..ir.model import Program
from .schema import FusionEntry


def fusions_section(plan: Plan, program: Program) -> list[FusionEntry]:
    numbers = program.numbered()
    return [
        {
            "pattern": fusion.name,
            "ops": sorted(numbers[op] for op in fusion.ops if op in numbers),
            "fuses": why is None,
            "why": why,
        }
        for fusion, why in plan.fusions.items()
    ]
