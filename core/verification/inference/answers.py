"""What counts as one answer in an output, and whether two runs give the same ones."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, did_you_mean
from ...formats.tensors import Array
from ...formats.user_functions import UserFunction
from .measures import is_integer

# Each metric with the default of its one setting.
_SETTINGS = {
    "argmax": -1,  # the axis
    "ctc": 0,  # the blank
    "order": -1,  # the axis
    "mask": 0.5,  # the threshold
    "boxes": 0.5,  # the least overlap
    "cosine": 0.999,  # the least cosine
    "value": 0.01,  # the largest relative difference
}
METRICS = tuple(_SETTINGS)
_ALIASES = dict.fromkeys(("top1", "top", "class", "token"), "argmax") | {
    "embedding": "cosine",
    "rank": "order",
}
_RUNNERS_UP = 3
# The original barely decides between two probabilities that are within this share of each other,
# or between two other scores that are closer than this share of the usual lead.
NEAR_TIE = 0.1
# Fewer rows than this show no usual lead. A near tie is then within this share of the row's scores.
_FEW_ROWS, _NEAR_IN_ROW = 8, 0.01
# In a ranking, a near tie is within this share of the usual distance between two scores.
_NEAR_IN_ORDER = 0.02
# So are probabilities whose odds are within this share, however alike all the others are.
_NEAR_ODDS = 0.01
_MOST_PAIRS, _LEAST_PAIRS_A_SCORE = 2**21, 8


class Tally(NamedTuple):
    same: float
    answers: int
    # Of the answers that changed, those that the original barely decided.
    near_ties: int = 0


@dataclass(frozen=True)
class Metric:
    name: str
    setting: float = 0
    function: UserFunction | None = None

    def __str__(self) -> str:
        is_plain = self.function or self.setting == _SETTINGS[self.name]
        return self.name if is_plain else f"{self.name}:{self.setting:g}"

    def fits(self, shape: tuple[int, ...], is_float: bool) -> bool:
        rank = len(shape)
        return {
            "argmax": not is_float or -rank <= self.setting < rank,
            "ctc": 1 < rank <= 3 if is_float else 0 < rank <= 3,
            "order": is_float and -rank <= self.setting < rank,
            "boxes": is_float and rank >= 2 and shape[-1] >= 4,
            "cosine": is_float and rank >= 1,
        }.get(self.name, True)

    def count(self, got: Array, expected: Array) -> Tally:
        """Not for boxes, which `boxes.Matching` counts."""
        if self.function:
            return Tally(*_count_with(self.function, got, expected))
        if not expected.size:
            return Tally(0, int(got.size > 0))
        count = _COUNTERS[self.name]
        with np.errstate(all="ignore"):
            if got.shape != expected.shape:
                return Tally(0, max(count(expected, expected, self.setting).answers, 1))
            return count(got, expected, self.setting)

    def drift(self, got: Array, expected: Array) -> Array | None:
        """How far the runners-up have moved against the top class, where that is the answer.

        It is a steadier guide than the few answers that change, and ignores a shift of all logits.
        """
        if self.name not in ("argmax", "ctc") or is_integer(expected) or not expected.size:
            return None
        axis = int(self.setting) if self.name == "argmax" else -1
        have, want = _rows(got, axis), _rows(expected, axis)
        count = min(_RUNNERS_UP + 1, want.shape[1])
        leaders = np.argpartition(want, range(-count, 0))[:, -count:]
        moved = np.take_along_axis(have, leaders, 1) - np.take_along_axis(want, leaders, 1)
        return np.nan_to_num(np.ravel(moved[:, :-1] - moved[:, -1:]), posinf=0, neginf=0)


class MetricChoice(NamedTuple):
    """`output` is a name or a position, or None for all."""

    output: str | None
    metric: Metric


def metric_named(name: str, setting: float | None = None) -> Metric:
    return Metric(name, _SETTINGS[name] if setting is None else setting)


def parse_metric(text: str) -> Metric:
    """Reads NAME, NAME:SETTING or file.py:function. Raises ValueError with the remedy."""
    if function := UserFunction.parse(text):
        return Metric(text, function=function)
    word, _, setting = text.strip().lower().partition(":")
    name = _ALIASES.get(word, word)
    if name not in _SETTINGS:
        names = ", ".join(METRICS)
        raise ValueError(f"{did_you_mean(word, METRICS)}Use one of {names}, or file.py:function.")
    default = _SETTINGS[name]
    try:
        number = type(default)(setting or default)
    except ValueError:
        number = math.nan
    if not abs(number) < 2**31 or (name in ("boxes", "cosine") and not 0 < number <= 1):
        raise ValueError(f"Write it as {name}, or with a setting such as {name}:{default}.")
    return Metric(name, number)


def _rows(array: Array, axis: int = -1) -> Array:
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _top(array: Array) -> Array:
    """-1 where a NaN leaves no top class."""
    if is_integer(array):
        return array
    top = array.argmax(-1)  # which is the first NaN, if there is one
    return np.where(np.isnan(np.take_along_axis(array, top[..., None], -1)[..., 0]), -1, top)


def _tally(is_same: Array, is_near_tie: Array | bool = False) -> Tally:
    near_ties = np.count_nonzero(~is_same & is_near_tie)
    return Tally(int(np.count_nonzero(is_same)), is_same.size, int(near_ties))


def are_probabilities(array: Array) -> bool:
    return bool(array.size) and not ((array < 0) | (array > 1)).any()


def barely_lost(scores: Array, wanted: Array, chosen: Array) -> Array:
    """Whether each `chosen` class was a near tie with the `wanted` one.

    Both have one class for each row of `scores`, or several, as a top-k gives.
    """
    differs = (chosen != wanted) & (np.minimum(chosen, wanted) >= 0) & (chosen < scores.shape[1])
    if not differs.any():
        return np.asarray(differs)
    best, other = (
        np.take_along_axis(scores, np.where(differs, classes, 0).reshape(len(scores), -1), 1)
        for classes in (wanted, chosen)
    )
    is_shared_out = are_probabilities(scores) and np.allclose(scores.sum(1), 1, atol=1e-2)
    near = NEAR_TIE * best if is_shared_out else _near_leads(scores)
    return np.asarray(differs & (np.abs(best - other) <= near).reshape(differs.shape))


def _near_leads(scores: Array) -> Array:
    """For each row, as a column, the largest lead that is still a near tie."""
    second, best = np.partition(scores, -2)[:, -2:].T
    near = np.full(len(scores), NEAR_TIE * np.nanmedian(best - second))
    if len(scores) < _FEW_ROWS:
        size = np.abs(best)
        if scores.shape[1] > 2:
            # Logits may share a large offset, and the lowest of them may be masks.
            size = np.minimum(size, best - np.quantile(scores, 0.25, axis=1, method="lower"))
        near = np.maximum(near, _NEAR_IN_ROW * size)
    return near[:, None]


def _count_classes(got: Array, expected: Array, axis: float) -> Tally:
    if is_integer(expected):
        return _tally(got == expected)
    scores = _rows(expected, int(axis))
    have, want = _top(_rows(got, int(axis))), _top(scores)
    return _tally((have == want)[want >= 0], barely_lost(scores, want, have)[want >= 0])


def _count_lines(got: Array, expected: Array, blank: float) -> Tally:
    blank = blank if is_integer(expected) else blank % expected.shape[-1]
    have, want = _top(got), _top(expected)

    def lines(steps: Array) -> list[list[int]]:
        rows = _rows(steps).tolist()
        return [[token for token, _ in groupby(row) if token != blank] for row in rows]

    def reads_the_same(steps: Array) -> Array:
        return np.array([a == b for a, b in zip(lines(steps), lines(want), strict=True)])

    if is_integer(expected):
        return _tally(reads_the_same(have))
    is_close = barely_lost(_rows(expected), want.ravel(), have.ravel()).reshape(want.shape)
    return _tally(reads_the_same(have), reads_the_same(np.where(is_close, want, have)))


def _count_pairs(got: Array, expected: Array, axis: float) -> Tally:
    """The pairs of scores that the original tells apart. A new tie is a changed answer."""
    if axis == -1:
        axis = _last_long_axis(expected)
    have, want = (_rows(array, int(axis)).astype(np.float64) for array in (got, expected))
    # Probabilities crowd at 0 and 1, where a tiny difference is a clear one.
    is_share = are_probabilities(want)
    spaced = np.log(want / (1 - want)).clip(-100, 100) if is_share else want
    length = want.shape[1]
    count = min(length - 1, max(_MOST_PAIRS // want.size, _LEAST_PAIRS_A_SCORE))
    kept, gaps = [], []
    # A long list has too many pairs, so only those at some evenly spread distances are taken.
    for apart in np.linspace(1, length - 1, count).round().astype(int):
        before, after = (scores[:, apart:] - scores[:, :-apart] for scores in (want, have))
        is_ordered = np.isfinite(before) & (before != 0)
        kept.append((np.sign(before) == np.sign(after))[is_ordered])
        gaps.append(np.abs(spaced[:, apart:] - spaced[:, :-apart])[is_ordered])
    if not sum(map(len, kept)):
        return Tally(0, 0)
    distances = np.concatenate(gaps)
    near = max(_NEAR_IN_ORDER * float(np.median(distances)), _NEAR_ODDS if is_share else 0)
    return _tally(np.concatenate(kept), distances <= near)


def _count_sides(got: Array, expected: Array, threshold: float) -> Tally:
    have, want = got > threshold, expected > threshold
    counted = ~np.isnan(expected)
    if expected.ndim > 2:
        # A page is mostly background, which would hide the loss of all its text.
        counted &= have | want | np.isnan(got)
    is_same = np.asarray((have == want) & ~np.isnan(got))
    is_near = np.asarray(np.abs(expected - threshold) <= NEAR_TIE / 2 * abs(threshold))
    return _tally(is_same[counted], is_near[counted])


def _count_directions(got: Array, expected: Array, least: float) -> Tally:
    axis = _last_long_axis(expected)
    have, want = (_rows(array, axis).astype(np.float64) for array in (got, expected))
    cosines = (have * want).sum(1) / np.linalg.norm(have, axis=1) / np.linalg.norm(want, axis=1)
    return _tally(np.asarray((cosines >= least) | (have == want).all(1))[np.isfinite(want).all(1)])


def _count_values(got: Array, expected: Array, within: float) -> Tally:
    if is_integer(expected):
        return _tally(np.ravel(got == expected))
    have, want = (array[np.isfinite(expected)] for array in (got, expected))
    typical = np.linalg.norm(want) / math.sqrt(want.size or 1)
    return _tally(np.abs(have - want) <= within * np.maximum(np.abs(want), typical))


def _last_long_axis(array: Array) -> int:
    return max((axis for axis, size in enumerate(array.shape) if size > 1), default=-1)


_COUNTERS: dict[str, Callable[[Array, Array, float], Tally]] = {
    "argmax": _count_classes,
    "ctc": _count_lines,
    "order": _count_pairs,
    "mask": _count_sides,
    "cosine": _count_directions,
    "value": _count_values,
}


@cache
def _loaded(function: UserFunction) -> Callable[..., Any]:
    return function.load()


def _count_with(function: UserFunction, got: Array, expected: Array) -> tuple[float, int]:
    """It takes one output and gives its answers, or takes both and says how far they agree."""
    call = _loaded(function)
    with function.blamed():
        parameters = inspect.signature(call).parameters.values()
        if sum(parameter.default is parameter.empty for parameter in parameters) == 1:
            want, have = (_listed(call(array.copy())) for array in (expected, got))
            return sum(map(np.array_equal, have, want)), max(len(have), len(want))
        shares = np.asarray(returned := call(expected.copy(), got.copy()))
    if shares.dtype.kind not in "biuf" or not ((shares >= 0) & (shares <= 1)).all():
        raise InputError(
            f"{function} returned {returned!r:.60}.",
            "Return a share from 0 to 1, or True or False for each answer.",
        )
    return float(shares.sum()), shares.size


def _listed(answers: Any) -> list[Any]:
    is_many = isinstance(answers, list | tuple) or np.ndim(answers) > 0
    return list(answers) if is_many else [answers]
