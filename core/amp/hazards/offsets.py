"""A small quantity added to a large one, as in box decoding: the sum has no bits left for it.

That is harmless where only the sum's relative error counts, as before a layer or in a softmax
mask. It is not where the large part is taken away again, or where the sum is the answer.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ...ir.dtypes import ROUNDING_ERROR
from ...ir.model import Op, Value
from ...ir.ports import category, has_trait
from ..magnitudes import scalar
from ..plan import Reason
from .forward_pass import INTEGERS, LONG, SUMS, Findings, ForwardPass, kinds
from .layers import is_layer

_LEAST_LARGE = 32
# (least size of the large part, least ratio to the small one). Any of these makes an offset.
_OFFSETS = ((0, 256), (_LEAST_LARGE, 16), (LONG, 4))
# From this ratio on, float32 loses the small part too.
_ABSORBS = 2**24
_RESCALES = frozenset({"cast", "divide", "floor_divide", "multiply", "remainder", "scale"})
_POSITIONS = kinds("anchor_generator arange argmax argmin argsort cumsum nonzero range_v2 topk")
_CENTRES = frozenset({"batch_norm", "group_norm", "instance_norm", "layer_norm", "std", "var"})


class _Sum(NamedTuple):
    op: Op
    large: float
    small: float
    # Whether the large part counts positions, and so is no mask.
    counts: bool
    # Whether a layer has mixed the sum since.
    is_mixed: bool = False
    is_negated: bool = False


def offsets(forward: ForwardPass) -> Findings:
    flow, finder = forward.flow, _Finder(forward)
    carried: dict[Value, _Sum] = {}
    needs: dict[Op, _Sum] = {}
    for op in forward.passes:
        if op not in finder.adding and carried.keys().isdisjoint(flow.sources[op]):
            continue
        sums = [carried[node] for node in flow.sources[op] if node in carried]
        has_both_signs = op.kind in SUMS and len({found.is_negated for found in sums}) > 1
        if has_both_signs or (op.kind == "subtract" and len(sums) > 1):
            needs[op] = sums[0]
            continue
        for found in (found for found in sums if not found.is_mixed):
            if _discerns(op, found) or finder.may_undo(op, found):
                needs[op] = found
        if (found_here := _handed_on(op, sums) or finder.sum_in(op)) is not None:
            carried.update(dict.fromkeys(flow.results[op], found_here))
    needed = [n for n in carried if n in forward.outputs and not carried[n].is_mixed]
    needed += [node for op in needs for node in flow.sources[op] if node in carried]
    path = [(op, found.op) for op, found in needs.items()]
    path += forward.back_from(((node, carried[node].op) for node in needed), carried)
    yield from _cancelled_constants(forward, finder)
    parts = [(node, cause) for op, cause in path for node in flow.sources[op]]
    for op, cause in (*path, *forward.back_from(parts, finder.coarse)):
        found = finder.sums[cause]
        text = (
            f"{cause.type} adds about {found.small:.3g} to as much as {found.large:.3g}, "
            f"and {forward.dtype} would round the smaller part"
        )
        yield op, Reason("offset", text, None if op is cause else cause)


def _cancelled_constants(forward: ForwardPass, finder: "_Finder") -> Findings:
    """`mask * 1e9 - 1e9` is 0 only if the product is not rounded on the way."""
    ends = []
    for op in finder.adding:
        constant = finder.constant_added(op)
        is_rounded = constant >= LONG and math.frexp(constant)[0] % ROUNDING_ERROR[forward.dtype]
        if is_rounded and [forward.sizes[node] for node in forward.data(op)] == [constant]:
            ends.append((forward.data(op)[0], op))
    for op, cause in (*((op, op) for _, op in ends), *forward.back_from(ends, finder.coarse)):
        text = f"{cause.type} cancels a constant that {forward.dtype} would round first"
        yield op, Reason("offset", text, None if op is cause else cause)


def _discerns(op: Op, found: _Sum) -> bool:
    """Whether the op's result turns on differences between the sum's elements."""
    if op.kind in ("softmax", "log_softmax"):
        return found.counts
    return op.kind in _CENTRES or has_trait(op, "discrete") or category(op) in ("fp32", None)


def _handed_on(op: Op, sums: list[_Sum]) -> _Sum | None:
    if not sums or op.kind in _CENTRES or op.kind == "log_softmax" or has_trait(op, "saturates"):
        return None
    found = min(sums, key=lambda found: found.is_mixed)
    if is_layer(op):
        # One matmul may turn centres and sizes into corners. Two are a network.
        return None if found.is_mixed or op.input("filter") else found._replace(is_mixed=True)
    if op.kind == "scale" and (scalar(op, "scale") or 0) < 0:
        return found._replace(is_negated=not found.is_negated)
    return found


class _Finder:
    def __init__(self, forward: ForwardPass) -> None:
        self.forward = forward
        self.sums: dict[Op, _Sum] = {}
        places = (v for op in forward.ops if op.kind in _POSITIONS for v in _places(op))
        self.counted = _multiples(places, forward)
        # A fed integer may be a class or just a mask, so it takes a factor to make it large.
        operands = (value for op in forward.ops if op.kind == "cast" for value in op.operands())
        whole = _multiples((v for v in operands if v.dtype in INTEGERS), forward)
        self.whole = self.counted | {n for n in whole if forward.sizes[n] >= _LEAST_LARGE}
        # What may be the large part: constants, whole numbers, and what constants have enlarged.
        sizes = forward.sizes
        enlarged = {node for node in forward.all_nodes if sizes[node] >= LONG}
        self.coarse = forward.constants | (forward.all_nodes & self.whole) | enlarged
        # The ops that may add such a part, with all that they add.
        sums = forward.of_kind(lambda op: op.kind in SUMS or op.kind == "scale" or is_layer(op))
        self.adding = {
            op: addends
            for op in sums
            if not self.coarse.isdisjoint(addends := _addends(op, forward)) or op.kind == "scale"
        }

    def sum_in(self, op: Op) -> _Sum | None:
        forward = self.forward
        if op not in self.adding:
            return None
        data = [node for node in forward.data(op) if node not in self.whole]
        if not data:
            return None
        smallest = min(data, key=forward.sizes.__getitem__)
        addends = [n for n in self.adding[op] if n is not smallest and n in self.coarse]
        small = forward.sizes[smallest] * forward.factor(op, smallest)
        large = max([_bias(op, forward), *map(self._size, addends)])
        is_offset = any(large >= size and large >= small * ratio for size, ratio in _OFFSETS)
        counts = not self.counted.isdisjoint(addends)
        if not (is_offset and small and (counts or large < small * _ABSORBS)):
            return None
        self.sums[op] = _Sum(op, large, small, counts)
        return self.sums[op]

    def may_undo(self, op: Op, found: _Sum) -> bool:
        """Whether the op adds or subtracts a constant as large as the one in the sum."""
        # A second mask on top of one that is fed undoes nothing.
        is_fixed = len(self.forward.data(found.op)) == 1 or op.kind == "subtract"
        return is_fixed and self.constant_added(op) >= found.large / 2

    def constant_added(self, op: Op) -> float:
        constants = filter(self.forward.is_constant, self.adding.get(op, ()))
        return max([_bias(op, self.forward), *map(self._size, constants)])

    def _size(self, node: Value) -> float:
        is_fixed = node in self.whole or self.forward.is_constant(node)
        return self.forward.face_value(node) if is_fixed else self.forward.sizes[node]


def _addends(op: Op, forward: ForwardPass) -> list[Value]:
    if op.kind in SUMS:
        return forward.flow.sources[op]
    return forward.nodes(op, "input" if op.kind == "addmm" else "bias") if is_layer(op) else []


def _bias(op: Op, forward: ForwardPass) -> float:
    if op.kind != "scale":
        return 0.0
    factor = 1 if op.attrs.get("bias_after_scale", True) else forward.sizes.constant(op, "scale")
    return (forward.sizes.constant(op, "bias") or 0.0) * (factor or 1)


def _places(op: Op) -> list[Value]:
    """A sort returns its values beside their places."""
    return [v for v in op.results() if not (v.is_float and op.kind in ("topk", "argsort"))]


def _multiples(numbers: Iterable[Value], forward: ForwardPass) -> set[Value]:
    """The numbers, and what is made of them by moving, multiplying and adding constants."""
    leader = forward.flow.groups.leader
    found = set(map(leader, numbers))
    for op in forward.ops if found else ():
        operands = [leader(v) for port in ("x", "y", "inputs") for v in op.inputs.get(port, ())]
        if op.kind in SUMS:
            follows = all(node in found or forward.is_constant(node) for node in operands)
        else:
            follows = op.kind in _RESCALES or (has_trait(op, "moves") and op.kind != "embedding")
        if follows and not found.isdisjoint(operands):
            found.update(leader(value) for value in op.results() if value.dtype != "bool")
    return found
