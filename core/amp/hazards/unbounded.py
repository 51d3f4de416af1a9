"""Casting an unbounded result at once would undo keeping its op in fp32."""

from collections.abc import Iterator

from ...ir.model import Op
from ...ir.ports import category, has_trait
from ..flow import Flow
from ..plan import Reason
from .forward_pass import Findings, ForwardPass

_STAYS_WIDE = frozenset({"add", "subtract", "scale", "mean", "mean_all", "cast"})


def wide_results(forward: ForwardPass) -> Findings:
    unbounded = forward.of_kind(lambda op: category(op) == "unbounded")
    for op, source in readers_of_wide(unbounded, forward.flow):
        text = f"it reads a result of {source.type}, which has no bound"
        yield op, Reason("unbounded", text, source)


def readers_of_wide(sources: list[Op], flow: Flow) -> Iterator[tuple[Op, Op]]:
    wide = {node: op for op in sources for node in flow.results[op]}
    for op in flow.ops if wide else ():
        source = next((wide[node] for node in flow.sources[op] if node in wide), None)
        if source is not None and category(op) != "white":
            yield op, source
            if op.kind in _STAYS_WIDE or has_trait(op, "moves"):
                wide.update(dict.fromkeys(flow.results[op], source))
