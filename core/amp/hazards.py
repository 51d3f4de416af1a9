"""Reasons to keep ops in fp32 that show in the dataflow around them, without any data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..ir.dtypes import LARGEST, ROUNDING_ERROR, SMALLEST_NORMAL
from ..ir.model import Op, Value
from ..ir.ports import category, has_trait, role
from .flow import Flow
from .magnitudes import Magnitudes, scalar
from .plan import Reason

Findings = Iterator[tuple[Op, Reason]]

# An estimate takes data to be of order 1, so leave it this much room.
_HEADROOM = 4
_ORDINARY_WEIGHTS = (1e-3, 1024.0)
# Beyond this angle, rounding it moves a sine by more than the sine's own rounding does.
_LARGEST_ANGLE = 8
# Beyond this error in an angle, the rounding of everything before it matters too.
_LARGEST_ANGLE_ERROR = 0.1

_ADDITIVE = frozenset({"add", "subtract", "add_n", "maximum", "fmax"})
_KEEPS_A_FLOOR = _ADDITIVE | {"scale", "clip", "abs", "cast", "multiply", "mean", "sum", "square"}
_DIVISIONS = frozenset({"divide", "floor_divide", "remainder"})
_INVERSES = _DIVISIONS | {"elementwise_pow", "pow", "reciprocal", "rsqrt"}
_APPROACHES_ONE = frozenset({"sigmoid", "softmax", "tanh"})
_SHIFTS = frozenset({"scale", "subtract", "clip"})
_STAYS_WIDE = frozenset({"add", "subtract", "scale", "mean", "mean_all", "cast"})
_IGNORES_TINY = frozenset({"sigmoid", "hardsigmoid", "softmax", "cos", "exp", "clip", "minimum"})


@dataclass
class Survey:
    """`ops` is the forward pass in order, and `outputs` are the nodes that leave the program."""

    ops: list[Op]
    flow: Flow
    dtype: str
    peaks: Mapping[str, float]
    outputs: set[Value]

    @property
    def limits(self) -> tuple[float, float]:
        return SMALLEST_NORMAL[self.dtype], LARGEST[self.dtype] / _HEADROOM

    @cached_property
    def sizes(self) -> Magnitudes:
        return Magnitudes(self.ops, self.flow.groups, self.peaks, _ORDINARY_WEIGHTS, self.limits)

    @cached_property
    def probabilities(self) -> set[Value]:
        """Rounded, these reach 1 long before an epsilon in `1 - p + eps` would begin to matter."""
        nodes: set[Value] = set()
        for op in self.flow.ops:
            is_shifted = op.kind in _SHIFTS and not nodes.isdisjoint(self.flow.sources(op))
            if is_shifted or op.kind in _APPROACHES_ONE:
                nodes.update(self.flow.results(op))
        return nodes

    def is_tiny(self, size: float | None) -> bool:
        return size is not None and 0 < size < self.limits[0]

    def makers(self, node: Value) -> list[Op]:
        members = self.flow.groups.members(node)
        return [v.producer for v in members if v.producer in self.flow.inputs and v.producer]

    def back_from(self, nodes: list[Value], within: set[Value] | None = None) -> Iterator[Op]:
        """The ops that the nodes are computed from, by way of the nodes `within`."""
        seen: set[Value] = set()
        while nodes:
            node = nodes.pop()
            if node not in seen and (within is None or node in within):
                seen.add(node)
                for op in self.makers(node):
                    yield op
                    operands = (v for v in op.operands() if v.is_float)
                    nodes.extend(map(self.flow.groups.leader, operands))


def quantised(survey: Survey) -> Findings:
    """Rounding before a quantiser moves values across its bins."""
    quantisers = [op for op in survey.flow.ops if category(op) == "quantize"]
    reason = Reason("quantised", "it feeds a quantiser, whose bins rounding would flip")
    sources = [node for op in quantisers for node in survey.flow.sources(op)]
    for op in survey.back_from(sources):
        yield op, reason


def large_values(survey: Survey) -> Findings:
    flow, sizes, limit = survey.flow, survey.sizes, survey.limits[1]
    for op in flow.ops:
        nodes = (node for node in flow.inputs[op] + flow.results(op) if sizes[node] > limit)
        if (node := next(nodes, None)) is not None:
            what = f"{node.name} reaches about {sizes[node]:.3g}"
        elif op.kind == "scale" and (factor := sizes.constant(op, "scale") or 0) > limit:
            what = f"its factor is {factor:.3g}"
        else:
            continue
        yield op, Reason("large-value", f"{what}, too large for {survey.dtype}")


def tiny_values(survey: Survey) -> Findings:
    """A tensor that is tiny throughout may vanish, unless something later makes it count."""
    flow, sizes = survey.flow, survey.sizes
    counts = {node for node in survey.outputs if survey.is_tiny(sizes[node])}
    for op in reversed(flow.ops):
        tiny = [node for node in flow.sources(op) if survey.is_tiny(sizes[node])]
        if op.kind == "scale" and survey.is_tiny(sizes.constant(op, "scale")):
            yield op, Reason("tiny-value", f"its factor is too small for {survey.dtype}")
        results = flow.results(op)
        if counts.isdisjoint(results) and not (tiny and _magnifies(op, survey)):
            continue
        counts.update(tiny)
        node = (tiny or [node for node in results if node in counts])[0]
        text = f"{node.name} is at most about {sizes[node]:.3g}, too small for {survey.dtype}"
        yield op, Reason("tiny-value", text)


def _magnifies(op: Op, survey: Survey) -> bool:
    results = survey.flow.results(op)
    if op.kind == "batch_norm":
        return any(survey.sizes[scale] > 1 for scale in op.inputs.get("scale", ()))
    if op.kind == "scale":
        return (survey.sizes.constant(op, "scale") or 1) > 1
    if op.kind in _ADDITIVE or op.kind in _IGNORES_TINY:
        return False
    if has_trait(op, "moves"):
        return False
    return not results or not all(survey.is_tiny(survey.sizes[node]) for node in results)


def _floors(survey: Survey) -> tuple[dict[Value, float], list[Op]]:
    """The nodes that only an epsilon keeps from zero, and the ops that rely on it."""
    flow, floors = survey.flow, dict[Value, float]()
    guarded = []
    for op in flow.ops:
        carried = [floors[node] for node in flow.sources(op) if node in floors]
        floor = _own_epsilon(op, survey)
        at_risk = op.inputs.get("y" if op.kind in _DIVISIONS else "x", ())
        if has_trait(op, "guarded") and any(flow.groups.leader(v) in floors for v in at_risk):
            guarded.append(op)
            is_root = op.kind == "sqrt" or (op.kind == "pow" and (scalar(op, "y") or 0) > 0)
            if is_root and carried and survey.is_tiny(math.sqrt(min(carried))):
                floor = math.sqrt(min(carried))
        elif carried and (op.kind in _KEEPS_A_FLOOR or has_trait(op, "moves")):
            floor = min(carried)
        if floor is not None:
            floors.update(dict.fromkeys(flow.results(op), floor))
    return floors, guarded


def _own_epsilon(op: Op, survey: Survey) -> float | None:
    if op.kind in _ADDITIVE or op.kind == "where":
        candidates: list[float | None] = [survey.sizes[node] for node in survey.flow.inputs[op]]
    elif op.kind in ("scale", "clip"):
        candidates = [survey.sizes.constant(op, "bias" if op.kind == "scale" else "min")]
        # A bound just off 1 guards log(1 - x), and rounds to 1 in either dtype.
        gap = abs((scalar(op, "bias" if op.kind == "scale" else "max") or 0) - 1)
        if 0 < gap < ROUNDING_ERROR[survey.dtype]:
            return gap
    else:
        return None
    is_near_one = not survey.probabilities.isdisjoint(survey.flow.inputs[op])
    limit = ROUNDING_ERROR[survey.dtype] if is_near_one else survey.limits[0]
    return next((size for size in candidates if size and size < limit), None)


def epsilons(survey: Survey) -> Findings:
    floors, guarded = _floors(survey)
    chain = set(floors) | survey.probabilities
    for guard in guarded:
        nodes = [node for node in survey.flow.sources(guard) if node in floors] or [*floors][:1]
        text = f"{survey.dtype} would lose the {floors[nodes[0]]:.3g} that guards {guard.type}"
        ops = [guard, *survey.back_from(nodes, chain)]
        chain.difference_update(node for op in ops[1:] for node in survey.flow.results(op))
        for op in ops:
            yield op, Reason("epsilon", text)
    inverses = [op for op in guarded if op.kind in _INVERSES]
    for op, source in _readers_of_wide(inverses, survey.flow):
        yield (
            op,
            Reason("epsilon", f"it reads a result of {source.type} that only an epsilon bounds"),
        )


def large_angles(survey: Survey) -> Findings:
    flow = survey.flow
    periodic = [op for op in flow.ops if has_trait(op, "periodic")]
    if not periodic:
        return
    sizes = Magnitudes(survey.ops, flow.groups, survey.peaks, (0, 1), (0, _LARGEST_ANGLE), 1024)
    large = {node for op in flow.ops for node in flow.results(op) if sizes[node] > _LARGEST_ANGLE}
    # Compounded over many layers this estimate means nothing, so ask the cautious one.
    amplified = _LARGEST_ANGLE_ERROR / ROUNDING_ERROR[survey.dtype]
    angles = {op: n for op in periodic for n in flow.inputs[op] if sizes[n] > _LARGEST_ANGLE}
    reason = Reason("large-angle", f"it computes an angle too large to round to {survey.dtype}")
    everything_before = [n for n in angles.values() if survey.sizes[n] > amplified]
    for op in (
        *angles,
        *survey.back_from([*angles.values()], large),
        *survey.back_from(everything_before),
    ):
        yield op, reason


def wide_results(survey: Survey) -> Findings:
    """Casting an unbounded result at once would undo keeping its op in fp32."""
    unbounded = [op for op in survey.flow.ops if category(op) == "unbounded"]
    for op, source in _readers_of_wide(unbounded, survey.flow):
        yield op, Reason("unbounded", f"it reads a result of {source.type}, which has no bound")


def _readers_of_wide(sources: list[Op], flow: Flow) -> Iterator[tuple[Op, Op]]:
    wide = {node: op for op in sources for node in flow.results(op)}
    for op in flow.ops if wide else ():
        source = next((wide[node] for node in flow.sources(op) if node in wide), None)
        if source is not None and category(op) != "white":
            yield op, source
            if op.kind in _STAYS_WIDE or has_trait(op, "moves"):
                wide.update(dict.fromkeys(flow.results(op), source))


def index_arithmetic(survey: Survey) -> Findings:
    """Positions and sizes are whole numbers that low precision cannot count to."""
    flow, counted, constant = survey.flow, set[Value](), set[Value]()
    reason = Reason("index-arithmetic", "it computes with positions or sizes, which must be exact")
    for op in flow.ops:
        sources = flow.sources(op)
        reads_integers = any(
            value.dtype in ("int32", "int64") and role(op.kind, port) != "own"
            for port, values in op.inputs.items()
            for value in values
        )
        if op.kind in ("arange", "range_v2") or (op.kind == "cast" and reads_integers):
            counted.update(flow.results(op))
        elif all(node in constant or node.cell.persistable for node in sources):
            constant.update(flow.results(op))
        elif category(op) != "white" and all(n in counted or n in constant for n in sources):
            yield op, reason
            if not has_trait(op, "saturates"):
                counted.update(flow.results(op))
    for op in _delivering(counted, survey):
        yield op, reason


def _delivering(counted: set[Value], survey: Survey) -> Iterator[Op]:
    """The ops that hand whole numbers to an output or a cast, as in rows of label, score, box."""
    if not counted:
        return
    flow, holding = survey.flow, set(counted)
    handing = [op for op in flow.ops if has_trait(op, "moves") or op.kind == "scale"]
    for op in handing:
        if not holding.isdisjoint(flow.sources(op)):
            holding.update(flow.results(op))
    wanted = survey.outputs | flow.cast_from
    for op in reversed(handing):
        if not (wanted.isdisjoint(flow.results(op)) or holding.isdisjoint(flow.sources(op))):
            wanted.update(flow.sources(op))
            yield op


# What no list overrides, and what the user's white list does.
HAZARDS = (quantised, large_values, epsilons, tiny_values, large_angles)
CAUTIONS = (wide_results, index_arithmetic)
