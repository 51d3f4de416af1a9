"""Measures how much each stretch of a conversion's ops harms the outputs.

Lowering the first j ops instead of the first i changes the outputs by just what ops i to j add,
since everything before them rounds as it did. So one run splits a stretch of ops and measures
both halves, and only the stretches that matter are split again.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ...formats.tensors import Array
from ...ir.ports import has_trait
from ...progress import Advance
from .boxes import Pair
from .candidates import Conversion, Trials, fp32_region

# What keeping a stretch costs in casts, beside the one for each convolution or matmul in it.
_CASTS_COST = 0.4
# The rounding of a stretch's last result returns with the next one's cast, unless that stays too.
_INHERITED = 0.3
_NEGLIGIBLE = 0.1
# Stretches that together do no more harm than this can all stay lowered, and need no splitting.
_BEARABLE = 0.5


@dataclass(frozen=True)
class Stretch:
    """Positions in the list of lowered ops, and their harm as a share of all that is allowed."""

    start: int
    stop: int
    harm: float


class Sensitivity:
    """`excess` is how many times the allowed share of answers the whole conversion changes."""

    def __init__(
        self, conversion: Conversion, trials: Trials, file: Path, tolerance: float, excess: float
    ) -> None:
        self._conversion, self._trials, self._file = conversion, trials, file
        self.ops, by_number = conversion.lowered(), list(conversion.program.numbered())
        self.contracts = [has_trait(by_number[number], "contraction") for number in self.ops]
        self._contractions_before = [0, *accumulate(self.contracts)]
        whole = trials.deviations(conversion.runner(), file) if excess else None
        drift = float(np.linalg.norm(whole[1])) if whole else 0
        self._weights = 1 / tolerance, excess / drift if drift else 0
        self.weighs_answers = bool(drift)
        self._prefixes: dict[int, Array | None] = {}
        if whole:
            self._prefixes[len(self.ops)] = self._weighted(whole)

    def contractions(self, stretch: Stretch) -> int:
        return self._contractions_before[stretch.stop] - self._contractions_before[stretch.start]

    def cost(self, stretch: Stretch) -> float:
        return self.contractions(stretch) + _CASTS_COST

    def ranked(self, runs: int, advance: Advance) -> list[Stretch]:
        """All the ops, in stretches: the most harm for the least coverage first."""
        stretches = self._measured(runs, advance)
        own = [min(stretch.harm, 1e9) ** 2 for stretch in stretches]
        worth = {
            stretch: (harm + _INHERITED * min(earlier, 1)) / self.cost(stretch)
            for stretch, harm, earlier in zip(stretches, own, [0.0, *own], strict=False)
        }
        return sorted(stretches, key=lambda stretch: -worth[stretch])

    def halves(self, stretch: Stretch) -> list[Stretch]:
        """Where it can, cuts before a convolution or matmul, whose layer then stays whole."""
        inside = range(stretch.start + 1, stretch.stop)
        cuts = [position for position in inside if self.contracts[position]] or inside
        ends = (stretch.start, cuts[len(cuts) // 2], stretch.stop)
        return [self._stretch(*half) for half in pairwise(ends)]

    def _measured(self, runs: int, advance: Advance) -> list[Stretch]:
        def promise(stretch: Stretch) -> float:
            if stretch.stop - stretch.start < 2:
                return 0
            return self.cost(stretch) * min(stretch.harm, 2) ** 2

        stretches = [Stretch(0, len(self.ops), math.inf)]
        for _ in range(runs):
            stretch = max(stretches, key=promise)
            unsplit = (each.harm for each in stretches if each.stop - each.start > 1)
            if promise(stretch) <= _NEGLIGIBLE**2 or math.hypot(*unsplit) <= _BEARABLE:
                break
            place = stretches.index(stretch)
            stretches[place : place + 1] = self.halves(stretch)
            advance(status=f"{len(stretches)} stretches of {len(self.ops):,} ops")
        return stretches

    def _stretch(self, start: int, stop: int) -> Stretch:
        for end in (start, stop):
            if end not in self._prefixes:
                self._prefixes[end] = self._deviation(0, end)
        before, after = self._prefixes[start], self._prefixes[stop]
        if before is None:
            added = self._deviation(start, stop)  # an earlier NaN hides what these ops add
        else:
            added = None if after is None else after - before
        return Stretch(start, stop, math.inf if added is None else float(np.linalg.norm(added)))

    def _deviation(self, start: int, stop: int) -> Array | None:
        others = self.ops[:start] + self.ops[stop:]
        trial = self._conversion.keeping([fp32_region(others, "a trial")] if others else [])
        found = self._trials.deviations(trial.runner(), self._file)
        return None if found is None else self._weighted(found)

    def _weighted(self, found: Pair) -> Array:
        return np.concatenate([v * w for v, w in zip(found, self._weights, strict=True) if w])
