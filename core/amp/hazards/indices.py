"""Positions and sizes are whole numbers that low precision cannot count to."""

from collections.abc import Iterator

from ...ir.model import Op, Value
from ...ir.ports import category, has_trait, role
from ..plan import Reason
from .forward_pass import INTEGERS, Findings, ForwardPass


def index_arithmetic(forward: ForwardPass) -> Findings:
    if not forward.has("arange", "range_v2", "cast"):
        return
    flow, counted = forward.flow, set[Value]()
    reason = Reason("index-arithmetic", "it computes with positions or sizes, which must be exact")
    for op in flow.ops:
        sources = flow.sources[op]
        reads_integers = op.kind == "cast" and any(
            value.dtype in INTEGERS and role(op.kind, port) != "own"
            for port, values in op.inputs.items()
            for value in values
        )
        if op.kind in ("arange", "range_v2") or reads_integers:
            counted.update(flow.results[op])
        elif counted.isdisjoint(sources) or category(op) == "white":
            continue
        elif all(node in counted or forward.is_constant(node) for node in sources):
            yield op, reason
            if not has_trait(op, "saturates"):
                counted.update(flow.results[op])
    for op in _delivering(counted, forward):
        yield op, reason


def _delivering(counted: set[Value], forward: ForwardPass) -> Iterator[Op]:
    """The ops that hand whole numbers to an output or a cast, as in rows of label, score, box."""
    if not counted:
        return
    flow, holding = forward.flow, set(counted)
    handing = [op for op in flow.ops if has_trait(op, "moves") or op.kind == "scale"]
    for op in handing:
        if not holding.isdisjoint(flow.sources[op]):
            holding.update(flow.results[op])
    wanted = forward.outputs | flow.cast_from
    for op in reversed(handing):
        if not (wanted.isdisjoint(flow.results[op]) or holding.isdisjoint(flow.sources[op])):
            wanted.update(flow.sources[op])
            yield op
