"""The type checker. Paddle has none: it loads a matmul of fp16 by fp32 without a word."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..ops import has_kernel, needs_cudnn, spec
from .dataflow import links
from .dtypes import FP32, LOW
from .model import Cell, Op, Program, Value
from .ports import category, compute_inputs, compute_outputs, has_trait, role

# These kernels take their scale and bias in fp32 or in the input's own dtype.
_EITHER_DTYPE = {"layer_norm": ("scale", "bias", "scale_grad", "bias_grad")}
# These read an fp32 gradient for a low-precision parameter.
MASTER_GRAD = frozenset({"adam", "adamw", "momentum", "merged_momentum"})


@dataclass(frozen=True)
class Fault:
    op: Op | None
    problem: str

    def describe(self, numbers: dict[Op, int]) -> str:
        if self.op is None:
            return self.problem
        number = f"op {numbers[self.op]}" if self.op in numbers else "an added op"
        return f"{number} ({self.op.type}) {self.problem}"


def type_faults(program: Program) -> list[Fault]:
    faults = [Fault(op, problem) for op in program.walk() for problem in _problems(op, program)]
    for op, values in links(program):
        floats = [value for value in values if value.is_float]
        if _is_mixed(floats):
            verb = "joins" if op else "one tensor is stored as"
            faults.append(Fault(op, f"{verb} {_describe(floats)}"))
    if program.format == "desc":
        faults.extend(_redeclared(program))
    return faults


def undefined_values(program: Program) -> list[Value]:
    """What an inference program computes with, though nothing feeds, stores or produces it."""
    if not any(op.kind == "feed" for op in program.body.ops) or program.format != "desc":
        return []
    # Exported branches hand on placeholders for the variables that they leave unset.
    ops = [op for op in program.body.ops if category(op) not in (None, "structure")]
    read = {v: None for op in ops if op.kind != "assign" for v in compute_inputs(op)}
    read.update({value: None for _, value in program.fetches()})
    return [v for v in read if v.producer is None and not v.cell.persistable and v.form == "dense"]


def _problems(op: Op, program: Program) -> Iterator[str]:
    known = spec(op.kind)
    if known is None:
        return
    if op.kind == "cast":
        yield from _cast_problems(op)
        return
    inputs, outputs = compute_inputs(op), compute_outputs(op)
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
    values = inputs + outputs
    if _is_mixed(values) or (has_trait(op, "contraction") and len(_dtypes(values)) > 1):
        yield f"mixes {_describe(values)}"
    elif values and values[0].dtype in LOW and op.kind != "fetch":
        yield from _low_problems(op, str(values[0].dtype), program)
    else:
        yield from _fp32_port_problems(op, None)


def _low_problems(op: Op, dtype: str, program: Program) -> Iterator[str]:
    if not has_kernel(op.type, program.format, dtype):
        yield f"runs in {dtype}, for which it has no GPU kernel"
    elif op.attrs.get("use_cudnn") is False and needs_cudnn(op.type, program.format, dtype):
        yield f"has use_cudnn=false, but only cuDNN has its {dtype} kernel"
    yield from _fp32_port_problems(op, dtype)


def _fp32_port_problems(op: Op, dtype: str | None) -> Iterator[str]:
    either = _EITHER_DTYPE.get(op.kind.removesuffix("_grad"), ())
    for port, values in (*op.inputs.items(), *op.outputs.items()):
        # cuDNN's workspace is raw bytes, which Paddle declares as float16 or float32.
        if role(op.kind, port) == "fp32" and port != "reserve_space":
            for value in values:
                # Other converters declare unread statistics low, and Paddle never looks.
                is_unread = value.producer is op and not value.cell.persistable
                is_allowed = value.dtype == dtype and (port in either or is_unread)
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
