"""The choice between geo and async that `--mode auto` makes."""

import math
from collections.abc import Sequence
from typing import TypedDict

from ..analysis.graph import TrainingGraph
from ..ir.dtypes import ITEM_SIZE
from ..ir.model import Value

# The batch size at which memory and traffic are estimated.
BATCH = 1024
# A geo trainer holds the weights, their last merged state, gradients, deltas and a message.
_COPIES = 5


class Estimate(TypedDict):
    """What a geo trainer would need, in bytes, and the mode that follows from it."""

    parameter_bytes: int
    activation_bytes: int
    needed_bytes: int
    trainer_memory: int
    mode: str
    reason: str


def estimate(
    graphs: Sequence[TrainingGraph], trainer_memory: int, obstacle: str | None = None
) -> Estimate:
    """`obstacle` is what else rules geo out, if anything does."""
    sizes = {p.name: p.value.nbytes for graph in graphs for p in graph.parameters}
    parameters = sum(sizes.values())
    activations = max(
        sum(bytes_at_batch(v) for op in graph.forward for v in _activations(op.outputs))
        for graph in graphs
    )
    needed = _COPIES * parameters + activations
    obstacle = not_sgd(graphs) or obstacle
    if not obstacle and needed > trainer_memory:
        obstacle = "the model does not fit in a trainer's memory"
    reason = obstacle or "the optimizer is SGD, and the model fits in a trainer's memory"
    return Estimate(
        parameter_bytes=parameters,
        activation_bytes=activations,
        needed_bytes=needed,
        trainer_memory=trainer_memory,
        mode="async" if obstacle else "geo",
        reason=reason,
    )


def not_sgd(graphs: Sequence[TrainingGraph]) -> str | None:
    others = sorted({op.kind for graph in graphs for op in graph.optimizers} - {"sgd"})
    return f"the optimizer is {others[0]}, not SGD" if others else None


def elements_at_batch(value: Value) -> int:
    """The first unknown dimension is taken for the batch, and any other for 1."""
    shape = value.shape or ()
    known = [dim for dim in shape if dim >= 0]
    return math.prod(known) * (BATCH if len(known) < len(shape) else 1)


def bytes_at_batch(value: Value) -> int:
    return elements_at_batch(value) * ITEM_SIZE.get(value.dtype or "", 0)


def _activations(outputs: dict[str, list[Value]]) -> list[Value]:
    results = (v for port, values in outputs.items() if port != "xshape" for v in values)
    return [value for value in results if not value.cell.persistable]
