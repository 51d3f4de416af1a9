"""The float tensors of a program as the planner sees them: one node for each dtype group."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from ..ir.dataflow import Groups
from ..ir.dtypes import FLOATS, FP32
from ..ir.model import Op, Value
from ..ir.ports import CARRIERS, CONTROL_FLOW, PortRole, role
from ..ops import spec


def is_retargetable(op: Op) -> bool:
    """Whether this is a cast to fp32 that could as well produce the low dtype."""
    x, out = op.input("x"), op.output("out")
    return op.kind == "cast" and bool(x and out and out.dtype == FP32 and x.dtype in (FP32, "bool"))


def _usual_role(op: Op, port: str) -> PortRole:
    return role(op.kind, port)


class Flow:
    """A node is the leader of its group. Only ports that share the op's precision are edges."""

    def __init__(
        self,
        ops: Iterable[Op],
        groups: Groups,
        role_of: Callable[[Op, str], PortRole] = _usual_role,
    ) -> None:
        self.groups, self._role_of = groups, role_of
        # Every op that touches floats, but for control flow, feeds and fetches.
        self.ops: list[Op] = []
        self.inputs: dict[Op, list[Value]] = {}
        self.outputs: dict[Op, list[Value]] = {}
        # The nodes that each op's results are computed from, and those results, whatever dtype
        # they have. They differ from the edges for a cast and for an unknown op.
        self.sources: dict[Op, list[Value]] = {}
        self.results: dict[Op, list[Value]] = {}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        self.writers: dict[Value, list[Op]] = defaultdict(list)
        # Read through a port that wants the dtype that the tensor has now.
        self.wanted_as_is: set[Value] = set()
        # Read by one of the model's own casts, which takes any dtype but sees any rounding.
        self.cast_from: set[Value] = set()
        # Written through a port whose dtype never changes.
        self.written_as_is: set[Value] = set()
        for op in ops:
            if op.kind not in CONTROL_FLOW and op.kind not in ("feed", "fetch"):
                self._add(op)

    def _add(self, op: Op) -> None:
        leader, role_of, is_cast = self.groups.leader, self._role_of, op.kind == "cast"
        inputs: dict[Value, None] = {}
        outputs: dict[Value, None] = {}
        touches_floats = False
        for port, values in op.inputs.items():
            for value in values:
                if value.dtype not in FLOATS:
                    continue
                if is_cast:
                    self.cast_from.add(leader(value))
                elif (port_role := role_of(op, port)) == "compute":
                    inputs[leader(value)] = None
                elif port_role != "any":
                    self.wanted_as_is.add(leader(value))
                else:
                    continue
                touches_floats = True
        for port, values in op.outputs.items():
            for value in values:
                if value.dtype not in FLOATS:
                    continue
                touches_floats = True
                if role_of(op, port) == "compute" or is_retargetable(op):
                    outputs[leader(value)] = None
                else:
                    self.written_as_is.add(leader(value))
        is_opaque = is_cast or spec(op.kind) is None
        if inputs or outputs or (touches_floats and is_opaque):
            self.ops.append(op)
            self.inputs[op] = self.sources[op] = list(inputs)
            self.outputs[op] = self.results[op] = list(outputs)
            for node in inputs:
                self.readers[node].append(op)
            for node in outputs:
                self.writers[node].append(op)
        if is_opaque:
            self.sources[op] = [leader(value) for value in op.operands() if value.is_float]
            self.results[op] = [leader(value) for value in op.results() if value.is_float]

    @cached_property
    def bound(self) -> dict[Op, list[Value]]:
        """The nodes whose dtype an op must run in: it hands them on, or updates them in place."""
        found = {}
        for op in self.ops:
            if op.kind in CARRIERS:
                found[op] = self.outputs[op] or self.inputs[op]
            elif op.type.endswith("_"):
                found[op] = [node for node in self.outputs[op] if node in self.inputs[op]]
        return {op: nodes for op, nodes in found.items() if nodes}

    @property
    def has_cycles(self) -> bool:
        return not self.writers.keys().isdisjoint(self.groups.shared)
