"""How an op's ports depend on the precision in which it runs."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal

from ..ops import pir_name, pir_signature, spec
from .dtypes import FLOATS, LOW
from .model import Op, Ports, Value

# compute: has the op's precision.  fp32: stays fp32 when the op runs low.
# own: keeps the dtype that it has.  any: takes whatever dtype it is given.
PortRole = Literal["compute", "fp32", "own", "any"]

# Ops that hand tensors on without touching them, so that their dtypes must agree.
CARRIERS = frozenset(
    """array_pop array_read array_to_tensor array_write assign_array create_array
    create_array_like select_input select_output slice_array slice_array_dense""".split()  # noqa: SIM905
)
FILLS = frozenset({"full", "full_like", "full_with_tensor", "full_batch_size_like"})
CONTROL_FLOW = frozenset({"while", "if", "yield"})
# Kernels always set the results on these ports, and leave some others unset.
MAIN_PORTS = ("out", "output", "y")


@cache
def role(kind: str, port: str) -> PortRole:
    known = spec(kind)
    if known is None or port.startswith("@") or port == "out_index":
        return "own"
    if kind in CONTROL_FLOW or kind == "array_length" or port in known.shape_ports:
        return "any"
    if port in known.free_ports:
        return "own"
    return "fp32" if port in known.fp32_ports else "compute"


def _computed(op: Op, ports: Ports) -> list[Value]:
    found = []
    for port, values in ports.items():
        if role(op.kind, port) == "compute":
            for value in values:
                if value.dtype in FLOATS:
                    found.append(value)
    return found


def compute_inputs(op: Op) -> list[Value]:
    return _computed(op, op.inputs)


def compute_outputs(op: Op) -> list[Value]:
    return _computed(op, op.outputs)


def precision(op: Op) -> str | None:
    """The float dtype in which the op runs, or None for one that handles no floats."""
    if op.kind in CONTROL_FLOW:
        return None
    if op.kind == "cast" or spec(op.kind) is None:
        return next((v.dtype for v in (*op.results(), *op.operands()) if v.is_float), None)
    for ports in (op.inputs, op.outputs):
        for port, values in ports.items():
            for value in values:
                if value.dtype in FLOATS and role(op.kind, port) == "compute":
                    return value.dtype
    return None


def missing_port(op: Op) -> str | None:
    """A known op's first operand or result, if it lacks one. Later ports vary between releases."""
    known = pir_signature(pir_name(op.kind) or "")
    if known is None or category(op) in (None, "structure"):
        return None
    firsts = [(port, op.inputs) for port in known.inputs[:1]]
    firsts += [(port, op.outputs) for port in known.outputs[:1]]
    required = ((port.name, has) for port, has in firsts if not (port.optional or port.attribute))
    return next((name for name, has in required if not has.get(name)), None)


def listed_numbers(op: Op) -> Sequence[float]:
    """What an `assign_value` op of floats holds. Paddle 2 names the list by its dtype."""
    return op.attrs.get("values") or op.attrs.get("fp32_values") or ()


def has_trait(op: Op, trait: str) -> bool:
    known = spec(op.kind)
    return known is not None and trait in known.traits


def category(op: Op) -> str | None:
    known = spec(op.kind)
    return known.category if known else None


def is_gradient(op: Op) -> bool:
    known = spec(op.kind)
    return known.forward is not None if known else op.type.rstrip("_2").endswith("_grad")


@cache
def _is_forward_contraction(kind: str) -> bool:
    known = spec(kind)
    return known is not None and "contraction" in known.traits and known.forward is None


def contractions(ops: Iterator[Op]) -> tuple[int, int]:
    """How many forward convolutions and matmuls run in low precision, and how many there are."""
    dtypes = [precision(op) for op in ops if _is_forward_contraction(op.kind)]
    return sum(dtype in LOW for dtype in dtypes), len(dtypes)
