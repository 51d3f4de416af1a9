"""Who owns each op. Stages and parties choose for the forward pass, and the rest follows."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ...analysis.constants import constant_ops, is_repeatable
from ...analysis.graph import TrainingGraph
from ...analysis.pairing import Pairing
from ...ir.dataflow import touched, written
from ...ir.dtypes import LOW
from ...ir.model import Op, Program, Value
from ..embeddings import SUMS


@dataclass
class Owners:
    """Roles are numbered. An op or input that has none is there in every role that needs it."""

    ops: dict[Op, int] = field(default_factory=dict)
    inputs: dict[Value, int] = field(default_factory=dict)


def makers(program: Program) -> dict[Value, Op]:
    """The op of the outermost block that gives each value."""
    return {value: op for op in program.body.ops for value in written(op)}


def own_backward(program: Program, graph: TrainingGraph, owners: Owners) -> None:
    """A gradient op runs where its forward op did, so that only gradients travel back."""
    made_by, fixed = makers(program), constant_ops(program)
    primal = Pairing(graph.forward, graph.backward, graph.seeds).primal

    def home(value: Value | None) -> int | None:
        return owners.ops.get(made_by[value]) if value in made_by else None

    for seed in graph.seeds:
        owners.ops[seed.op] = home(seed.loss) or 0
    for op in graph.backward:
        if op in owners.ops or op in fixed:
            continue
        homes = [home(value) for value in op.operands()]
        if op.kind in SUMS and len(set(homes)) == 1:
            found = homes
        else:
            found = [owners.ops.get(graph.forward_of.get(op, op))]
            found += [home(primal.get(value)) for value in op.operands()]
        if (role := next((role for role in found if role is not None), None)) is not None:
            owners.ops[op] = role


def own_the_rest(program: Program, owners: Owners, shared: Collection[str]) -> None:
    """Places what the passes have added. Any role can have the stored tensors in `shared`.

    A cast stands on the side of a channel that lets the tensor travel low.
    """
    made_by = makers(program)
    # These stay without an owner, and are repeated in each role that needs them.
    copied = constant_ops(program) - owners.ops.keys()
    common = {v for v in program.inputs if v.name in shared and v not in owners.inputs}
    ops = [op for op in program.body.ops if op.kind != "fetch"]
    for op in (op for op in ops if op.added and op not in owners.ops and is_repeatable(op)):
        widens = op.kind == "cast" and op.operands()[0].dtype in LOW
        if widens or all(v in common or v.producer in copied for v in op.operands()):
            copied.add(op)

    def homes(op: Op) -> list[int]:
        found = (
            owners.ops.get(made_by[v]) if v in made_by else owners.inputs.get(v)
            for v in touched(op)
        )
        return [role for role in found if role is not None]

    def follow_operands(is_final: bool) -> None:
        for op in ops:
            if op not in owners.ops and op not in copied:
                roles = homes(op)
                if is_final or len(set(roles)) == 1:
                    owners.ops[op] = max(roles, default=0)

    # An op goes where all its operands are, or else where it is read, or else to the last of
    # its operands' roles.
    follow_operands(is_final=False)
    wanted: dict[Value, int] = {}
    for op in reversed(ops):
        role = owners.ops.get(op, next((wanted[v] for v in written(op) if v in wanted), None))
        if role is not None:
            wanted |= dict.fromkeys(touched(op), role)
            if op not in copied:
                owners.ops[op] = role
    follow_operands(is_final=True)
    writers = {v.cell: owners.ops[op] for v, op in made_by.items() if op in owners.ops}
    for value in program.inputs:
        if value not in common:
            owners.inputs.setdefault(value, writers.get(value.cell, wanted.get(value, 0)))
