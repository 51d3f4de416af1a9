"""A trainer's part in an evaluation: its share of the data, on the servers' fp32 weights."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...analysis.scoring import ScoreNames
from ...data.batches import Batch
from ...data.position import Mark, Reading
from ...ir.model import Program
from ...partition.plan import SplitPlan
from ...tables.lookups import Lookups
from ...tables.table import Tensors
from ..job import Step
from .client import SyncClient
from .evaluator import Evaluator, ScoreFetcher


class SplitEvaluator:
    """`client` is not the one that trains, whose traffic and waiting pushes stay as they are."""

    def __init__(
        self,
        plan: SplitPlan,
        mains: Sequence[Program],
        names: ScoreNames | None,
        device: str,
        client: SyncClient,
    ) -> None:
        self._plan, self._client = plan, client
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        self._evaluators = [
            Evaluator(main, main.fetches()[0][1], ScoreFetcher(main, None if n else names), device)
            for n, main in enumerate(mains)
        ]

    def steps(
        self, rank: int, batches: Reading, own: Tensors, lookups: Sequence[Lookups]
    ) -> Iterator[Step | Mark]:
        """`own` has the stored tensors that no server holds."""
        for evaluator in self._evaluators:
            placed = (self._placed[name] for name in evaluator.stored if name in self._placed)
            dense = {p.name: p.dtype for p in placed if not p.sparse}
            evaluator.session.update({name: own[name] for name in evaluator.stored if name in own})
            evaluator.session.update(self._client.fetch(dense, {}, trains=False))
        for batch in batches:
            tasks = [self._step(n, rank, batch, each) for n, each in enumerate(lookups)]
            yield tasks[0]._replace(loss=sum(task.loss for task in tasks))
        yield batches.mark

    def _step(self, number: int, rank: int, batch: Batch, lookups: Lookups) -> Step:
        evaluator, (rows, feeds, _) = self._evaluators[number], lookups.needs(batch)
        dtypes = {table: self._placed[table].dtype for table in rows}
        for table, found in self._client.fetch(dtypes, rows, trains=False).items():
            paddings = len(self._plan.tasks[number].paddings(table))
            evaluator.session.set(table, np.pad(found, ((paddings, 0), (0, 0))))
        return evaluator.step(rank, batch, feeds)
