"""Finds the attentions in which the size of a padding mask cannot reach an output.

A smaller mask gives other shares only in a row that is masked throughout. Under a padding mask,
that is a sequence without any token. A model that multiplies its results by the same mask, as a
sentence embedder does to average its tokens, gives zeros for that sequence whatever the shares.
"""

import operator
from collections.abc import Collection
from typing import NamedTuple

from ..ir.dataflow import upstream
from ..ir.model import Op, Program, Value
from ..ir.ports import FILLS

_RESHAPES = ("assign", "cast", "expand", "expand_as", "reshape", "unsqueeze")
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
# A mask is made in a few steps, and a longer chain of ops is the model itself.
_MOST_STEPS = 8


class _Switched(NamedTuple):
    """A tensor that holds one number where a feed is 0, and another where it is 1."""

    # None for a constant.
    feed: Value | None
    off: float
    on: float


def softmaxes_of_padding(program: Program) -> set[Op]:
    """Those with a padding mask, if the outputs show nothing of a sequence that is all padding."""
    feeds = set(program.feeds())
    masked = {op: feed for op in program.body.ops if (feed := _padding_feed(op, feeds))}
    if len(used := set(masked.values())) != 1:
        return set()
    outputs = [value for _, value in program.fetches()]
    showing = upstream(outputs, lambda op: not _zeroes_padding(op, used))
    return masked.keys() - showing


def _padding_feed(op: Op, feeds: Collection[Value]) -> Value | None:
    """The feed that says which keys a softmax may attend to, for all heads and queries alike."""
    add = op.inputs["x"][0].producer if op.kind == "softmax" else None
    if not add or add.kind != "add" or op.attrs.get("axis", -1) not in (-1, 3):
        return None
    for mask in add.operands():
        if mask.shape and len(mask.shape) == 4 and mask.shape[1:3] == (1, 1):
            found = _switched(mask, feeds)
            if found and found.on == 0 > found.off:
                return found.feed
    return None


def _zeroes_padding(op: Op, feeds: Collection[Value]) -> bool:
    if op.kind != "multiply" or len({len(value.shape or ()) for value in op.operands()}) != 1:
        return False
    factors = (_switched(value, feeds) for value in op.operands())
    return any(factor and factor.feed and factor.off == 0 for factor in factors)


def _switched(value: Value, feeds: Collection[Value], steps: int = _MOST_STEPS) -> _Switched | None:
    if value in feeds:
        return _Switched(value, 0, 1)
    if not (steps and (op := value.producer)):
        return None

    def operand(name: str, default: float | None = None) -> _Switched | None:
        if given := op.input(name):
            return _switched(given, feeds, steps - 1)
        number = op.attrs.get(name, default)
        return _Switched(None, number, number) if isinstance(number, int | float) else None

    if op.kind in FILLS:
        return operand("value")
    if op.kind in _RESHAPES:
        return operand("x")
    if op.kind == "scale":
        x, factor, bias = operand("x"), operand("scale", 1), operand("bias", 0)
        if op.attrs.get("bias_after_scale", True):
            return _combined("add", _combined("multiply", x, factor), bias)
        return _combined("multiply", _combined("add", x, bias), factor)
    return _combined(op.kind, operand("x"), operand("y")) if op.kind in _ARITHMETIC else None


def _combined(kind: str, x: _Switched | None, y: _Switched | None) -> _Switched | None:
    if x is None or y is None or (x.feed and y.feed):
        return None
    apply = _ARITHMETIC[kind]
    return _Switched(x.feed or y.feed, apply(x.off, y.off), apply(x.on, y.on))
