"""Sorts a training program's ops into the forward pass, the backward pass and the update.

The backward pass is what is linear in the gradient seed, so that scaling the seed scales exactly
what it hands on. ProgramDesc's roles add to what the dataflow shows; PIR has none.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ..ir.build import BACKWARD, LOSS, LR_SCHEDULE, OPTIMIZE
from ..ir.dataflow import readers, touched, upstream, with_blocks, written
from ..ir.model import Op, Program, Value
from ..ir.ports import FILLS, category, is_gradient

OpRole = Literal["forward", "backward", "update"]

SCALING_KINDS = ("check_finite_and_unscale", "update_loss_scaling")
# These hand a tensor to the caller. The second is how PIR saves a name that a user gave.
OUTPUT_KINDS = ("fetch", "shadow_output")
# Paddle writes the gradients of some ops, and their sums, with ordinary ops.
LINEAR_KINDS = frozenset({"add_n", "assign", "cast", "concat", "grad_add", "scale", "share_data"})


class Seed(Struct, frozen=True):
    """The ones from which the gradient of `loss` starts."""

    op: Op
    value: Value
    loss: Value


def op_role(op: Op) -> int:
    role = op.attrs.get("op_role")
    # Paddle's kNotSpecified is 0x1000, so that it has none of the other bits.
    return role if isinstance(role, int) else 0


def is_optimizer(op: Op) -> bool:
    return bool(op.inputs.get("param") and op.inputs.get("grad")) and category(op) == "optimizer"


def constant(op: Op, name: str) -> float | None:
    """A number that the op holds as an attribute, or reads from a fill."""
    if (operand := op.input(name)) is not None:
        fill = operand.producer
        return constant(fill, "value") if fill and fill.kind == "full" else None
    try:
        return float(op.attrs[name])
    except (KeyError, TypeError, ValueError):
        return None


def find_seeds(program: Program) -> list[Seed]:
    """The seeds of the losses. That of a gradient which a loss is computed from is not one."""
    ops = program.body.ops
    entering = [
        value
        for op in ops
        if is_gradient(op)
        for port, values in op.inputs.items()
        if port.endswith(("_grad", "@GRAD"))
        for value in values
    ]
    roots = upstream(entering, lambda op: op.kind in LINEAR_KINDS | FILLS or op.added)
    latest: dict[str, Value] = {}
    seeds = []
    for op in ops:
        out = op.output("out")
        is_marked = op_role(op) == BACKWARD | LOSS
        if out and op.kind in FILLS and (is_marked or op in roots):
            name, mark, _ = out.name.partition("@GRAD")
            loss = latest.get(name) if mark else op.input("x")
            if loss and loss.is_float and (is_marked or constant(op, "value") == 1):
                seeds.append(Seed(op, out, loss))
        latest.update((value.name, value) for value in op.results())
    if len(seeds) > 1:
        inner = upstream((seed.loss for seed in seeds), lambda op: not is_optimizer(op))
        seeds = [seed for seed in seeds if seed.op not in inner]
    return seeds


def sort_ops(program: Program, seeds: list[Seed]) -> dict[Op, OpRole]:
    """The role of each op of the outermost block."""
    ops = program.body.ops
    roles: dict[Op, OpRole] = dict.fromkeys(ops, "forward")
    roles.update(_from_seeds(ops, seeds))
    start = next((n for n, op in enumerate(ops) if roles[op] == "backward"), len(ops))
    _sort_helpers(program, ops[start:], roles, seeds)
    return roles


def accumulates(op: Op) -> bool:
    """Whether the op adds up gradients over several steps. Gradient merge calls that backward."""
    if op.added or op.blocks or is_gradient(op) or not op_role(op) & BACKWARD:
        return False
    stored = {value.cell for value in op.operands() if value.cell.persistable}
    return any(value.cell in stored for value in op.results())


def _updates(op: Op) -> bool:
    if op_role(op) & (OPTIMIZE | LR_SCHEDULE) or op.kind in SCALING_KINDS or accumulates(op):
        return True
    return any(map(is_optimizer, with_blocks([op])))


def _from_seeds(ops: list[Op], seeds: list[Seed]) -> Iterator[tuple[Op, OpRole]]:
    starts = {seed.op for seed in seeds}
    updating = set(filter(_updates, ops))
    of_losses = upstream((seed.loss for seed in seeds), lambda op: op not in updating)
    gradient_ops = [op for op in ops if is_gradient(op) and op not in of_losses]
    of_gradients = upstream(
        (v for op in gradient_ops for v in op.operands()), lambda op: op not in updating
    )
    linear: set[Value] = set()
    derived: set[Value] = set()
    for op in ops:
        if op in of_losses:
            continue
        read = touched(op)
        reads_gradient = not linear.isdisjoint(read)
        carries = reads_gradient and (op in of_gradients or _is_linear(op, linear))
        if op in updating:
            role: OpRole = "update"
        elif op in starts or is_gradient(op) or op_role(op) & BACKWARD or carries:
            role = "backward"
        elif reads_gradient or not derived.isdisjoint(read):
            role = "update"
        else:
            continue
        # What reads a parameter after its update is no part of that update.
        results = (value for value in written(op) if not value.cell.persistable)
        (linear if role == "backward" else derived).update(results)
        yield op, role


def _is_linear(op: Op, linear: set[Value]) -> bool:
    if op.kind not in LINEAR_KINDS or op.attrs.get("bias") or "op_role" in op.attrs:
        return False
    if any(value.cell.persistable for value in op.results()):
        return False
    terms = op.inputs.get("inputs") or op.inputs.get("x", [])
    return all(value in linear or _is_zero(value) for value in terms)


def _is_zero(value: Value) -> bool:
    fill = value.producer
    return fill is not None and fill.kind in FILLS and constant(fill, "value") == 0


def _sort_helpers(
    program: Program, late: list[Op], roles: dict[Op, OpRole], seeds: list[Seed]
) -> None:
    """Places the constants, rates and averages among the ops that follow the first seed."""
    if all(roles[op] != "forward" for op in late):
        return
    fed = set(program.feeds())
    for op in program.body.ops:
        if roles[op] == "forward" and not fed.isdisjoint(touched(op)):
            fed.update(written(op))
    owner = {inner: op for op in program.body.ops for b in op.blocks for inner in b.walk()}
    read_by = readers(program)
    losses = {seed.loss for seed in seeds}
    for op in reversed(late):
        if roles[op] != "forward" or op.kind in OUTPUT_KINDS or not losses.isdisjoint(op.results()):
            continue
        wanted = {roles[owner.get(r, r)] for value in op.results() for r in read_by[value]}
        if "forward" in wanted:
            continue
        if "backward" in wanted:
            roles[op] = "backward"
        elif fed.isdisjoint(touched(op)):
            roles[op] = "update"
