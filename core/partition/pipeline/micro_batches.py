"""Whether a step in micro-batches is the step of the whole batch."""

from ...errors import InputError
from ..cut.cut_split import CutSplit

_OVER_THE_BATCH = ("batch_norm", "data_norm")


def check_micro_batches(split: CutSplit) -> list[str]:
    """Refuses what cannot run, and returns the warnings."""
    cut, warnings = split.plan.cut, []
    lanes = split.plan.trainers * cut.micro_batches
    if idle := [part for part in cut.parts if part.workers > lanes]:
        warnings.append(
            f"{idle[0].name} has {idle[0].workers} workers, and a step has work for {lanes}: "
            "raise --micro-batches"
        )
    if cut.micro_batches == 1:
        return warnings
    for name, feed in split.feeds().items():
        if feed.shape and feed.shape[0] > 1 and -1 not in _batch_sizes(split):
            raise InputError(
                f"the program takes {name} in batches of {feed.shape[0]}, which cannot be divided.",
                "Leave --micro-batches out, or save the program with a batch dimension of -1.",
            )
    if cut.reduction is None:
        warnings.append(
            "the loss is neither a mean nor a sum over the samples, so --micro-batches changes "
            "it to the mean of the micro-batches' losses"
        )
    ops = (op for op in split.mains()[0].walk() if op.kind in _OVER_THE_BATCH)
    kinds = {op.kind for op in ops if not op.attrs.get("use_global_stats")}
    return warnings + [f"{kind} takes its statistics over a micro-batch" for kind in sorted(kinds)]


def _batch_sizes(split: CutSplit) -> set[int]:
    return {feed.shape[0] for feed in split.feeds().values() if feed.shape}
