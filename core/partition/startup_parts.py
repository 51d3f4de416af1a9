"""Startup programs that make only a role's own tensors, or only its rows of them."""

from collections.abc import Mapping, Sequence

from ..errors import InputError
from ..ir.dataflow import touched, upstream, written
from ..ir.model import Op, Program, Value
from ..ir.slicing import needed_ops, sliced
from .elementwise import is_elementwise
from .placement import Shard

# Each element of their result is drawn or set on its own.
_FILLS = frozenset({"full", "gaussian", "randint", "truncated_gaussian_random", "uniform"})
_VALUE_LISTS = ("values", "fp32_values", "fp64_values", "int32_values", "int64_values")
_SHAPE_PORTS = ("shape", "ShapeTensor", "ShapeTensorList")
_SEED_STRIDE = 1_000_003
_SEEDS = 2**31 - 1


class Startup:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.made = {
            v.name: v for op in program.body.ops for v in written(op) if v.cell.persistable
        }

    def require(self, value: Value) -> None:
        made = self.made.get(value.name)
        if made is None or (made.size, made.dtype) != (value.size, value.dtype):
            how = "does not create" if made is None else "gives another shape or dtype to"
            raise InputError(
                f"the startup program {how} {value.name}.",
                "Give --startup the startup program that was saved with the main one.",
            )

    def unread_parameters(self, mains: Sequence[Program]) -> dict[str, Value]:
        """No op needs them, but Paddle expects them in a file of the model's parameters."""
        read = {v.name for main in mains for op in main.walk() for v in touched(op)}
        declared = (v for main in mains for v in main.inputs if v.cell.is_parameter)
        unread = (v for v in declared if v.name in self.made and v.name not in read)
        return {v.name: v for v in unread if v.is_float and v.size}

    def can_slice(self, name: str) -> bool:
        """Whether some rows of the tensor can be made without making the others."""
        shape = self.made[name].shape
        makers = (op for op in upstream([self.made[name]]) if _makes(op, shape))
        return all(
            op.kind == "assign_value"
            or (op.kind in _FILLS and not op.attrs.get("diag_num"))
            or is_elementwise(op, shape)
            for op in makers
        )

    def part(self, wanted: Mapping[str, Shard | None]) -> Program:
        """Makes the `wanted` tensors: a shard of each, or for None the whole."""
        part, values = sliced(self.program, [self.made[name] for name in wanted])
        shards: dict[Op, Shard] = {}
        for value, shard in zip(values, wanted.values(), strict=True):
            if shard and value.shape and shard.height != value.shape[0]:
                shards |= {op: shard for op in upstream([value]) if _makes(op, value.shape)}
        for op, shard in shards.items():
            _narrow(op, shard)
        for value in part.values():
            if value.name not in wanted:
                # Paddle loads no program with a parameter that is not persistable.
                value.cell.persistable = value.cell.is_parameter = False
        # A narrowed op no longer reads the ops that gave it its shape.
        part.body.ops[:] = needed_ops(part.body.ops, values)
        return part


def _makes(op: Op, shape: tuple[int, ...] | None) -> bool:
    return op.kind != "full_int_array" and any(value.shape == shape for value in op.results())


def _narrow(op: Op, shard: Shard) -> None:
    out = op.results()[0]
    whole = out.shape or ()
    out.shape = shard.shape(whole)
    if op.kind in _FILLS or op.kind == "assign_value":
        for port in _SHAPE_PORTS:
            op.inputs.pop(port, None)
        op.attrs["shape"] = out.shape
    if isinstance(seed := op.attrs.get("seed"), int) and seed:
        # With one fixed seed, every shard would be a copy of the first.
        op.attrs["seed"] = (seed - 1 + shard.start * _SEED_STRIDE) % _SEEDS + 1
    if op.kind != "assign_value":
        return
    for name in _VALUE_LISTS:
        if values := op.attrs.get(name):
            width = len(values) // whole[0]
            rows = range(whole[0])[shard.rows]
            op.attrs[name] = tuple(
                v for row in rows for v in values[row * width : (row + 1) * width]
            )
