"""The float tensors of a program as the planner sees them: one node for each dtype group."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from ..ir.dataflow import Groups
from ..ir.dtypes import FP32
from ..ir.model import Op, Value
from ..ir.ports import CARRIERS, CONTROL_FLOW, PortRole, category, role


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
        leader = self.groups.leader
        inputs: dict[Value, None] = {}
        outputs: dict[Value, None] = {}
        touches_floats = False
        for port, values in op.inputs.items():
            for node in (leader(value) for value in values if value.is_float):
                port_role = self._role_of(op, port)
                touches_floats |= port_role != "any" or op.kind == "cast"
                if op.kind == "cast":
                    self.cast_from.add(node)
                elif port_role == "compute":
                    inputs[node] = None
                elif port_role != "any":
                    self.wanted_as_is.add(node)
        for port, values in op.outputs.items():
            for node in (leader(value) for value in values if value.is_float):
                touches_floats = True
                if is_retargetable(op) or self._role_of(op, port) == "compute":
                    outputs[node] = None
                else:
                    self.written_as_is.add(node)
        if inputs or outputs or (touches_floats and (op.kind == "cast" or category(op) is None)):
            self.ops.append(op)
            self.inputs[op], self.outputs[op] = list(inputs), list(outputs)
            for node in inputs:
                self.readers[node].append(op)
            for node in outputs:
                self.writers[node].append(op)

    def sources(self, op: Op) -> list[Value]:
        """The nodes that the op's results are computed from, whatever their dtype."""
        if op.kind == "cast" or category(op) is None:
            return [self.groups.leader(value) for value in op.operands() if value.is_float]
        return self.inputs[op]

    def results(self, op: Op) -> list[Value]:
        if op.kind == "cast" or category(op) is None:
            return [self.groups.leader(value) for value in op.results() if value.is_float]
        return self.outputs[op]

    def bound_to(self, op: Op) -> list[Value]:
        """The nodes whose dtype the op must run in: it hands them on, or updates them in place."""
        if op.kind in CARRIERS:
            return self.outputs[op] or self.inputs[op]
        if op.type.endswith("_"):
            return [node for node in self.outputs[op] if node in self.inputs[op]]
        return []

    @property
    def has_cycles(self) -> bool:
        return any(self.groups.is_shared(node) for node in self.writers)
