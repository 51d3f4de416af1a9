"""What counts as one answer in an output, and whether two runs give the same ones."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from ...errors import InputError, did_you_mean
from ...formats.tensors import Array
from ...formats.user_functions import UserFunction
from .measures import is_integer

# Each metric with the default of its one setting.
_SETTINGS = {
    "argmax": -1,  # the axis
    "ctc": 0,  # the blank
    "mask": 0.5,  # the threshold
    "boxes": 0.5,  # the least overlap
    "cosine": 0.999,  # the least cosine
    "value": 0.01,  # the largest relative difference
}
METRICS = tuple(_SETTINGS)
_ALIASES = dict.fromkeys(("top1", "top", "class", "token"), "argmax") | {"embedding": "cosine"}
_RUNNERS_UP = 3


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
            "ctc": is_float < rank <= 3,
            "boxes": is_float and rank >= 2 and shape[-1] >= 4,
            "cosine": is_float and rank >= 1,
        }.get(self.name, True)

    def count(self, got: Array, expected: Array) -> tuple[float, int]:
        """How many answers are the same, and how many there are. Boxes are matched apart."""
        if self.function:
            return _count_with(self.function, got, expected)
        if not expected.size:
            return 0, int(got.size > 0)
        with np.errstate(all="ignore"):
            if got.shape != expected.shape:
                return 0, max(_SAME[self.name](expected, expected, self.setting).size, 1)
            same = _SAME[self.name](got, expected, self.setting)
        return int(np.count_nonzero(same)), same.size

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


def _top(array: Array, axis: int = -1) -> Array:
    """-1 where a NaN leaves no top class."""
    if is_integer(array):
        return array
    return np.where(np.isnan(array).any(axis), -1, array.argmax(axis))


def _same_top(got: Array, expected: Array, axis: float) -> Array:
    have, want = _top(got, int(axis)), _top(expected, int(axis))
    return np.asarray(have == want)[is_integer(expected) | (want >= 0)].ravel()


def _same_string(got: Array, expected: Array, blank: float) -> Array:
    blank = blank if is_integer(expected) else blank % expected.shape[-1]

    def strings(array: Array) -> list[list[int]]:
        steps = _rows(_top(array)).tolist()
        return [[token for token, _ in groupby(row) if token != blank] for row in steps]

    return np.array([a == b for a, b in zip(strings(got), strings(expected), strict=True)])


def _same_side(got: Array, expected: Array, threshold: float) -> Array:
    have, want = got > threshold, expected > threshold
    # A page is mostly background, which would hide the loss of all its text.
    counted = have | want | np.isnan(got) if expected.ndim > 2 else True
    return np.asarray((have == want) & ~np.isnan(got))[counted & ~np.isnan(expected)].ravel()


def _same_direction(got: Array, expected: Array, least: float) -> Array:
    axis = max((n for n, size in enumerate(expected.shape) if size > 1), default=-1)
    have, want = (_rows(array, axis).astype(np.float64) for array in (got, expected))
    cosines = (have * want).sum(1) / np.linalg.norm(have, axis=1) / np.linalg.norm(want, axis=1)
    return np.asarray((cosines >= least) | (have == want).all(1))[np.isfinite(want).all(1)]


def _same_value(got: Array, expected: Array, within: float) -> Array:
    if is_integer(expected):
        return np.ravel(got == expected)
    have, want = (array[np.isfinite(expected)] for array in (got, expected))
    typical = np.linalg.norm(want) / math.sqrt(want.size or 1)
    return np.asarray(np.abs(have - want) <= within * np.maximum(np.abs(want), typical))


_SAME: dict[str, Callable[[Array, Array, float], Array]] = {
    "argmax": _same_top,
    "ctc": _same_string,
    "mask": _same_side,
    "cosine": _same_direction,
    "value": _same_value,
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
