"""Cuts a program down to the forward pass of some results, in test mode."""

from collections.abc import Sequence

from ..analysis.op_roles import constant
from ..ir.build import Builder
from ..ir.edit import Copier, drop_unread_inputs
from ..ir.model import Op, Program, Value
from ..ir.slicing import needed_ops

# Old programs leave the attribute out where it has its default.
_HAS_TEST_MODE = ("batch_norm", "dropout")


def forward_pass(program: Program, results: Sequence[Value]) -> Program:
    """A copy that fetches `results`, needs only their feeds, and changes no stored tensor.

    Dropout is off, and batch norm reads its running statistics.
    """
    copier = Copier()
    copy = copier.program(program)
    wanted = [copier.values[value] for value in results]
    builder = Builder(copy, scope="")
    _average_masks(builder, copy)
    copy.body.ops[:] = needed_ops(copy.body.ops, wanted)
    for op in copy.walk():
        if "is_test" in op.attrs or op.kind in _HAS_TEST_MODE:
            op.attrs["is_test"] = True
        if op.attrs.get("trainable_statistics"):
            op.attrs["trainable_statistics"] = False
    for column, value in enumerate(wanted):
        builder.fetch(value, f"fetch_name_{column}")
    drop_unread_inputs(copy)
    return copy


def _average_masks(builder: Builder, program: Program) -> None:
    """Paddle saves dropout along an axis as a product with a mask, whose mean turns it off."""
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            mask = op.input("y") if op.kind == "multiply" else None
            if mask and (share := _kept_share(mask)) is not None:
                builder.scale(op.inputs["x"][0], share, out=op.outputs["out"][0])
            else:
                ops.append(op)


def _kept_share(mask: Value) -> float | None:
    test = _maker(mask)
    if not test or test.kind != "greater_equal":
        return None
    noise, rate = _maker(test.inputs["x"][0]), _maker(test.inputs["y"][0])
    if not (noise and rate and (noise.kind, rate.kind) == ("uniform", "full")):
        return None
    is_unit = (constant(noise, "min"), constant(noise, "max")) == (0, 1)
    dropped = constant(rate, "value")
    return 1 - dropped if is_unit and dropped is not None else None


def _maker(value: Value) -> Op | None:
    while value.producer and value.producer.kind == "cast":
        value = value.producer.inputs["x"][0]
    return value.producer
