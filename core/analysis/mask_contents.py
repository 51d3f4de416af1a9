"""The few numbers that a mask can hold, as the program has them and once they are clamped."""

import math
import operator
from collections.abc import Callable
from itertools import product

from msgspec import Struct

from ..ir.model import Op, Value

# Where a constant is written: an op's attributes, or a stored tensor.
Site = Op | Value
# A number that a tensor can hold: as the program has it, and once it is clamped.
_Pair = tuple[float, float]

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda x, y: x / y if y else math.nan,
    "maximum": max,
    "minimum": min,
}
# A score this far below the others has no share in float32.
MASKED = -1000


class Content(Struct, frozen=True):
    pairs: frozenset[_Pair]
    # Whether arbitrary data is added to those numbers.
    has_scores: bool = False
    # The constants that are clamped in it.
    sites: frozenset[Site] = frozenset()


SCORES = Content(frozenset({(0.0, 0.0)}), has_scores=True)
ZERO = Content(frozenset({(0.0, 0.0)}))
SWITCH = Content(frozenset({(0.0, 0.0), (1.0, 1.0)}))


def union(parts: list[Content]) -> Content:
    sites = frozenset(site for part in parts for site in part.sites)
    has_scores = any(part.has_scores for part in parts)
    if not parts or (has_scores and not sites):
        return SCORES
    return Content(frozenset(pair for part in parts for pair in part.pairs), has_scores, sites)


def combined(kind: str, x: Content | None, y: Content | None) -> Content | None:
    """None where a clamped number would act on the scores other than by being added to them."""
    if x is None or y is None or kind not in _ARITHMETIC:
        return None
    sites = x.sites | y.sites
    if kind in ("add", "subtract") and sites:
        x, y = (part if part.sites or len(part.pairs) == 1 else SCORES for part in (x, y))
    has_scores = x.has_scores or y.has_scores
    if has_scores and not sites:
        return SCORES if kind in ("add", "subtract", "multiply") else None
    if has_scores and kind not in ("add", "subtract"):
        other = y if x.has_scores else x
        is_floor = kind == "maximum" and all(new <= MASKED for _, new in other.pairs)
        is_factor = not other.sites and (kind == "multiply" or (kind == "divide" and other is y))
        if other.has_scores or not (is_floor or is_factor):
            return None
    apply = _ARITHMETIC[kind]
    pairs = frozenset((apply(a, c), apply(b, d)) for (a, b), (c, d) in product(x.pairs, y.pairs))
    return Content(pairs, has_scores, sites)
