"""Pickled dicts of arrays, read and written without ever calling what a file names."""

import math
import mmap
import pickle
import pickletools
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..limits import MalformedError
from ..streamed import Streamed
from ..tensors import Array

# An array takes about 30 opcodes.
_MOST_OPCODES = 1_000_000
_MOST_DIMENSIONS = 32
_MOST_DEPTH = 16
_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    # paddle.save wraps a nested tensor in one of the last two. Like all these, they are not called.
    *((m, name) for m in ("builtins", "__builtin__") for name in ("bytes", "tuple", "eval")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
    *((f"numpy.{c}.multiarray", n) for c in ("core", "_core") for n in ("_reconstruct", "scalar")),
}
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT NONE STRING BINSTRING SHORT_BINSTRING
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8
    BYTEARRAY8""".split()  # noqa: SIM905
)
_DTYPES = frozenset({"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u8", "f2", "f4", "f8", "c8", "c16"})


@dataclass(eq=False)
class _Call:
    """A call that the pickle asks for, which is only recorded."""

    name: str
    arguments: Any = None
    state: Any = None


class Named(NamedTuple):
    """A tensor that was saved with its variable's name."""

    name: str
    array: Array


class _Machine:
    """Python's unpickler hashes keys and sizes its memo as a file tells it to; this does not."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, data: mmap.mmap) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):  # type: ignore[arg-type]
            if count > _MOST_OPCODES:
                raise MalformedError(f"it has more than {_MOST_OPCODES:,} instructions")
            self._step(opcode.name, argument)
        return self.stack.pop()

    def _take(self, count: int | None = None) -> list[Any]:
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "MARK":
                self.marks.append(len(stack))
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                index = len(self.memo) if argument is None else argument
                self.memo[index % 2**32] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "EMPTY_TUPLE" | "EMPTY_LIST":
                stack.append([])
            case "TUPLE" | "LIST" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._take(int(name[-1]) if name[-1].isdigit() else None))
            case "APPEND" | "APPENDS":
                items = self._take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_with_items({}, self._take() if name == "DICT" else []))
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                _with_items(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_admitted(*(argument.split(" ", 1) if argument else self._take(2))))
            case "REDUCE":
                function, arguments = self._take(2)
                is_dict = function.name == "OrderedDict" and not arguments
                stack.append({} if is_dict else _Call(function.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise MalformedError(f"it uses the pickle instruction {name}")


def _with_items(table: Any, items: list[Any]) -> Any:
    if not isinstance(table, dict) or not all(map(_is_key, items[::2])):
        raise MalformedError("it has a key that is not a name")
    table.update(zip(items[::2], items[1::2], strict=True))
    return table


def _is_key(key: object) -> bool:
    """Large numbers could be chosen to share one hash."""
    return isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**31)


def _admitted(module: Any, name: Any) -> _Call:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError
    if (module, name) not in _GLOBALS:
        raise MalformedError(
            f"it would call {module[:80]}.{name[:80]}, and only arrays are admitted"
        )
    return _Call(name)


def load(data: mmap.mmap) -> dict[str, Any]:
    """The pickled dict, with its arrays built. Tuples come as lists."""
    try:
        table = _Machine().run(data)
        if not isinstance(table, dict):
            raise MalformedError("it holds no dict of arrays")
        built: dict[str, Any] = _Builder(4 * len(data) + 2**20).built(table, 0)
        return built
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise MalformedError("it is cut short, or no pickle of arrays") from error


@dataclass
class _Builder:
    """A pickle can refer to one object many times, so what it unfolds to is counted."""

    spare_bytes: int
    spare_entries: int = _MOST_OPCODES

    def built(self, entry: Any, depth: int) -> Any:
        self.spare_entries -= 1
        if depth > _MOST_DEPTH or min(self.spare_entries, self.spare_bytes) < 0:
            raise MalformedError("it is nested too deeply, or repeats itself far beyond its size")
        match entry:
            case _Call("tuple", [inner]) | _Call("eval", ["data", {"data": inner}]):
                return self.built(inner, depth + 1)
            case _Call("tuple" | "eval"):
                raise MalformedError(f"it would call {entry.name}, and only arrays are admitted")
            case _Call("bytes" | "encode"):
                return None
            case _Call():
                array = _array(entry)
                self.spare_bytes -= array.nbytes
                return array
            case [str(name), _Call() as array_call]:
                return Named(name, self.built(array_call, depth + 1))
            case dict():
                return {key: self.built(item, depth + 1) for key, item in entry.items()}
            case list():
                return [self.built(item, depth + 1) for item in entry]
        return entry


def _array(call: _Call) -> Array:
    if call.name == "_reconstruct":
        _, shape, dtype, is_fortran, content = call.state
    elif call.name == "_frombuffer":
        content, dtype, shape, order = call.arguments
        is_fortran = order == "F"
    else:
        (dtype, content), shape, is_fortran = call.arguments, [], False
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not (isinstance(code, str) and code in _DTYPES and byte_order in ("<", ">", "|", "=")):
        raise MalformedError("it holds an array of something other than numbers")
    if len(shape) > _MOST_DIMENSIONS or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise MalformedError("it holds an array without a valid shape")
    if isinstance(content, _Call):
        content = content.arguments[0] if content.arguments else b""
    if isinstance(content, str):
        content = content.encode("latin-1")
    stored = np.dtype(byte_order + code)
    if math.prod(shape) * stored.itemsize != len(content):
        raise MalformedError("an array's bytes do not match its shape")
    array = np.frombuffer(content, stored).reshape(shape, order="F" if is_fortran else "C")
    return np.asarray(array, stored.newbyteorder("="), order="C")


def dump(
    arrays: Iterable[tuple[str, Array | Streamed]],
    file: BinaryIO,
    aliases: Mapping[str, Iterable[str]],
    plain: Mapping[str, object],
) -> None:
    """Spelt out, since NumPy 2 pickles under module names that older NumPy and Paddle refuse.

    An array is stored once, however many `aliases` it has. `plain` holds only Python's own types.
    """
    file.write(b"\x80\x04}")
    for name, given in arrays:
        array = Streamed.of(given)
        byte_order, code = array.dtype.str[0], array.dtype.str[1:]
        shape = b"".join(b"\x8a\x08" + struct.pack("<q", dim) for dim in array.shape)
        file.write(_text(name))
        file.write(b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R")
        file.write(b"(K\x01(" + shape + b"tcnumpy\ndtype\n" + _text(code) + b"\x89\x88\x87R")
        file.write(b"(K\x03" + _text(byte_order) + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb")
        file.write(b"\x89\x8e" + struct.pack("<Q", array.nbytes))
        array.write(file)
        file.write(b"tbq\x00s")
        file.writelines(_text(alias) + b"h\x00s" for alias in aliases.get(name, ()))
    for name, entry in plain.items():
        # Without its protocol's number and its full stop.
        file.write(_text(name) + pickle.dumps(entry, 3)[2:-1] + b"s")
    file.write(b".")


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return b"X" + struct.pack("<I", len(data)) + data
