"""A program as text, one op a line."""

from collections.abc import Iterator
from functools import cache, lru_cache

from .dtypes import SHORT
from .model import Block, Form, Op, Program, Value
from .ports import role

_FIRST = ("cond", "x", "input", "param")
# The attributes that a conversion changes in the model's own ops.
_SHOWN = ("dtype", "use_cudnn", "multi_precision")
_HIDDEN = ("op_role", "op_role_var", "in_dtype", "bias_after_scale")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it is safe on a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listing(program: Program, types: bool = True) -> str:
    """Without `types`, only the dataflow: no declarations, dtypes, shapes or attributes."""
    return "".join(f"{line}\n" for _, line in lines(program, types))


def lines(program: Program, types: bool = True) -> Iterator[tuple[Op | Value, str]]:
    """Each line of the listing, with the op or the input that it shows."""
    for value in program.inputs if types else ():
        word = "stored" if value.cell.persistable else "input"
        yield value, printable(f"{word} {_typed(value)}")
    yield from _block_lines(program.body, "", types)


def _block_lines(block: Block, indent: str, types: bool) -> Iterator[tuple[Op, str]]:
    for op in block.ops:
        yield op, indent + printable(_op_line(op, types))
        for inner in op.blocks:
            yield from _block_lines(inner, indent + "    ", types)


def _op_line(op: Op, types: bool) -> str:
    arguments = []
    for port in _in_order(*op.inputs):
        for value in op.inputs[port]:
            arguments.append(value.cell.name)
    if types and op.added:
        arguments += [f"{n}={a}" for n, a in op.attrs.items() if n not in _HIDDEN and a is not None]
    elif types and not op.attrs.keys().isdisjoint(_SHOWN):
        given = ((name, op.attrs.get(name)) for name in _SHOWN)
        arguments += [f"{name}={a}" for name, a in given if a is not None and a is not False]
    call = f"{op.type if types else op.kind}({', '.join(arguments)}){':' if op.blocks else ''}"
    shown = op.results()
    if len(shown) > 1:
        ports = (values for port, values in op.outputs.items() if _matters(op, port))
        shown = [value for values in ports for value in values] or shown
    elif shown and types:
        return f"{_typed(shown[0])} = {call}"
    results = ", ".join(map(_typed, shown) if types else [value.name for value in shown])
    return f"{results} = {call}" if results else call


@cache
def _in_order(*ports: str) -> list[str]:
    return sorted(ports, key=lambda port: port not in _FIRST)


def _matters(op: Op, port: str) -> bool:
    """Statistics and shapes that an op saves for its gradient would bury its result."""
    return port != "xshape" and role(op.kind, port) != "fp32"


def _typed(value: Value) -> str:
    return value.cell.name + _type(value.dtype, value.shape, value.form)


@lru_cache(maxsize=1024)
def _type(dtype: str | None, shape: tuple[int, ...] | None, form: Form) -> str:
    if dtype is None:
        return ""
    dims = ",".join("?" if dim < 0 else str(dim) for dim in shape or ())
    return f": {SHORT.get(dtype, dtype)}[{dims}]{'' if form == 'dense' else f' {form}'}"
