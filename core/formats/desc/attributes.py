"""ProgramDesc attributes to and from plain Python values."""

from collections.abc import Mapping
from sys import intern
from typing import Any

from ..limits import MalformedError
from .messages import DTYPE_CODES, DTYPES

INT, FLOAT, STRING, INTS, FLOATS, STRINGS, BOOL, BOOLS, BLOCK, LONG, BLOCKS, LONGS = range(12)
DOUBLES, VAR, VARS, DOUBLE, SCALAR, SCALARS = range(12, 18)

_SINGLE = {INT: "i", FLOAT: "f", STRING: "s", BOOL: "b", LONG: "l", DOUBLE: "float64"}
_REPEATED = {
    INTS: "ints",
    FLOATS: "floats",
    STRINGS: "strings",
    BOOLS: "bools",
    LONGS: "longs",
    DOUBLES: "float64s",
}
# The types that can hold a value of each type. A damaged file may declare another.
_HOLDERS: dict[int, tuple[int, ...]] = {
    BOOL: (BOOL, INT, SCALAR),
    INT: (INT, LONG, FLOAT, DOUBLE, BOOL, SCALAR, BLOCK),
    LONG: (LONG, FLOAT, DOUBLE, SCALAR),
    FLOAT: (FLOAT, DOUBLE, SCALAR),
    STRING: (STRING,),
    BOOLS: (BOOLS, INTS, SCALARS),
    INTS: (INTS, LONGS, FLOATS, DOUBLES, SCALARS, BLOCKS),
    LONGS: (LONGS, FLOATS, DOUBLES, SCALARS),
    FLOATS: (FLOATS, DOUBLES, SCALARS),
    STRINGS: (STRINGS,),
}
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}
_DTYPE_NAMES = frozenset({"dtype", "in_dtype", "out_dtype"})
_UNSET_DTYPE = -1


def decode(saved: list[Any], renames: Mapping[str, str]) -> tuple[dict[str, Any], list[Any]]:
    """An op's attributes by their IR names, and apart from them those that name blocks or vars."""
    attrs: dict[str, Any] = {}
    references = []
    for attr in saved:
        name, kind = attr.name, attr.type
        if not name or not isinstance(name, str):
            raise MalformedError("an attribute has no name")
        if kind in _SINGLE:
            value = getattr(attr, _SINGLE[kind])
            if kind == INT and name in _DTYPE_NAMES:
                value = None if value == _UNSET_DTYPE else DTYPES.get(value, value)
        elif name == "op_callstack":
            continue
        elif kind in _REPEATED:
            value = tuple(getattr(attr, _REPEATED[kind])[:])
        elif kind == SCALAR:
            value = _scalar(attr.scalar)
        elif kind == SCALARS:
            value = tuple(map(_scalar, attr.scalars))
        else:
            references.append(attr)
            continue
        attrs[intern(renames.get(name, name))] = value
    if "str_value" in attrs:
        _prefer_exact_value(attrs)
    return attrs, references


def _scalar(scalar: Any) -> Any:
    field = _SCALAR_FIELDS.get(scalar.type)
    return getattr(scalar, field) if field else None


def _prefer_exact_value(attrs: dict[str, Any]) -> None:
    # fill_constant's kernel reads `str_value`, and `value` only where that is empty.
    text = attrs.pop("str_value")
    if text and isinstance(text, str):
        try:
            attrs["value"] = float(text)
        except ValueError:
            return


def encode(op_desc: Any, name: str, value: Any, declared_type: int | None = None) -> None:
    """Sets an attribute, in the type that it has in the op or else in `declared_type`."""
    attr = next((attr for attr in op_desc.attrs if attr.name == name), None)
    if attr is None:
        attr = op_desc.attrs.add()
    else:
        declared_type = attr.type
        attr.Clear()
    if name in _DTYPE_NAMES and not isinstance(value, int):
        value, declared_type = DTYPE_CODES.get(value, _UNSET_DTYPE), INT
    kind = _type_of(tuple(value) if isinstance(value, list) else value)
    if declared_type is not None and declared_type in (
        (*_REPEATED, SCALARS) if value == () else _HOLDERS[kind]
    ):
        kind = declared_type
    attr.name, attr.type = name, kind
    if kind == BLOCK:
        attr.block_idx = value
    elif kind == BLOCKS:
        attr.blocks_idx.extend(value)
    elif kind == SCALAR:
        _set_scalar(attr.scalar, value)
    elif kind == SCALARS:
        for item in value:
            _set_scalar(attr.scalars.add(), item)
    elif kind in _REPEATED:
        getattr(attr, _REPEATED[kind]).extend(value)
    else:
        setattr(attr, _SINGLE[kind], value)
    if name == "value" and op_desc.type.startswith("fill_constant"):
        encode(op_desc, "str_value", repr(int(value) if float(value).is_integer() else value))


def _set_scalar(scalar: Any, value: Any) -> None:
    scalar.type = 1 if isinstance(value, bool) else 2 if isinstance(value, int) else 3
    setattr(scalar, _SCALAR_FIELDS[scalar.type], value)


def _type_of(value: Any) -> int:
    if isinstance(value, tuple):
        item = _type_of(value[0]) if value else INT
        return {BOOL: BOOLS, INT: INTS, LONG: LONGS, FLOAT: FLOATS, STRING: STRINGS}[item]
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int):
        return INT if abs(value) < 2**31 else LONG
    return FLOAT if isinstance(value, float) else STRING
