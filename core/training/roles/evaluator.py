"""What a trainer does to score a batch: beside a training step, or on held-out data."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ...analysis.scoring import ScoreNames, binary_tasks, chosen_scorings
from ...data.batches import Batch
from ...data.schema import keys_in
from ...errors import InputError
from ...execution.emulation import Emulation
from ...execution.failures import blaming_data
from ...execution.session import Session, Tensor
from ...formats.arrays import Lod, values_of
from ...formats.tensors import Array
from ...ir.dataflow import written
from ...ir.dtypes import LOW
from ...ir.model import Program, Value
from ...passes.pruning import forward_pass
from ...passes.serving import restore_fp32
from ...passes.state import stored_inputs
from ..job import Step
from ..metrics.task_metrics import SampleScores


def batch_samples(batch: Batch) -> int:
    """Most feeds have a row for each sample, but one may be the same for all."""
    sizes = Counter(map(_samples_in, batch.values()))
    return max(sizes, key=lambda size: (sizes[size], size), default=0)


def _samples_in(feed: Array | Lod) -> int:
    if isinstance(feed, Lod):
        return len(feed.offsets[0]) - 1
    return len(feed) if feed.ndim else 1


def groups_of(batch: Batch, names: ScoreNames | None) -> Array | None:
    """Each sample's value in the column `--group`."""
    if not (names and names.group):
        return None
    groups = values_of(keys_in(batch, names.group))
    if groups.size != batch_samples(batch):
        cause = f"{names.group} does not have one value for each sample, so it makes no groups."
        raise InputError(cause, "Give --group a column such as the user's id.")
    return groups.flatten()


class ScoreFetcher:
    """Fetch `values` with the loss, and give their arrays to `scores`. Without `names`, none."""

    def __init__(self, program: Program, names: ScoreNames | None) -> None:
        found = [] if names is None else chosen_scorings(program, names)
        self.names = names
        self.scorings = binary_tasks(program, found)
        self.values = [value for s in self.scorings for value in (s.score, s.label)]

    def scores(self, fetched: Sequence[Array]) -> tuple[SampleScores | None, ...]:
        triples = zip(fetched[::2], fetched[1::2], self.scorings, strict=True)
        return tuple(SampleScores.of(x, label, s.is_logit, s.column) for x, label, s in triples)


class Evaluator:
    """The forward pass that `export` writes, in fp32 and in test mode, with its loss.

    It has a session of its own, so that training is not touched. Set the tensors of `stored` in it.
    """

    def __init__(
        self, main: Program, loss: Value, fetcher: ScoreFetcher, device: str = "cpu"
    ) -> None:
        self._fetcher, self.session = fetcher, Session(device)
        program = forward_pass(main, [loss, *fetcher.values])
        low = {feed.name: str(feed.dtype) for feed in program.feeds() if feed.dtype in LOW}
        restore_fp32(program)
        self._runnable = Emulation(program, {}, low)
        self.stored = [value.name for value in stored_inputs(program)]
        # Such as a counter of the forward passes.
        self.written = {value.name for op in program.body.ops for value in written(op)}

    def step(self, rank: int, batch: Batch, more: Mapping[str, Tensor] | None = None) -> Step:
        feeds = dict(self._runnable.tensors({**batch, **(more or {})}.items()))
        with blaming_data("the evaluation"):
            loss, *fetched = self.session.run(self._runnable.program, feeds)
        mean = float(np.mean(loss, dtype=np.float64))
        scores = self._fetcher.scores(fetched)
        groups = groups_of(batch, self._fetcher.names)
        return Step(rank, mean, samples=batch_samples(batch), scores=scores, groups=groups)
