"""Finds few ops to keep in fp32, so that a conversion meets a tolerance and an agreement."""

import math
from dataclasses import replace
from pathlib import Path

from ...ir.dataflow import readers
from ...options.convert import Region
from ...progress import Advance, Progress
from .agreement import Scores, total
from .candidates import Conversion, Trials, fp32_region
from .goal import Limits
from .sensitivity import Sensitivity, Stretch

# The runs spent on ranking, for each doubling of the number of ops.
_RUNS_A_DOUBLING = 4
_PRUNING_RUNS = 6


class UnreachableError(Exception):
    """`nearest` is the conversion that came closest, of those that lower anything."""

    def __init__(self, nearest: Conversion) -> None:
        self.nearest = nearest


def search(
    conversion: Conversion,
    trials: Trials,
    scores: dict[Path, Scores],
    limits: Limits,
    leaves_room: bool,
    progress: Progress,
) -> list[Region]:
    """The regions to add to a conversion whose `scores` miss the limits.

    Where an output is broken, they only mend that and meet the tolerance.
    """
    whole = total(scores.values())
    if math.isinf(whole.error):
        limits = replace(limits, min_agreement=0)
    state = _Search(conversion, trials, scores, limits)
    runs = math.ceil(_RUNS_A_DOUBLING * math.log2(len(state.sensitivity.ops) + 1))
    with progress.task("Ranking ops by sensitivity", runs) as advance:
        ranked = state.sensitivity.ranked(runs, advance)
    with progress.task("Choosing ops to keep in float32") as state.advance:
        for state.aim in dict.fromkeys((limits.with_margin(whole, leaves_room), limits)):
            if kept := state.fewest(ranked):
                return state.regions(state.pruned(kept))
        return state.regions(state.all_but_one(ranked))


def _predicted(ranked: list[Stretch]) -> int:
    """How many must be kept for the harm of the rest to be allowed, if they add up as noise."""
    harms = [stretch.harm for stretch in ranked]
    return next(n for n in range(1, len(harms) + 1) if math.hypot(*harms[n:]) <= 1)


class _Search:
    advance: Advance

    def __init__(
        self, conversion: Conversion, trials: Trials, scores: dict[Path, Scores], limits: Limits
    ) -> None:
        self.conversion, self.trials, self.limits, self.aim = conversion, trials, limits, limits
        # The file that last did worst comes first, since it is the likeliest to fail again.
        self.scores = dict(sorted(scores.items(), key=lambda item: -limits.excess(item[1])))
        whole = total(scores.values())
        # The default agreement is no reason to keep an op while it is comfortably met.
        is_met = limits.is_default and limits.without_handful().keeps_answers(whole)
        excess = 0 if is_met else limits.answer_excess(whole)
        worst = next(iter(self.scores))
        self.sensitivity = Sensitivity(conversion, trials, worst, limits.tolerance, excess)
        self.numbers = conversion.program.numbered()
        self.by_number = list(self.numbers)
        self.read_by = readers(conversion.program)
        self.verdicts: dict[tuple[Limits, tuple[int, ...]], bool] = {}
        self.nearest = (limits.excess(whole), conversion)

    def fewest(self, ranked: list[Stretch]) -> list[Stretch] | None:
        """The shortest start of `ranked` that serves.

        A pass costs a run on every file, so this begins where the harms predict, and moves away
        from there in growing steps.
        """
        failing, passing = 0, len(ranked)
        count, step = _predicted(ranked), 1
        while passing - failing > 1:
            if not failing < count < passing:
                count, step = (failing + passing) // 2, len(ranked)
            if not self._gains(self._keeping(ranked[:count])) or self._serves(ranked[:count]):
                passing, count = count, count - step
            else:
                failing, count = count, count + step
            step *= 2
        return ranked[:passing] if self._serves(ranked[:passing]) else None

    def pruned(self, kept: list[Stretch]) -> list[Stretch]:
        """Gives back the least harmful stretches or their halves, those with coverage first."""
        contractions = self.sensitivity.contractions
        untried = sorted(kept, key=lambda stretch: contractions(stretch) > 0)
        for _ in range(2 * _PRUNING_RUNS):
            if not untried:
                break
            stretch = untried.pop()
            rest = [other for other in kept if other is not stretch]
            if rest and self._serves(rest):
                kept = rest
            elif contractions(stretch) > 1:
                halves = sorted(self.sensitivity.halves(stretch), key=lambda half: -half.harm)
                kept = rest + halves
                untried += halves
        return kept

    def all_but_one(self, ranked: list[Stretch]) -> list[Stretch]:
        """The last resort, since the ranking is an estimate and its stretches may be long."""
        gains = self.sensitivity.contractions if self.conversion.gain()[0] else lambda stretch: 1
        for spared in [stretch for stretch in ranked[::-1] if gains(stretch)][:_PRUNING_RUNS]:
            kept = [stretch for stretch in ranked if stretch is not spared]
            while not self._serves(kept) and spared.stop - spared.start > 1:
                halves = self.sensitivity.halves(spared)
                spared, other = sorted(halves, key=lambda half: (not gains(half), half.harm))
                kept.append(other)
            if self._serves(kept):
                return kept
        raise UnreachableError(self.nearest[1])

    def _gains(self, conversion: Conversion) -> bool:
        return conversion.gain() == self.conversion.gain()

    def _serves(self, kept: list[Stretch]) -> bool:
        conversion = self._keeping(kept)
        key = (self.aim, lowered := tuple(conversion.lowered()))
        if self._gains(conversion) and key not in self.verdicts:
            found, failed = self.trials.bound(conversion, self.scores, self.aim.passes)
            self.verdicts[key] = failed is None
            if failed and found.error > self.aim.tolerance:
                self.scores = {failed: self.scores[failed]} | self.scores
            if (excess := self.limits.excess(found)) <= self.nearest[0]:
                self.nearest = (excess, conversion)
            verdict = "too much" if failed else "passes"
            self.advance(status=f"{len(lowered):,} ops lowered: {verdict}, error {found.error:.2g}")
        return self.verdicts.get(key, False)

    def _keeping(self, kept: list[Stretch]) -> Conversion:
        return self.conversion.keeping(self.regions(kept))

    def regions(self, kept: list[Stretch]) -> list[Region]:
        ops, contracts = self.sensitivity.ops, self.sensitivity.contracts
        in_order = sorted(kept, key=lambda stretch: stretch.start)
        own = {stretch: ops[stretch.start : stretch.stop] for stretch in in_order}
        free = {number for number, counts in zip(ops, contracts, strict=True) if not counts}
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

    def _reason(self, stretch: Stretch) -> str:
        if math.isinf(stretch.harm):
            effect = "breaks an output"
        elif self.sensitivity.weighs_answers:
            effect = f"does {stretch.harm:.0%} of the harm that is allowed"
        else:
            effect = f"adds an error of {stretch.harm * self.limits.tolerance:.1e}"
        return f"to meet {self.limits}: in {self.conversion.options.dtype}, this region {effect}"
