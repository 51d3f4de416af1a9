"""Chooses low or fp32 for the ops that no rule has kept, from their neighbours."""

from collections.abc import Mapping
from functools import cache
from typing import Final, Literal

from msgspec import Struct, field

from ..ir.model import Op, Value
from ..ir.ports import CARRIERS, category, has_trait
from .flow import Flow
from .plan import Reason
from .policy import Setting

# Loops and branches settle in a few turns. The result is well typed even where they do not.
_MOST_TURNS = 8


# Weights and constants are free: they take the precision that their readers want.
Precision = Literal[0, 1, 2]
_FREE: Final = 0
_LOW: Final = 1
_HIGH: Final = 2


class Assignment(Struct):
    """Each op's precision, while it is being decided."""

    flow: Flow
    dtype: str
    settings: Mapping[Op, Setting]
    # Why each fp32 op is one. An op that is not here, after propagation, is low.
    kept: dict[Op, Reason]
    # Nodes that must be stored as they are.
    fixed: set[Value]
    low: dict[Op, Reason] = field(default_factory=dict)
    free: set[Op] = field(default_factory=set)

    def is_white(self, op: Op) -> bool:
        """Whether the op is lowered whatever its neighbours do."""
        setting = self.settings[op]
        return setting.listed == "white" or category(op) == "white" or setting.fused is not None

    def keep(self, op: Op, reason: Reason) -> None:
        self.low.pop(op, None)
        self.kept.setdefault(op, reason)

    def can_change(self, node: Value) -> bool:
        return node not in self.fixed and node not in self.flow.written_as_is

    def is_wanted_as_is(self, node: Value) -> bool:
        return node in self.flow.wanted_as_is or node in self.flow.cast_from

    def is_stored_low(self, node: Value) -> bool:
        if not self.can_change(node):
            return False
        if writers := self.flow.writers.get(node):
            return all(map(self.low.__contains__, writers))
        readers = self.flow.readers.get(node, ())
        return (
            bool(readers)
            and all(map(self.low.__contains__, readers))
            and not self.is_wanted_as_is(node)
        )


def propagate(assignment: Assignment, high_inputs: set[Value]) -> None:
    flow, shared = assignment.flow, assignment.flow.groups.shared
    high = high_inputs | flow.written_as_is | (assignment.fixed & shared)
    precisions: dict[Value, Precision] = dict.fromkeys(high, _HIGH)
    chosen: dict[Op, tuple[Precision, Reason | None]] = {}
    for _turn in range(_MOST_TURNS if flow.has_cycles else 1):
        before = dict(precisions)
        for op in flow.ops:
            precision, _ = chosen[op] = _choose(op, assignment, precisions)
            for node in flow.outputs[op]:
                if node not in shared or precision >= precisions.get(node, _FREE):
                    precisions[node] = precision
        if precisions == before:
            break
    for op, (precision, reason) in chosen.items():
        if reason is not None:
            (assignment.low if precision == _LOW else assignment.kept)[op] = reason
    for op in reversed(flow.ops):
        if chosen[op][0] == _FREE:
            follow_readers(op, assignment, precisions)
    bind(assignment)


def _choose(
    op: Op, assignment: Assignment, precisions: dict[Value, Precision]
) -> tuple[Precision, Reason | None]:
    flow, setting = assignment.flow, assignment.settings[op]
    if op in assignment.kept:
        return _HIGH, assignment.kept[op]
    if op in flow.bound and _HIGH in map(precisions.get, flow.bound[op]):
        return _HIGH, _SHARED
    if setting.fused and category(op) != "white":
        return _LOW, Reason("fused", f"the runtime fuses it into {setting.fused}")
    if assignment.is_white(op):
        return _LOW, _white_listed(op.type, bool(setting.listed), setting.why_listed)
    sources = flow.sources[op]
    read = list(map(precisions.get, sources))
    high, has_low = read.count(_HIGH), _LOW in read
    if not high and not has_low:
        return _FREE, None
    if has_low and not (high and setting.promote):
        return _LOW, _follows(assignment.dtype)
    # Rearranging in fp32 is exact, and leaves the cast to an op that gains from it.
    merely_moves = op.kind in CARRIERS or op.kind == "cast" or has_trait(op, "moves")
    gains = not merely_moves or len(flow.outputs[op]) > high
    if setting.level == "O2" and not setting.promote and gains:
        return _LOW, Reason("level", "O2 lowers every op that has a kernel")
    return _HIGH, reads_fp32(sources[read.index(_HIGH)])


@cache
def _white_listed(op_type: str, is_users: bool, why: str | None) -> Reason:
    whose = "your" if is_users else "the"
    return Reason("white-list", why or f"{op_type} is on {whose} white list")


@cache
def _follows(dtype: str) -> Reason:
    """One object for most of a program's ops."""
    return Reason("follows", f"it reads a {dtype} tensor")


def reads_fp32(node: Value) -> Reason:
    return Reason("fp32-input", f"it reads {node.name}, which is float32", node.producer)


def read_in_fp32(op: Op, assignment: Assignment) -> Reason:
    flow = assignment.flow
    readers = (reader for node in flow.outputs[op] for reader in flow.readers.get(node, ()))
    cause = next((r for r in readers if r is not op and r not in assignment.low), None)
    return Reason("fp32-reader", "its result is wanted in float32", cause)


def follow_readers(op: Op, assignment: Assignment, precisions: Mapping[Value, Precision]) -> None:
    """Lowers an op on weights and constants if all that reads its results is low."""
    flow, wishes = assignment.flow, []
    for node in flow.outputs[op]:
        readers = [reader for reader in flow.readers.get(node, ()) if reader is not op]
        if not assignment.can_change(node):
            wishes.append(False)
        elif flow.groups.is_shared(node) and precisions.get(node, _FREE) != _FREE:
            wishes.append(precisions[node] == _LOW)
        elif readers or assignment.is_wanted_as_is(node):
            wishes.append(
                not assignment.is_wanted_as_is(node) and all(r in assignment.low for r in readers)
            )
    if wishes and all(wishes):
        assignment.free.add(op)
        assignment.low[op] = Reason("follows", f"only {assignment.dtype} ops read its result")
    elif not flow.inputs[op] and not any(flow.readers.get(node) for node in flow.outputs[op]):
        assignment.keep(op, Reason("operand", "it is a constant that its readers take as it is"))
    else:
        assignment.keep(op, read_in_fp32(op, assignment))


_SHARED = Reason("shared-storage", "it updates or hands on a tensor that is stored in float32")


def bind(assignment: Assignment) -> None:
    """An op that works on a tensor in place cannot be given a cast copy of it."""
    flow = assignment.flow
    bound: dict[Value, list[Op]] = {}
    for op, nodes in flow.bound.items():
        for node in nodes:
            bound.setdefault(node, []).append(op)
    pending = list(bound)
    while pending:
        node = pending.pop()
        if node in bound and not assignment.is_stored_low(node):
            for op in bound.pop(node):
                assignment.keep(op, _SHARED)
                pending.extend(flow.outputs[op])
