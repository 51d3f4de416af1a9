"""Reads JSON into dataclasses, trusting none of it."""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints


def parsed(kind: Any, given: Any, where: str = "") -> Any:
    """JSON as the dataclass or annotation `kind`. Raises ValueError where it does not fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(given, dict):
        hints = get_type_hints(kind)
        if missing := [field.name for field in fields(kind) if field.name not in given]:
            raise ValueError(f"{where or 'it'} lacks {missing[0]}")
        return kind(
            **{n: parsed(h, given[n], f"{where}.{n}".lstrip(".")) for n, h in hints.items()}
        )
    if origin is UnionType and NoneType in arguments:
        return None if given is None else parsed(arguments[0], given, where)
    if origin is tuple and isinstance(given, list):
        return tuple(parsed(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(given))
    if origin is dict and isinstance(given, dict):
        return {key: parsed(arguments[1], item, f"{where}.{key}") for key, item in given.items()}
    if origin is Literal and given in arguments:
        return given
    if type(given) is kind and (kind is not int or 0 <= given < 2**63):
        return given
    raise ValueError(f"{where or 'it'} cannot be {given!r:.40}")
