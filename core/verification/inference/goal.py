"""What a conversion must meet: the gates of `verify`, and the aim of `convert --inputs`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from .agreement import Score, Scores
from .answers import MetricChoice, parse_metric

# These lie between what the two dtypes do to trained models. float16 changes under 1% of their
# answers, nearly all in near ties, and bfloat16 often 10%. docs/benchmarks.md has the figures.
DEFAULT_AGREEMENT = 0.99
HANDFUL = 3
# How often chance may fail a conversion that changes just the share of answers that is allowed.
_FALSE_ALARMS = 0.01
# A search stops at the first choice that passes, so other inputs need room: this share of the
# tolerance, and this many standard errors of the agreement.
_ERROR_MARGIN = 0.2
_STANDARD_ERRORS = 1.5


def metric_choices(given: str | Sequence[str]) -> tuple[MetricChoice, ...]:
    """Each is written [OUTPUT=]METRIC."""
    choices = []
    for item in given if isinstance(given, list | tuple) else [given]:
        output, _, text = str(item).rpartition("=")
        try:
            choices.append(MetricChoice(output or None, parse_metric(text)))
        except ValueError as remedy:
            raise InputError(f"{item!r} is not a valid metric.", str(remedy)) from None
    return tuple(choices)


def _binomial_bound(answers: int, rate: float, most: int) -> int:
    """The count of changes at this rate that chance seldom exceeds, or `most` if that is less."""
    chance = within = (1 - rate) ** answers
    for count in range(most):
        if within >= 1 - _FALSE_ALARMS or math.isclose(within, 1 - _FALSE_ALARMS):
            return count
        chance *= (answers - count) / (count + 1) * rate / (1 - rate)
        within += chance
    return most


@dataclass(frozen=True)
class Goal:
    """Each field is the flag of the same name. None stands for its default."""

    tolerance: float | None = None
    min_agreement: float | None = None
    metric: tuple[MetricChoice, ...] = ()

    def limits(self, default_tolerance: float) -> "Limits":
        tolerance = default_tolerance if self.tolerance is None else self.tolerance
        if self.min_agreement is None:
            return Limits(tolerance, DEFAULT_AGREEMENT, is_default=True, handful=HANDFUL)
        return Limits(tolerance, self.min_agreement)


@dataclass(frozen=True)
class Limits:
    """A goal with its defaults filled in, which judges scores."""

    tolerance: float
    min_agreement: float
    # An agreement that the user asks for counts every answer, and the default only clear changes.
    is_default: bool = False
    # The most answers that chance may change beyond the share that `min_agreement` allows.
    handful: int = 0

    def passes(self, scores: Scores) -> bool:
        return scores.error <= self.tolerance and self.keeps_answers(scores)

    def keeps_answers(self, scores: Scores) -> bool:
        return not any(map(self.changes_too_many, scores.outputs))

    def changes_too_many(self, score: Score) -> bool:
        changed = self.counted_changes(score)
        if changed <= self._by_chance(score.answers):
            return False
        return (score.answers - changed) / score.answers < self.min_agreement

    def _by_chance(self, answers: int) -> int:
        """How many of so many answers may change, whatever share that is."""
        if not self.handful:
            return 0
        rate = 1 - self.min_agreement
        return _binomial_bound(answers, rate, most=math.floor(rate * answers) + self.handful)

    def counted_changes(self, score: Score) -> float:
        if not self.is_default:
            return score.changed
        return score.changed - score.near_ties if score.has_decisions else 0

    def excess(self, scores: Scores) -> float:
        """How many times what is allowed these scores are, at their worst."""
        return max(scores.error / self.tolerance, self.answer_excess(scores))

    def answer_excess(self, scores: Scores) -> float:
        def excess(score: Score) -> float:
            allowed = max((1 - self.min_agreement) * score.answers, self._by_chance(score.answers))
            return self.counted_changes(score) / max(allowed, 0.5)

        return max(map(excess, scores.outputs)) if self.min_agreement else 0

    def without_handful(self) -> "Limits":
        return replace(self, handful=0)

    def with_margin(self, scores: Scores, for_error: bool) -> "Limits":
        """Stricter limits, for a search to aim at."""
        tolerance = self.tolerance * (1 - _ERROR_MARGIN) if for_error else self.tolerance
        if self.is_default or not self.min_agreement:
            return replace(self.without_handful(), tolerance=tolerance)
        allowed = 1 - self.min_agreement
        answers = min(score.answers or math.inf for score in scores.outputs)
        margin = min(_STANDARD_ERRORS * math.sqrt(allowed / answers), allowed / 2)
        return Limits(tolerance, self.min_agreement + margin)

    def __str__(self) -> str:
        agreement = f" and an agreement of {self.min_agreement:g}" if self.min_agreement else ""
        return f"a tolerance of {self.tolerance:g}{agreement}"
