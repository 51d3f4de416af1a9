"""A batch on its way through the parts: its header, its micro-batches, and the reports on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ....data.batches import Batch
from ....data.samples import FeedColumn
from ....execution.session import Tensor
from ....formats.arrays import Lod
from ....formats.tensors import Array
from ....ir.model import Value
from ....partition.cut.cut_plan import Cut
from ....tables.lookups import Needs
from ....tables.table import Tensors
from ...hosts.host import Call
from ...roles.pushes import Push


class BatchHeader(NamedTuple):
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

    @property
    def trains(self) -> bool:
        return self.step is not None


@dataclass
class MicroBatch:
    # The turn that is next, and what its turns are fed.
    turn: int = 0
    held: dict[str, Tensor] = field(default_factory=dict)
    # Its ids, and the rows that were pulled for them.
    needs: Needs = field(default_factory=lambda: Needs({}, {}, {}, {}))
    rows: dict[str, Tensor] = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)


@dataclass(eq=False)
class BatchShare:
    """One worker's micro-batches of a batch, and what it has made of them so far."""

    header: BatchHeader
    # By their numbers, which rise. Each is dropped when its last turn has run.
    micro_batches: dict[int, MicroBatch]
    # The dense parameters and the loss scale, as they were when the share began.
    pulled: Tensors
    # Only where the worker reads data.
    batches: Sequence[Batch] = ()
    bad_feed: str | None = None
    loss: float = 0.0
    pushes: list[Push] = field(default_factory=list)
    watched: dict[tuple[int, int], Array] = field(default_factory=dict)
    groups: Array | None = None
    is_reported: bool = False


class ShareReport(NamedTuple):
    """A worker has finished its share of a batch, and the servers have its gradients."""

    header: BatchHeader
    # The number under which it has pushed.
    sender: int
    # Its micro-batches' part of the batch's loss.
    loss: float
    overflow: bool
    bad_feed: str | None
    # By their place among the scores and labels, and their micro-batch.
    watched: dict[tuple[int, int], Array]
    # Only if the workload reports gradients.
    push: Push | None
    # From the first part, in an evaluation with `--group`.
    groups: Array | None


class Reply(NamedTuple):
    """The answer to a message. The driver must also wait for the `calls` that it has set off."""

    reports: list[ShareReport]
    calls: list[Call["Reply"]]


def worker_of(cut: Cut, part: int, rank: int, micro_batch: int) -> int:
    """The micro-batches of all the first part's workers are dealt out to another part's."""
    return (rank * cut.micro_batches + micro_batch) % cut.parts[part].workers if part else rank


def micro_sizes(samples: int, count: int) -> tuple[int, ...]:
    """As even as can be, and none empty."""
    return tuple(filter(None, ((samples + n) // count for n in reversed(range(count)))))


def divided(batch: Batch, sizes: Sequence[int], feeds: Sequence[Value]) -> list[Batch]:
    """A feed that has no row for each sample goes whole into every micro-batch."""
    if len(sizes) == 1:
        return [batch]
    fixed = {feed.name for feed in feeds if not feed.shape or feed.shape[0] != -1}
    columns = {
        name: column
        for name, given in batch.items()
        if isinstance(given, Lod) or (given.ndim and name not in fixed)
        if len(column := FeedColumn.of(given)) == sum(sizes)
    }
    return [
        batch | {name: column.slice(*edges).tensor() for name, column in columns.items()}
        for edges in pairwise(accumulate(sizes, initial=0))
    ]
