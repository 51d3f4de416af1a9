"""Tells whether a conversion's error comes from rounding its weights, and from which.

The original runs in float32 with only some weights taken from the conversion. Small errors add
up, so a run with half of a group shows the effect of both halves.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...data.feeds import Feeds
from ...errors import listed
from ...execution.emulation import rounded
from ...formats.programs import source_line
from ...formats.tensors import Array
from ...ir.dtypes import FP32, LOW, ROUNDING_ERROR
from ...report.verdict import CulpritEntry
from .agreement import OutputScorer
from .running import Model

# The weights are the cause if they alone give this share of the error, which is half its square.
_LEAST_SHARE = 0.7
_MOST_NAMED = 4
# A weight is named if it does this share of the harm that the worst one does.
_NAMED_SHARE = 1 / 3
_RUNS_A_DOUBLING = 4
_MOST_ROUNDINGS = 4
_SMALLEST_STEP = 2.0**-24  # of float16


@dataclass(frozen=True)
class _Group:
    names: list[str]
    # What rounding them adds to the outputs. Its norm is about the error.
    deviation: Array

    @property
    def harm(self) -> float:
        return float(np.linalg.norm(self.deviation))


class RoundedWeights:
    def __init__(
        self, original: Model, converted: Model, scorer: OutputScorer, feeds: Feeds
    ) -> None:
        self._original, self._converted = original, converted
        self._scorer, self._feeds = scorer, feeds
        old, new = original.program.persistables(), converted.program.persistables()
        self._dtypes = {
            name: str(new[name].dtype)
            for name, value in old.items()
            if value.dtype == FP32 and name in new and new[name].dtype in LOW
        }

    def culprit(self, whole_error: float) -> CulpritEntry | None:
        """None unless the weights account for most of `whole_error`."""
        names = list(filter(self._is_only_rounded, self._dtypes))
        if not names or not 0 < whole_error < math.inf:
            return None
        self._expected = self._outputs([])
        got = self._outputs(names)
        alone = self._scorer.score(got, self._expected).error
        deviations = self._scorer.deviations(got, self._expected)
        if alone < _LEAST_SHARE * whole_error or deviations is None:
            return None
        return self._entry(self._worst(_Group(names, deviations[0])), alone)

    def _worst(self, whole: _Group) -> list[_Group]:
        """Halves the most harmful group, until the worst single weights stand out."""
        groups, worst = [whole], list[_Group]()
        runs = _RUNS_A_DOUBLING * math.log2(len(whole.names))
        while groups and len(worst) < _MOST_NAMED and (runs > 0 or not worst):
            group = groups.pop()
            if worst and group.harm < _NAMED_SHARE * worst[0].harm:
                break
            if len(group.names) == 1:
                worst.append(group)
                continue
            halves = self._halves(group)
            runs -= 1
            # With the runs spent, only the worse half is followed.
            groups = sorted(groups + halves if runs > 0 else halves, key=lambda g: g.harm)
        return sorted(worst, key=lambda group: -group.harm)

    def _halves(self, group: _Group) -> list[_Group]:
        middle = len(group.names) // 2
        first, second = group.names[:middle], group.names[middle:]
        found = self._scorer.deviations(self._outputs(first), self._expected)
        deviation = group.deviation if found is None else found[0]
        return [_Group(first, deviation), _Group(second, group.deviation - deviation)]

    def _outputs(self, names: list[str]) -> list[Array]:
        tensors = ((name, self._rounded(name)) for name in names)
        return self._original.in_executor.run_with(tensors, self._feeds)

    def _rounded(self, name: str) -> Array:
        return rounded(self._converted.weights.records[name].read(), self._dtypes[name])

    def _is_only_rounded(self, name: str) -> bool:
        """Not rewritten, as by folding a batch norm: that would not fit into the original."""
        new, old = self._rounded(name), self._original.weights.records[name].read()
        if new.shape != old.shape or np.array_equal(new, old):
            return False
        share = _MOST_ROUNDINGS * ROUNDING_ERROR[self._dtypes[name]]
        return bool(np.abs(new - old).max() <= share * np.abs(old).max() + _SMALLEST_STEP)

    def _entry(self, worst: list[_Group], alone: float) -> CulpritEntry:
        program = self._original.program
        numbers, names = program.numbered(), [group.names[0] for group in worst]
        readers = {
            name: next((op for op in numbers if any(v.name == name for v in op.operands())), None)
            for name in names
        }
        shown = []
        for name, group in zip(names, worst, strict=True):
            reader = f", in op {numbers[op]} ({op.type})" if (op := readers[name]) else ""
            shown.append(f"{name} ({group.harm:.2g}{reader})")
        op, sizes = readers[names[0]], np.abs(self._original.weights.records[names[0]].read())
        return {
            "number": numbers[op] if op else None,
            "type": op.type if op else "parameter",
            "tensor": names[0],
            "weights": names,
            "largest": float(sizes.max()),
            "smallest": float(sizes[sizes > 0].min()) if sizes.any() else None,
            "source": source_line(op) if op else None,
            "text": (
                f"rounding the weights to {self._dtypes[names[0]]} gives an error of {alone:.2g} "
                f"by itself, most of all {listed(shown)}. "
                "`convert --inputs` keeps such weights in float32"
            ),
        }
