"""Finds few ops to keep in fp32, so that a conversion meets a tolerance.

Lowering the first j ops instead of the first i changes the outputs by just what ops i to j add,
since everything before them rounds as it did. So one run splits a stretch of ops and measures
both halves, and only the stretches that matter are split again.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ..errors import CheckError
from ..formats.tensors import Array
from ..ir.dataflow import readers
from ..ir.ports import has_trait
from ..options import Region
from ..progress import Advance, Progress
from .trials import Conversion, Trials, fp32_region

# The runs spent on ranking, for each doubling of the number of ops.
_RUNS_A_DOUBLING = 4
_PRUNING_RUNS = 6
# What keeping a stretch costs in casts, beside the one for each convolution or matmul in it.
_CASTS_COST = 0.4
# The rounding of a stretch's last result returns with the next one's cast, unless that stays too.
_INHERITED = 0.3


@dataclass(frozen=True)
class _Stretch:
    """Positions in the list of lowered ops, and the error that they add to the outputs."""

    start: int
    stop: int
    sensitivity: float


def search(
    conversion: Conversion, trials: Trials, tolerance: float, progress: Progress
) -> tuple[list[Region], float]:
    """The regions to add to a conversion that misses `tolerance`, and the error with them."""
    state = _Search(conversion, trials, tolerance)
    runs = math.ceil(_RUNS_A_DOUBLING * math.log2(len(state.ops) + 1))
    with progress.task("Ranking ops by sensitivity", runs) as state.advance:
        ranked = state.rank(state.measure(runs))
    with progress.task("Choosing ops to keep in float32") as state.advance:
        kept = state.prune(state.fewest(ranked))
        return state.regions(kept), state.error(kept)


class _Search:
    advance: Advance

    def __init__(self, conversion: Conversion, trials: Trials, tolerance: float) -> None:
        self.conversion, self.trials, self.tolerance = conversion, trials, tolerance
        self.ops = conversion.lowered()
        self.numbers = conversion.program.numbered()
        self.by_number = list(self.numbers)
        self.read_by = readers(conversion.program)
        self.contracts = [has_trait(self.by_number[n], "contraction") for n in self.ops]
        self.contractions_before = [0, *accumulate(self.contracts)]
        self.prefixes: dict[int, Array | None] = {}
        # By the ops that a trial lowered.
        self.errors: dict[tuple[int, ...], float] = {}

    def cost(self, stretch: _Stretch) -> float:
        before = self.contractions_before
        return before[stretch.stop] - before[stretch.start] + _CASTS_COST

    def measure(self, runs: int) -> list[_Stretch]:
        def promise(stretch: _Stretch) -> float:
            if stretch.stop - stretch.start < 2:
                return 0
            return self.cost(stretch) * min(stretch.sensitivity, 2 * self.tolerance) ** 2

        stretches = [_Stretch(0, len(self.ops), math.inf)]
        for _ in range(runs):
            stretch = max(stretches, key=promise)
            if promise(stretch) <= (self.tolerance / 10) ** 2:
                break
            middle, place = self._middle(stretch), stretches.index(stretch)
            halves = pairwise((stretch.start, middle, stretch.stop))
            stretches[place : place + 1] = [self._stretch(*half) for half in halves]
            self.advance()
        return stretches

    def _middle(self, stretch: _Stretch) -> int:
        """Where it can, cuts before a convolution or matmul, whose layer then stays whole."""
        inside = range(stretch.start + 1, stretch.stop)
        cuts = [position for position in inside if self.contracts[position]] or inside
        return cuts[len(cuts) // 2]

    def _stretch(self, start: int, stop: int) -> _Stretch:
        for end in (start, stop):
            if end not in self.prefixes:
                self.prefixes[end] = self._deviation(0, end)
        before, after = self.prefixes[start], self.prefixes[stop]
        if before is None:
            added = self._deviation(start, stop)  # an earlier NaN hides what these ops add
        else:
            added = None if after is None else after - before
        return _Stretch(start, stop, math.inf if added is None else float(np.linalg.norm(added)))

    def _deviation(self, start: int, stop: int) -> Array | None:
        others = self.ops[:start] + self.ops[stop:]
        regions = [fp32_region(others, "a trial")] if others else []
        return self.trials.deviation(self.conversion.keeping(regions).runner())

    def rank(self, stretches: list[_Stretch]) -> list[_Stretch]:
        """The most error for the least coverage first."""
        own = [min(stretch.sensitivity, 1e9) ** 2 for stretch in stretches]
        worth = {
            stretch: (harm + _INHERITED * min(earlier, self.tolerance**2)) / self.cost(stretch)
            for stretch, harm, earlier in zip(stretches, own, [0.0, *own], strict=False)
        }
        return sorted(stretches, key=lambda stretch: -worth[stretch])

    def fewest(self, ranked: list[_Stretch]) -> list[_Stretch]:
        failing, passing = 0, len(ranked)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if self.error(ranked[:middle]) <= self.tolerance:
                passing = middle
            else:
                failing = middle
        if self._serves(ranked[:passing]):
            return ranked[:passing]
        # Not even the least sensitive would do, but the ranking is only an estimate.
        for spared in ranked[::-1][:_PRUNING_RUNS]:
            kept = [stretch for stretch in ranked if stretch is not spared]
            if self._serves(kept):
                return kept
        raise self._unreachable()

    def _serves(self, kept: list[_Stretch]) -> bool:
        return bool(self._keeping(kept).lowered()) and self.error(kept) <= self.tolerance

    def _unreachable(self) -> CheckError:
        lowering = {ops: error for ops, error in self.errors.items() if ops}
        best = min(lowering, key=lowering.__getitem__, default=tuple(self.ops))
        others = sorted(set(self.ops) - set(best))
        conversion = self.conversion.keeping([fp32_region(others, "a trial")] if others else [])
        reached = self.trials.error(conversion.runner())
        return CheckError(
            f"an error of {self.tolerance:g} cannot be met with anything in "
            f"{conversion.options.dtype}: the least reached was {reached:.3g}, "
            f"with {len(best)} of {len(self.ops)} ops lowered.",
            "Nothing was written. Raise --tolerance, or leave this model in float32.",
        )

    def prune(self, kept: list[_Stretch]) -> list[_Stretch]:
        for stretch in kept[::-1][:_PRUNING_RUNS]:
            rest = [other for other in kept if other is not stretch]
            if rest and self.error(rest) <= self.tolerance:
                kept = rest
        return kept

    def error(self, kept: list[_Stretch]) -> float:
        conversion = self._keeping(kept)
        lowered = tuple(conversion.lowered())
        if lowered not in self.errors:
            self.errors[lowered] = self.trials.error(conversion.runner(), self.tolerance)
            status = f"error {self.errors[lowered]:.2g} with {len(lowered)} ops lowered"
            self.advance(status=status)
        return self.errors[lowered]

    def _keeping(self, kept: list[_Stretch]) -> Conversion:
        return self.conversion.keeping(self.regions(kept))

    def regions(self, kept: list[_Stretch]) -> list[Region]:
        in_order = sorted(kept, key=lambda stretch: stretch.start)
        own = {stretch: self.ops[stretch.start : stretch.stop] for stretch in in_order}
        free = {n for n, contracts in zip(self.ops, self.contracts, strict=True) if not contracts}
        free.difference_update(*own.values())
        regions = []
        for stretch, numbers in own.items():
            # These would round the results again, and keeping them costs no coverage.
            followers = free & self._readers(numbers)
            free -= followers
            regions.append(fp32_region([*numbers, *followers], self._reason(stretch)))
        return regions

    def _readers(self, numbers: list[int]) -> set[int]:
        results = (value for number in numbers for value in self.by_number[number].results())
        return {self.numbers[op] for v in results for op in self.read_by[v] if not op.added}

    def _reason(self, stretch: _Stretch) -> str:
        effect = f"adds an error of {stretch.sensitivity:.1e}"
        if math.isinf(stretch.sensitivity):
            effect = "breaks an output"
        dtype = self.conversion.options.dtype
        return f"to meet a tolerance of {self.tolerance:g}: in {dtype}, this region {effect}"
