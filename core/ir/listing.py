"""A program as text, one op a line."""

from collections.abc import Iterator

from .dtypes import SHORT
from .model import Block, Op, Program, Value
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
    yield from _block_lines(program.body, types, "")


def _block_lines(block: Block, types: bool, indent: str) -> Iterator[tuple[Op | Value, str]]:
    for op in block.ops:
        yield op, indent + printable(_op_line(op, types))
        for inner in op.blocks:
            yield from _block_lines(inner, types, indent + "    ")


def _op_line(op: Op, types: bool) -> str:
    ports = sorted(op.inputs, key=lambda port: port not in _FIRST)
    arguments = [value.name for port in ports for value in op.inputs[port]]
    if types:
        names = [name for name in op.attrs if name not in _HIDDEN] if op.added else _SHOWN
        arguments += [f"{n}={op.attrs[n]}" for n in names if _is_set(op, n)]
    call = f"{op.type if types else op.kind}({', '.join(arguments)}){':' if op.blocks else ''}"
    shown = [v for port, values in op.outputs.items() if _matters(op, port) for v in values]
    results = ", ".join(_typed(value) if types else value.name for value in shown or op.results())
    return f"{results} = {call}" if results else call


def _is_set(op: Op, name: str) -> bool:
    return op.attrs.get(name) is not None and (op.added or op.attrs[name] is not False)


def _matters(op: Op, port: str) -> bool:
    """Statistics and shapes that an op saves for its gradient would bury its result."""
    return port != "xshape" and role(op.kind, port) != "fp32"


def _typed(value: Value) -> str:
    if value.dtype is None:
        return value.name
    dims = ",".join("?" if dim < 0 else str(dim) for dim in value.shape or ())
    form = "" if value.form == "dense" else f" {value.form}"
    return f"{value.name}: {SHORT.get(value.dtype, value.dtype)}[{dims}]{form}"
