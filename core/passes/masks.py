"""Replaces each huge softmax mask with one that the dtype holds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..amp.hazards.forward_pass import largest_safe
from ..analysis.masks import Clamp, find_masks, masked_ops
from ..analysis.padding import softmaxes_of_padding
from ..formats.tensors import Record
from ..ir.dtypes import BF16, FP16
from ..ir.model import Op, Program
from ..ops import spec

# Each is exact in its dtype, so that `mask * size - size` is 0. Three of them can be added and
# stay finite, so that a row that is masked throughout gives no NaN.
_SIZES = {FP16: 1e4, BF16: 2.0**100}


class Clamped(NamedTuple):
    """A constant in the op of this number and type or, without a number, in this weight."""

    op: int | None
    name: str
    before: float
    after: float


def _clamp_for(dtype: str) -> Clamp:
    return Clamp(dtype, largest_safe(dtype), _SIZES[dtype])


def harmlessly_clamped(
    program: Program, records: Mapping[str, Record], peaks: Mapping[str, float], dtype: str
) -> set[Op]:
    """The softmaxes whose masks `clamp_masks` would replace. None if an output could show it."""
    if not (harmless := softmaxes_of_padding(program)):
        return set()
    masked = masked_ops(program, records, peaks, _clamp_for(dtype))
    return masked if masked <= harmless else set()


def clamp_masks(
    program: Program, records: dict[str, Record], peaks: Mapping[str, float], dtype: str
) -> list[Clamped]:
    """Rewrites `program` in place, and replaces the `records` of stored masks."""
    clamp = _clamp_for(dtype)
    numbers, clamped = program.numbered(), list[Clamped]()
    for site in find_masks(program, records, peaks, clamp):
        if isinstance(site, Op):
            before = _clamp_attributes(site, clamp)
            op, name = numbers[site], site.type
        else:
            array = records[site.name].read()
            is_huge = np.isfinite(array) & (abs(array) > clamp.limit)
            before, op, name = float(max(array[is_huge], key=abs)), None, site.name
            array[is_huge] = np.copysign(clamp.size, array[is_huge])
            records[name] = records[name].holding(array)
        clamped.append(Clamped(op, name, before, clamp(before)))
    return clamped


def _clamp_attributes(op: Op, clamp: Clamp) -> float:
    """Returns the lowest of the numbers that it replaced."""
    known, replaced = spec(op.kind), list[float]()
    for name in known.constants if known else ():
        given = op.attrs.get(name)
        listed = given if isinstance(given, tuple) else (given,)
        if huge := [n for n in listed if isinstance(n, int | float) and abs(clamp(n)) < abs(n)]:
            replaced += huge
            op.attrs[name] = tuple(map(clamp, listed)) if given is listed else clamp(huge[0])
    return float(min(replaced))
