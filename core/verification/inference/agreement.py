"""Scores a run's outputs against the original's: their error, and their agreement."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from ...formats.tensors import Array
from ...ir.model import Program
from .answers import MetricChoice, Tally
from .boxes import Matching, Pair, same_order
from .inner_scores import Ranking, without_near_ties
from .measures import deviation, error, flaw, sample
from .output_kinds import chosen_metrics, outputs_of

_DEVIATION_SAMPLE = 2**18
# A map of probabilities is taken to be as large as if one pixel in a million were set. In an empty
# one, as for a blank page, it makes no difference whether a pixel is 1e-7 or 2e-7.
_MAP_FLOOR = 1e-3


@dataclass(frozen=True)
class Score:
    """One output on one file or more: its worst error, and all its answers."""

    error: float = 0.0
    # What was wrong with it at any tolerance.
    flaw: str | None = None
    same: float = 0
    answers: int = 0
    # Of the answers that changed, those that the original barely decided.
    near_ties: int = 0
    # False for floats that count only as close or not, which is the tolerance's question.
    has_decisions: bool = True

    def __add__(self, other: "Score") -> "Score":
        return Score(
            max(self.error, other.error),
            self.flaw or other.flaw,
            self.same + other.same,
            self.answers + other.answers,
            self.near_ties + other.near_ties,
            self.has_decisions and other.has_decisions,
        )

    @property
    def changed(self) -> float:
        return self.answers - self.same

    @property
    def agreement(self) -> float:
        return self.same / self.answers if self.answers else 1.0


@dataclass(frozen=True)
class Scores:
    """A model is as good as its worst output."""

    outputs: tuple[Score, ...]

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(tuple(map(add, self.outputs, other.outputs)))

    @property
    def error(self) -> float:
        return max((score.error for score in self.outputs), default=0.0)

    @property
    def agreement(self) -> float:
        return min((score.agreement for score in self.outputs), default=1.0)

    def only_answers(self) -> "Scores":
        """Without the errors, but for an output that is broken."""
        return Scores(tuple(s if s.flaw else replace(s, error=0) for s in self.outputs))

    def flawless(self) -> "Scores":
        """As many answers, with none changed and no error."""
        return Scores(tuple(Score(same=s.answers, answers=s.answers) for s in self.outputs))


def total(scores: Iterable[Scores]) -> Scores:
    return reduce(add, scores)


class OutputScorer:
    """`first` is the original's outputs on any one file."""

    def __init__(
        self, program: Program, first: Sequence[Array], choices: Sequence[MetricChoice]
    ) -> None:
        first = list(map(widened, first))
        self.outputs = outputs_of(program, first)
        self.metrics = chosen_metrics(self.outputs, first, choices)
        # Detections have no order, whatever the user counts as an answer.
        inferred = chosen_metrics(self.outputs, first, ())
        self._overlaps = {
            place: metric.setting
            for metrics in (inferred, self.metrics)
            for place, metric in enumerate(metrics)
            if metric.name == "boxes"
        }
        self._floors = [
            _MAP_FLOOR if metric.name == "mask" and len(output.shape) > 3 else 0
            for output, metric in zip(self.outputs, inferred, strict=True)
        ]
        self._has_decisions = [
            metric.name != "value" or not output.is_float
            for output, metric in zip(self.outputs, self.metrics, strict=True)
        ]
        self._companions = [
            place
            for place, output in enumerate(self.outputs)
            if (output.follows_nms or output.follows_topk) and place not in self._overlaps
        ]

    def score(
        self,
        got: Sequence[Array],
        expected: Sequence[Array],
        rankings: Mapping[int, Ranking] | None = None,
    ) -> Scores:
        """`rankings` has the original's, by place, for the outputs that are indices."""
        given = _paired(got, expected)
        pairs, matchings = self._aligned(given)
        scores = []
        for place, (metric, pair) in enumerate(zip(self.metrics, pairs, strict=True)):
            if metric.name == "boxes":
                tally: Tally = matchings[place].count()
            else:
                tally = metric.count(*(given[place] if metric.function else pair))
            if rankings and place in rankings and not metric.function:
                pair = without_near_ties(*pair, rankings[place]), pair[1]
                tally = tally._replace(near_ties=round(metric.count(*pair).same - tally.same))
            found = error(*pair, self._floors[place])
            fault = flaw(*pair) if math.isinf(found) else None
            scores.append(Score(found, fault, *tally, self._has_decisions[place]))
        return Scores(tuple(scores))

    def deviations(self, got: Sequence[Array], expected: Sequence[Array]) -> Pair | None:
        """Vectors of a fixed length that grow with the error, and with the change in the answers.

        The first one's norm is about the error. None where that is infinite.
        """
        errors, drifts = [], []
        pairs, _ = self._aligned(_paired(got, expected))
        for metric, pair, floor in zip(self.metrics, pairs, self._floors, strict=True):
            if flaw(*pair):
                return None
            errors.append(deviation(*pair, _DEVIATION_SAMPLE, floor))
            if not np.isfinite(errors[-1]).all():
                return None
            drift = metric.drift(*pair)
            drifts.append(errors[-1] if drift is None else _shortened(drift))
        return np.concatenate(errors), np.concatenate(drifts)

    def _aligned(self, given: list[Pair]) -> tuple[list[Pair], dict[int, Matching]]:
        pairs, others = list(given), [given[place] for place in self._companions]
        matchings = {n: Matching(given[n], others, least) for n, least in self._overlaps.items()}
        for place, matching in matchings.items():
            pairs[place] = matching.boxes()
        for place, (got, expected) in zip(self._companions, others, strict=True):
            if matchings:
                pairs[place] = next(iter(matchings.values())).other((got, expected))
            elif self.outputs[place].kind == "nms":
                pairs[place] = same_order(got, expected), expected
        return pairs, matchings


def widened(array: Array) -> Array:
    """NumPy computes little in bfloat16, and overflows in float16."""
    is_low = array.dtype.kind in "fV" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_low else array


def _paired(got: Sequence[Array], expected: Sequence[Array]) -> list[Pair]:
    return list(zip(map(widened, got), map(widened, expected), strict=True))


def _shortened(vector: Array) -> Array:
    part = sample(vector, _DEVIATION_SAMPLE)
    return part * math.sqrt(vector.size / max(part.size, 1))
