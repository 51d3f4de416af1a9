"""What conflicts in `verify`."""

from ..verify import TrainingRunOptions, VerifyOptions
from . import Conflict

VERIFY: list[Conflict[VerifyOptions]] = [
    Conflict(
        ["shape"],
        "{flag} is for seeded feeds.",
        "Leave it out, or leave out --inputs.",
        when=lambda o: o.inputs,
    ),
    Conflict(
        [*TrainingRunOptions.declarations()],
        "{flag} is for training programs, and {input} does not train.",
        on="inference",
    ),
    Conflict(
        ["metric", "min_agreement"],
        "{flag} is for inference programs, and {input} trains.",
        on="training",
    ),
    Conflict(
        ["params"],
        "{flag} is for inference programs, and {input} trains.",
        "Give the parameters with --init.",
        on="training",
    ),
]
