"""What the workers of stages and parties tell each other, and the driver."""

from typing import NamedTuple

from ....formats.tensors import Array
from ....tables.table import Push
from ...hosts.host import Call


class Dispatch(NamedTuple):
    """Goes with every tensor of a batch, so that any message can be a worker's first."""

    # The worker of the first part that has read the batch, and how many it has begun.
    rank: int
    serial: int
    # The step that it is for, counted from 1. None in an evaluation.
    step: int | None
    # The samples in each micro-batch. There are none once the data has ended.
    sizes: tuple[int, ...]
    scale: float | None = None
    # Of the batch's values in `--id-column`.
    digest: bytes = b""


class Completion(NamedTuple):
    """A worker has finished its share of a batch, and the servers have its gradients."""

    header: Dispatch
    # The number under which it has pushed.
    sender: int
    # Its micro-batches' part of the batch's loss.
    loss: float
    overflow: bool
    bad_feed: str | None
    # By their place among the scores and labels, and their micro-batch.
    watched: dict[tuple[int, int], Array]
    # Only for `verify`.
    push: Push | None


class Receipt(NamedTuple):
    """The answer to a message. The driver must also wait for the `calls` that it has set off."""

    reports: list[Completion]
    calls: list[Call["Receipt"]]
