"""The scores behind an output, for outputs that do not show them: indices, and saturated ones."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...data.feeds import Feeds
from ...execution.executor import ExecutorRunner, Variant
from ...execution.failures import REFUSALS
from ...formats.tensors import Array
from ...ir.model import Op, Program, Value
from ...ir.ports import compute_inputs
from .answers import barely_lost
from .measures import error
from .output_kinds import source_of
from .running import Model

_RANKING_KINDS = ("argmax", "argmin", "argsort", "topk")
_KEEPS_INDICES = ("assign", "cast", "flatten", "reshape", "squeeze", "unsqueeze")
# A score below this is a mask, which a conversion may have clamped.
_MASK = -5e3


class Ranking(NamedTuple):
    """The scores that an op ranked along `axis`, negated where it looks for the lowest."""

    scores: Array
    axis: int


class Rankings:
    """Reads them from the original. `load` is called only once some index has changed."""

    def __init__(self, program: Program, load: Callable[[], ExecutorRunner]) -> None:
        outputs = enumerate(program.fetches())
        self._ops = {place: op for place, (_, value) in outputs if (op := _ranking_op(value))}
        self._load = load

    @cached_property
    def _variant(self) -> Variant:
        return Variant(self._load())

    def of_changed(
        self, feeds: Feeds, got: Sequence[Array], expected: Sequence[Array]
    ) -> dict[int, Ranking]:
        """By the output's place."""
        if all(np.array_equal(got[place], expected[place]) for place in self._ops):
            return {}
        try:
            arrays = _fetched(
                self._variant, feeds, [op.inputs["x"][0] for op in self._ops.values()]
            )
        except REFUSALS:  # only the target's runtime runs it, so every change counts
            return {}
        pairs = zip(self._ops.items(), arrays, strict=True)
        return {place: _ranking(op, scores) for (place, op), scores in pairs}


def _ranking_op(output: Value) -> Op | None:
    """The op whose indices the output holds, in their order. None is found inside a loop."""
    value = output
    while (op := value.producer) and (op.kind in _KEEPS_INDICES or _scales_by_one(op)):
        value = op.inputs["x"][0]
    if op is None or op.kind not in _RANKING_KINDS or output.is_float or value.is_float:
        return None
    return op if op.inputs["x"][0].is_float and _setting(op, "axis", -1) is not None else None


def _scales_by_one(op: Op) -> bool:
    return op.kind == "scale" and _setting(op, "scale", 1) == 1 and _setting(op, "bias", 0) == 0


def _setting(op: Op, name: str, default: float) -> float | None:
    """An attribute, or the constant operand that stands for it. None if it is computed."""
    if operand := op.input(name):
        maker = operand.producer
        return float(maker.attrs["value"]) if maker and maker.kind == "full" else None
    return float(op.attrs.get(name, default))


def _ranking(op: Op, scores: Array) -> Ranking:
    if op.kind == "argmin" or not op.attrs.get("largest", op.attrs.get("descending", True)):
        scores = -scores
    if op.attrs.get("flatten"):
        return Ranking(scores.ravel(), 0)
    return Ranking(scores, int(_setting(op, "axis", -1) or 0))


def without_near_ties(got: Array, expected: Array, ranking: Ranking) -> Array:
    """`got`, with the expected index wherever the original barely preferred that."""
    scores, axis = ranking
    if got.shape != expected.shape or not (got.size and scores.ndim):
        return got
    shape = list(scores.shape)
    shape[axis] = -1
    have, want = (np.moveaxis(indices.reshape(shape), axis, -1) for indices in (got, expected))
    rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])
    with np.errstate(all="ignore"):
        is_tied = barely_lost(rows, want, have)
    return np.where(np.moveaxis(is_tied, -1, axis).reshape(got.shape), expected, got)


def hidden_errors(
    places: Sequence[int], original: tuple[Model, Feeds], converted: tuple[Model, Feeds]
) -> dict[int, float]:
    """For the outputs at `places`, the error in what their last op reads, if that is alike."""
    old, new = (model.program.fetches() for model, _ in (original, converted))
    behind: dict[int, tuple[Value, Value]] = {}
    for place in places:
        first, second = source_of(old[place][1]), source_of(new[place][1])
        if first and second and first.kind == second.kind:
            wanted, given = _scores_read(first), _scores_read(second)
            if wanted and given:
                behind[place] = wanted, given
    if not behind:
        return {}
    expected, got = (
        _fetched(Variant(model.in_executor), feeds, [pair[side] for pair in behind.values()])
        for side, (model, feeds) in enumerate((original, converted))
    )
    errors = {}
    for place, have, want in zip(behind, got, expected, strict=True):
        if have.shape == want.shape:
            # An infinity has a check of its own.
            counted = np.isfinite(have) & (want > _MASK)
            errors[place] = error(have[counted], want[counted])
    return errors


def _scores_read(op: Op) -> Value | None:
    if op.blocks:
        return None
    operand = op.input("scores") or next(iter(compute_inputs(op)), None)
    is_computed = operand and operand.producer and operand.is_float and operand.form == "dense"
    return operand if is_computed else None


def _fetched(variant: Variant, feeds: Feeds, values: Sequence[Value]) -> list[Array]:
    wanted = list(map(variant.value, values))
    found = {
        value: np.array(array) for value, array in variant.run(feeds, [*dict.fromkeys(wanted)])
    }
    return [found[value] for value in wanted]
