"""What the hazards ask of a program: its dataflow, its constants and its sizes."""

from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from ...ir.dtypes import FP16, LARGEST, SMALLEST_NORMAL
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..flow import Flow
from ..magnitudes import Assumptions, Magnitudes
from ..plan import Reason
from ..weight_sums import WeightSums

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


def out_of_range(size: float, dtype: str) -> str:
    """A size above `largest_safe`, and what is wrong with it."""
    if size > LARGEST[dtype]:
        return f"{size:.3g}, too large for {dtype}"
    return f"{size:.3g}, too near {dtype}'s limit of {LARGEST[dtype]:.5g}"


def _is_fixed(op: Op, sources: list[Value]) -> bool:
    """Whether the op gives the same results whenever its float operands are the same."""
    if op.kind == "embedding" or has_trait(op, "random"):
        return False
    return op.kind != "cast" or bool(sources)


@dataclass
class ForwardPass:
    """`ops` is the forward pass in order, and `outputs` are the nodes that leave the program."""

    ops: list[Op]
    flow: Flow
    dtype: str
    peaks: Mapping[str, float]
    outputs: set[Value]
    # The outputs that a user may rank by, and wants in float32.
    ranked_outputs: Collection[Value] = ()
    weights: WeightSums | None = None
    # If not, only weights are rounded, and a tensor that is computed cannot overflow.
    computes_low: bool = True

    @cached_property
    def limits(self) -> tuple[float, float]:
        return SMALLEST_NORMAL[self.dtype], largest_safe(self.dtype)

    @property
    def may_overflow(self) -> bool:
        """Whether a tensor that is computed from sane data can leave the dtype's range."""
        return self.computes_low and self.dtype == FP16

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
    def all_nodes(self) -> KeysView[Value]:
        lists = chain(self.flow.results.values(), self.flow.sources.values())
        return dict.fromkeys(chain.from_iterable(lists)).keys()

    @cached_property
    def _examples(self) -> dict[str, Op]:
        return {op.kind: op for op in self.flow.ops}

    def has(self, *kinds: str) -> bool:
        return not self._examples.keys().isdisjoint(kinds)

    def of_kind(self, is_wanted: Callable[[Op], bool]) -> list[Op]:
        """The ops that touch floats and pass a test, which is made once for each kind."""
        wanted = {kind for kind, op in self._examples.items() if is_wanted(op)}
        return [op for op in self.flow.ops if op.kind in wanted] if wanted else []

    @cached_property
    def constants(self) -> set[Value]:
        """The nodes that come of weights and constants alone."""
        stored = {node for node in self.all_nodes if node.cell.persistable}
        found, varying = set(stored), set[Value]()
        for op in self.passes:
            sources, results = self.flow.sources[op], self.flow.results[op]
            if found.issuperset(sources) and _is_fixed(op, sources):
                found.update(node for node in results if node not in varying)
                continue
            varying.update(results)
            if not found.isdisjoint(results):
                found -= set(results) - stored
        return found

    def is_constant(self, node: Value) -> bool:
        return node.cell.persistable or node in self.constants

    def data(self, op: Op) -> list[Value]:
        return [node for node in self.flow.sources[op] if node not in self.constants]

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
