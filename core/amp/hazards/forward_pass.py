"""What the hazards ask of a program: its dataflow, its constants and its sizes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ...ir.dtypes import LARGEST, SMALLEST_NORMAL
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..flow import Flow
from ..magnitudes import Assumptions, Magnitudes
from ..plan import Reason

Findings = Iterator[tuple[Op, Reason]]

# An estimate takes data to be of order 1, so leave it this much room.
_HEADROOM = 4
_ORDINARY_WEIGHTS = (1e-3, 1024.0)
# An angle in radians or a distance in pixels beyond this is moved more by its rounding than
# what is computed from it would be by its own.
NOTICEABLE = 8
# What a position or a length is taken to reach, where the program does not fix it.
LONG = 1024
INTEGERS = ("int32", "int64")
SUMS = frozenset({"add", "add_n", "subtract"})


def kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


def largest_safe(dtype: str) -> float:
    return LARGEST[dtype] / _HEADROOM


@dataclass
class ForwardPass:
    """`ops` is the forward pass in order, and `outputs` are the nodes that leave the program."""

    ops: list[Op]
    flow: Flow
    dtype: str
    peaks: Mapping[str, float]
    outputs: set[Value]

    @property
    def limits(self) -> tuple[float, float]:
        return SMALLEST_NORMAL[self.dtype], largest_safe(self.dtype)

    @cached_property
    def sizes(self) -> Magnitudes:
        """The cautious estimate, which holds through any number of layers."""
        assumed = Assumptions(_ORDINARY_WEIGHTS, self.limits)
        return Magnitudes(self.ops, self.flow.groups, self.peaks, assumed)

    @cached_property
    def face_values(self) -> Magnitudes:
        """Every weight and position at its largest. Over many layers this means nothing."""
        assumed = Assumptions((0, 1), (0, NOTICEABLE), positions=LONG)
        return Magnitudes(self.ops, self.flow.groups, self.peaks, assumed)

    @cached_property
    def passes(self) -> list[Op]:
        """The ops in order: twice over where a loop reads early what it writes late."""
        return self.flow.ops * (2 if any(op.kind == "while" for op in self.ops) else 1)

    @cached_property
    def _computed_constants(self) -> set[Value]:
        found: set[Value] = set()
        varying: set[Value] = set()
        for op in self.passes:
            is_fixed = op.kind != "embedding" and not has_trait(op, "random")
            is_fixed &= op.kind != "cast" or bool(self.flow.sources(op))
            sources = self.flow.sources(op)
            is_fixed &= all(n in found or n.cell.persistable for n in sources)
            (found if is_fixed else varying).update(self.flow.results(op))
            found.difference_update(varying.intersection(self.flow.results(op)))
        return found

    def is_constant(self, node: Value) -> bool:
        """Whether the node comes of weights and constants alone."""
        return node.cell.persistable or node in self._computed_constants

    def data(self, op: Op) -> list[Value]:
        return [node for node in self.flow.sources(op) if not self.is_constant(node)]

    def face_value(self, node: Value) -> float:
        is_stored = node.cell.persistable and node.name in self.peaks
        return self.peaks[node.name] if is_stored else self.face_values[node]

    def factor(self, op: Op, node: Value) -> float:
        """By how much an elementwise op magnifies this operand, at face value."""
        if op.kind == "scale":
            factor = self.sizes.constant(op, "scale")
            return 1.0 if factor is None else factor
        other = next((n for n in self.nodes(op, "x", "y") if n is not node), None)
        if other is None or op.kind not in ("multiply", "divide"):
            return 1.0
        size = self.face_value(other)
        if op.kind == "multiply":
            return size
        return 1 / size if size and self.nodes(op, "x") == [node] else 1.0

    def is_tiny(self, size: float | None) -> bool:
        return size is not None and 0 < size < self.limits[0]

    def nodes(self, op: Op, *ports: str) -> list[Value]:
        values = (value for port in ports for value in op.inputs.get(port, ()))
        return [self.flow.groups.leader(value) for value in values if value.is_float]

    def makers(self, node: Value) -> list[Op]:
        members = self.flow.groups.members(node)
        return [v.producer for v in members if v.producer in self.flow.inputs and v.producer]

    def back_from(
        self, starts: Iterable[tuple[Value, Op]], within: Collection[Value] | None = None
    ) -> Iterator[tuple[Op, Op]]:
        """The ops that the nodes are computed from, by way of the nodes `within`.

        Each node is given with the op that needs it, which is handed on to the ops found.
        """
        seen: set[Value] = set()
        pending = list(starts)[::-1]
        while pending:
            node, cause = pending.pop()
            if node not in seen and (within is None or node in within):
                seen.add(node)
                for op in self.makers(node):
                    yield op, cause
                    pending.extend((source, cause) for source in self.nodes(op, *op.inputs))
