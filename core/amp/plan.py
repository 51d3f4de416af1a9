"""A plan: each op's precision, and the reason for it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct, field

from ..ir.model import Format, Op, Value
from ..ir.ports import PortRole, has_trait
from ..targets import Fusion, Target
from .weight_sums import WeightSums


class Reason(NamedTuple):
    """`code` names the kind of reason for scripts; `text` says it of one op, for people."""

    code: str
    text: str
    # The op from which this one has its reason, where that is another.
    cause: Op | None = None
    # What would still keep the op in fp32 if the user's white list lifted this reason.
    also: "Reason | None" = None


class Context(Struct, frozen=True):
    """What the planner cannot see in the program."""

    # The largest finite magnitude in each weight whose values are known.
    peaks: Mapping[str, float] = field(default_factory=dict)
    # Whether a weight that only low-precision ops read may itself be stored low.
    stores_low: bool = False
    # Ops that must stay fp32.
    kept: Mapping[Op, Reason] = field(default_factory=dict)
    # Values that must keep their name and dtype, as fetched ones do.
    pinned: Collection[Value] = ()
    # In training: the ops of the backward pass, and each gradient op's forward op.
    backward: Collection[Op] = ()
    forward_of: Mapping[Op, Op] = field(default_factory=dict)
    # An inference program's weights, where they were found.
    weights: WeightSums | None = None


class Plan(Struct):
    target: Target
    format: Format
    dtype: str
    # The ops that change to `dtype`, and the values that are then stored in it.
    low_ops: set[Op] = field(default_factory=set)
    low_values: set[Value] = field(default_factory=set)
    # Ports that are fp32 on their own op, but follow its precision because the op is fused.
    low_ports: set[tuple[Op, str]] = field(default_factory=set)
    # Commutative ops whose operands change places, so that the runtime does not fuse them.
    swapped: set[Op] = field(default_factory=set)
    # Each pattern that the runtime fuses in the original, and why it no longer does, if so.
    fusions: dict[Fusion, str | None] = field(default_factory=dict)
    keeps_io: bool = True
    # For every op that computes in floats.
    reasons: dict[Op, Reason] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def role(self, op: Op, port: str) -> PortRole:
        if self.low_ports and (op, port) in self.low_ports:
            return "compute"
        role = self.target.role(op.kind, port)
        if role == "any" and has_trait(op, "shape_only"):
            # Its kernel is still chosen by the operand's dtype.
            return role if self.target.reads_shape(op, self.format, self.dtype) else "own"
        return role
