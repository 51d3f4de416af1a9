"""Finds NaN and infinity in a batch, before a step could carry them into the weights."""

import math

from ...checkpoint.parameter_files import is_finite
from ...data.batches import Batch
from ...formats.arrays import values_of
from ...ir.dataflow import readers
from ...ir.model import Op, Program, Value
from ...ir.ports import has_trait
from ..job import Step

_TESTS = ("isfinite", "isinf", "isnan")
_MASKED = ("softmax", "attn", "attention")
_CARRIERS = ("add", "cast", "scale")


class Screen:
    """Passes over a feed that the program tests for such values, or that may be a mask of -inf."""

    def __init__(self, *programs: Program) -> None:
        self._exempt = {name for program in programs for name in _expecting(program)}

    def skipped(self, batch: Batch, rank: int = 0) -> Step | None:
        """What to report in place of running this batch, unless it is sound."""
        feed = self.bad_feed(batch)
        return Step(rank, math.nan, skipped=True, bad_feed=feed) if feed else None

    def bad_feed(self, batch: Batch) -> str | None:
        for name, given in batch.items():
            if name not in self._exempt and not is_finite(values_of(given)):
                return name
        return None


def _expecting(program: Program) -> list[str]:
    read_by = readers(program)

    def is_expected(feed: Value) -> bool:
        pending, seen = [feed], set[Op]()
        while pending:
            for op in read_by[pending.pop()]:
                if op.kind.startswith(_TESTS):
                    return True
                if any(word in op.kind for word in _MASKED) and "cross_entropy" not in op.kind:
                    return True
                if op not in seen and (op.kind in _CARRIERS or has_trait(op, "moves")):
                    seen.add(op)
                    pending += op.results()
        return False

    return [feed.name for feed in program.feeds() if feed.is_float and is_expected(feed)]
