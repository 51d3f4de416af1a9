"""The type checker. Paddle has none: it loads a matmul of fp16 by fp32 without a word."""

from collections.abc import Iterator

from msgspec import Struct

from ..ir.conventions import conventions
from ..ir.dataflow import links
from ..ir.dtypes import FLOATS, FP32, LOW
from ..ir.model import Cell, Format, Op, Ports, Program, Value
from ..ops import spec
from . import Target, target_of

# These read an fp32 gradient for a low-precision parameter.
MASTER_GRAD = frozenset({"adam", "adamw", "momentum", "merged_momentum"})


class Fault(Struct, frozen=True):
    op: Op | None
    problem: str

    def describe(self, numbers: dict[Op, int]) -> str:
        if self.op is None:
            return self.problem
        number = f"op {numbers[self.op]}" if self.op in numbers else "an added op"
        return f"{number} ({self.op.type}) {self.problem}"


def type_faults(program: Program, target: Target | None = None) -> list[Fault]:
    """The target is by default the one that the program names."""
    target = target or target_of(program)
    faults = [
        Fault(op, problem)
        for op in program.walk()
        for problem in _problems(op, target, program.format)
    ]
    for op, values in links(program):
        floats = [value for value in values if value.is_float]
        if _is_mixed(floats):
            verb = "joins" if op else "one tensor is stored as"
            faults.append(Fault(op, f"{verb} {_describe(floats)}"))
    if conventions(program).declares_variables:
        faults.extend(_redeclared(program))
    return faults


def _computed(op: Op, ports: Ports, target: Target) -> list[Value]:
    found = []
    for port, values in ports.items():
        if target.role(op.kind, port) == "compute":
            for value in values:
                if value.dtype in FLOATS:
                    found.append(value)
    return found


def _problems(op: Op, target: Target, format: Format) -> Iterator[str]:
    known = spec(op.kind)
    if known is None:
        return
    if op.kind == "cast":
        yield from _cast_problems(op)
        return
    for value in op.operands() if "shape_only" in known.traits else ():
        if value.dtype in LOW and not target.reads_shape(op, format, str(value.dtype)):
            yield f"reads {_describe([value])}, for which it has no kernel"
    inputs, outputs = _computed(op, op.inputs, target), _computed(op, op.outputs, target)
    if op.kind in MASTER_GRAD:
        inputs = [v for v in inputs if v not in op.inputs.get("grad", ()) or v.dtype != FP32]
    declared = op.attrs.get(known.dtype_attr) if known.dtype_attr else None
    if isinstance(declared, str):
        if _differ(declared, outputs):
            yield f"has {known.dtype_attr}={declared}, but produces {_describe(outputs)}"
        if op.kind in ("sum", "nansum"):
            outputs = []
    elif known.dtype_attr and not inputs and (like := op.input("x")):
        inputs = [like] if like.is_float else []
    if known.category == "structure" and op.kind != "fetch":
        return
    values, low = inputs + outputs, None
    if len(_dtypes(values)) > 1 and (_is_mixed(values) or "contraction" in known.traits):
        yield f"mixes {_describe(values)}"
        return
    if values and values[0].dtype in LOW and op.kind != "fetch":
        low = str(values[0].dtype)
        if missing := target.missing_kernel(op, format, low):
            yield f"runs in {low}, for which it has no {missing}"
        for name, why in target.switches(op, format, low).items():
            yield f"has {name}=false, but {why}"
    if known.fp32_ports:
        yield from _fp32_port_problems(op, low, target)


def _fp32_port_problems(op: Op, dtype: str | None, target: Target) -> Iterator[str]:
    for port, values in (*op.inputs.items(), *op.outputs.items()):
        # cuDNN's workspace is raw bytes, which Paddle declares as float16 or float32.
        if target.role(op.kind, port) == "fp32" and port != "reserve_space":
            for value in values:
                # Other converters declare unread statistics low, and Paddle never looks.
                is_unread = value.producer is op and not value.cell.persistable
                is_allowed = value.dtype == dtype and (target.takes_either(op, port) or is_unread)
                if value.dtype in LOW and not is_allowed:
                    yield f"needs {port} in float32, but has {_describe([value])}"


def _cast_problems(op: Op) -> Iterator[str]:
    x, out = op.input("x"), op.output("out")
    if x is None or out is None or not {x.form, out.form}.isdisjoint(("none", "other")):
        yield "lacks its input or its result"
        return
    for attr, value, verb in (("in_dtype", x, "reads"), ("dtype", out, "produces")):
        declared = op.attrs.get(attr)
        # A variable that is cast in place has one declaration for two dtypes.
        if isinstance(declared, str) and declared != value.dtype and x.cell is not out.cell:
            yield f"has {attr}={declared}, but {verb} {_describe([value])}"


def _redeclared(program: Program) -> Iterator[Fault]:
    first: dict[Cell, Value] = {}
    for value in program.values():
        if first.setdefault(value.cell, value).dtype != value.dtype:
            yield Fault(value.producer, f"redeclares {_describe([first[value.cell], value])}")


def _dtypes(values: list[Value]) -> set[str | None]:
    return {value.dtype for value in values}


def _is_mixed(values: list[Value]) -> bool:
    # Paddle promotes float32 with float64 by itself, and old programs misdeclare them.
    dtypes = _dtypes(values)
    return len(dtypes) > 1 and not dtypes.isdisjoint(LOW)


def _differ(declared: str, values: list[Value]) -> bool:
    return any(v.dtype != declared and not LOW.isdisjoint({v.dtype, declared}) for v in values)


def _describe(values: list[Value]) -> str:
    examples: dict[str | None, Value] = {}
    for value in values:
        examples.setdefault(value.dtype, value)
    return " and ".join(f"{value.name} ({value.dtype})" for value in examples.values())
