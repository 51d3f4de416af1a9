"""Low precision on Paddle's fp32 kernels, derived from the written program alone.

Every low tensor is declared fp32, and rounded wherever it is produced. Ops therefore accumulate
in fp32, as GPU kernels do, but in another order.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..errors import RunError
from ..formats.arrays import Lod
from ..formats.tensors import Array, numpy_dtype
from ..ir.build import Builder
from ..ir.dtypes import FP16, FP32, LOW, ROUNDING_ERROR
from ..ir.edit import Copier
from ..ir.model import Block, Op, Program, Value
from ..ir.ports import CARRIERS, CONTROL_FLOW, MAIN_PORTS
from .master_emulation import rewire_onto_masters
from .session import Rows, Session, Tensor, load_paddle

# Their results are elements of their operands, which are rounded already.
_EXACT = (CARRIERS | CONTROL_FLOW).union(
    """assign concat expand feed fetch flatten gather relu reshape slice split squeeze stack tile
    transpose unsqueeze""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Emulation:
    """`program` stands in for the written one, whose values `values` maps to its own."""

    program: Program
    values: Mapping[Value, Value]
    # The dtype that each low weight and feed has in the written program.
    low: Mapping[str, str]

    def tensor(self, name: str, given: Tensor) -> Tensor:
        """A weight or a feed as the emulation must be given it: rounded if low, and in fp32."""
        if name not in self.low:
            return given
        if isinstance(given, Lod | Rows):
            return given._replace(values=rounded(given.values, self.low[name]))
        return rounded(given, self.low[name])

    def tensors(self, given: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.tensor(name, tensor)) for name, tensor in given)


def rounded(array: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(numpy_dtype(dtype), copy=False).astype(np.float32)


def uses_low_precision(program: Program) -> bool:
    return any(value.dtype in LOW for value in program.values())


def is_emulated(device: str, *programs: Program) -> bool:
    return device == "cpu" and any(map(uses_low_precision, programs))


def for_device(program: Program, device: str) -> Emulation:
    """The program's emulation where `device` needs one, and else the program as it is."""
    if is_emulated(device, program):
        return emulate(program)
    return Emulation(program, {value: value for value in program.values()}, {})


def emulate(program: Program) -> Emulation:
    """A copy of `program` that a CPU can run."""
    copier = Copier()
    copy = copier.program(program)
    rewire_onto_masters(copy)
    low = {value: str(value.dtype) for value in copy.values() if value.dtype in LOW}
    for dtype in set(low.values()):
        require_rounding_casts(dtype)
    given = {v.name: low[v] for v in (*copy.inputs, *copy.feeds()) if v in low}
    for value in low:
        value.dtype = FP32
    for op in copy.walk():
        op.attrs.update({name: FP32 for name, held in op.attrs.items() if _names_low(name, held)})
    builder, read = Builder(copy), {v for op in copy.walk() for v in op.operands()}
    for block in copy.blocks():
        _round_results(block, builder, low, read)
    return Emulation(copy, copier.values, given)


def _names_low(attribute: str, held: object) -> bool:
    return "type" in attribute.lower() and isinstance(held, str) and held in LOW


def _round_results(
    block: Block, builder: Builder, low: Mapping[Value, str], read: set[Value]
) -> None:
    with builder.rewriting(block) as ops:
        for op in block.ops:
            ops.append(op)
            for port, values in op.outputs.items() if op.kind not in _EXACT else ():
                for position, value in enumerate(values):
                    if value in low and _needs_rounding(op, port, value, read):
                        values[position] = _round(builder, op, value, low[value])


def _needs_rounding(op: Op, port: str, value: Value, read: set[Value]) -> bool:
    """Kernels leave some side results unset, such as a dropout's mask in inference."""
    if port == "xshape" or value.form not in ("dense", "rows") or op.blocks:
        return False
    if value.form == "rows" and op.kind == "embedding_grad":
        return False  # its rows are those of the rounded gradient that it reads
    is_main = port in MAIN_PORTS or port.endswith("_grad") or len(op.outputs) == 1
    return is_main or value in read or value.cell.persistable


def _round(builder: Builder, op: Op, value: Value, dtype: str) -> Value:
    """Makes `value` the rounding of a new result of `op`, which is returned."""
    is_in_place = any(operand.cell is value.cell for operand in op.operands())
    # A sparse or in-place result stays in its cell, which the kernel may rely on.
    keeps_cell = is_in_place or value.form == "rows"
    raw = value.again() if keeps_cell else value.like(builder.cell(f"{value.name}.unrounded"))
    raw.producer = op
    if value.form == "rows":
        _round_rows(builder, raw, value, dtype)
    else:
        builder.cast(builder.cast(raw, dtype), FP32, out=value)
    return raw


def _round_rows(builder: Builder, raw: Value, value: Value, dtype: str) -> None:
    """Paddle cannot cast SelectedRows, so these get float16's range but not its mantissa."""
    if dtype == FP16:
        # From 2^16 on the product overflows, and near 0.75 fp32 has float16's smallest step.
        large = builder.scale(raw, 2.0**112)
        builder.scale(builder.scale(large, 2.0**-112, bias=0.75), bias=-0.75, out=value)
    else:
        builder.scale(raw, out=value)


@cache
def require_rounding_casts(dtype: str) -> None:
    """Older releases truncate, which doubles each error and gives it a bias."""
    builder = Builder(Program("desc"))
    there_and_back = builder.cast(builder.cast(builder.input("x", FP32, [1]), dtype), FP32)
    x = np.array([1 + 1.5 * ROUNDING_ERROR[dtype]], np.float32)
    (got,) = Session().run(builder.program, {"x": x}, [there_and_back])
    if got != rounded(x, dtype):
        raise RunError(
            f"Paddle {load_paddle().__version__} truncates when it casts to {dtype} on a CPU, "
            "so it cannot emulate a GPU, which rounds.",
            "Install Paddle 3.3 or later; it runs models of every earlier release.",
        )
