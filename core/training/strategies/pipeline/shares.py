"""A worker's share of one batch: its micro-batches, and what it has made of them so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from ....data.batches import Batch
from ....data.samples import FeedColumn
from ....execution.session import Tensor
from ....formats.arrays import Lod
from ....formats.tensors import Array
from ....ir.model import Value
from ....partition.cut.cut_plan import Cut
from ....tables.table import Push, Tensors
from .messages import Dispatch


@dataclass
class MicroBatch:
    # The turn that is next, and what its turns are fed.
    turn: int = 0
    held: dict[str, Tensor] = field(default_factory=dict)
    # The rows of each table, with their ids and tallies.
    rows: dict[str, Tensor] = field(default_factory=dict)
    ids: Tensors = field(default_factory=dict)
    tallies: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)


@dataclass(eq=False)
class StageStep:
    header: Dispatch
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
    is_reported: bool = False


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
