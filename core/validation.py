"""How every command's options are checked: each field of a dataclass names its parser."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from .errors import InputError, did_you_mean

_ALIASES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "0": "O0",
    "1": "O1",
    "2": "O2",
    "00": "O0",
    "01": "O1",
    "02": "O2",
}
_UNITS = {"": 1, "b": 1} | {
    unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in ((prefix, 1024), (f"{prefix}ib", 1024), (f"{prefix}b", 1000))
}
_RANGE = re.compile(r"(.*?)(\d{1,9})\.\.\1?(\d{1,9})")
_LONGEST_RANGE = 100_000
_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38

# Turns what a user typed into the option's value, or raises ValueError with the remedy.
Parser = Callable[[Any], Any]


def choice(choices: tuple[str, ...]) -> Parser:
    spellings = {word.lower(): word for word in choices}
    spellings |= {alias: word for alias, word in _ALIASES.items() if word in choices}

    def parse(given: Any) -> str:
        word = str(given).strip()
        if word.lower() not in spellings:
            raise ValueError(f"{did_you_mean(word, choices)}Use one of {', '.join(choices)}.")
        return spellings[word.lower()]

    return parse


def number(kind: type, wanted: str, holds: Callable[[float], bool]) -> Parser:
    def parse(given: Any) -> Any:
        try:
            value = math.nan if isinstance(given, bool) else float(given)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not (abs(value) <= _FLOAT32_MAX and kind(value) == value and holds(value)):
            raise ValueError(f"Give {wanted}.")
        return kind(value)

    return parse


def count(least: int, most: int = _INT32_MAX) -> Parser:
    return number(int, f"a whole number from {least} to {most:,}", lambda n: least <= n <= most)


positive = number(float, "a number above 0 that float32 can hold", lambda n: n >= 2.0**-126)


def byte_size(given: Any) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([a-z]*)", str(given).strip().lower())
    if not match or match[2] not in _UNITS or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError("Give a number of bytes, or a size such as 512MiB or 8GiB.")
    return size


def flag(given: Any) -> bool:
    if not isinstance(given, bool):
        raise ValueError("Give true or false, without quotes.")
    return given


def text(given: Any) -> str:
    if not isinstance(given, str):
        raise ValueError("Give text, in quotes.")
    return given.strip()


def names_in_order(given: Any) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple | set) or not all(isinstance(i, str) for i in items):
        raise ValueError("Give a list of names.")
    split = (word.strip() for item in items for word in item.split(","))
    return tuple(filter(None, split))


def expanded_range(word: str, flag: str) -> list[str]:
    """C1..C3 is C1, C2 and C3. Any other word is itself."""
    if not (match := _RANGE.fullmatch(word)):
        return [word]
    stem, first, last = match.groups()
    if not 0 <= int(last) - int(first) < _LONGEST_RANGE:
        raise InputError(f"{flag} has the range {word}.", "Write a range as C1..C26.")
    return [f"{stem}{number:0{len(first)}}" for number in range(int(first), int(last) + 1)]


def words(given: Any) -> tuple[str, ...]:
    return tuple(sorted(set(names_in_order(given))))


def path(given: Any) -> Path:
    """Absolute, since a role may work in another folder."""
    if not isinstance(given, str | PathLike):
        raise ValueError("Give a path.")
    return Path(given).absolute()


def option(default: Any, parse: Parser) -> Any:
    return field(default=default, metadata={"parse": parse})


def parse_fields(options: Any) -> None:
    for member in fields(options):
        given = getattr(options, member.name)
        if given is None and member.default is None:
            continue
        try:
            object.__setattr__(options, member.name, member.metadata["parse"](given))
        except ValueError as remedy:
            name = member.name.replace("_", "-")
            raise InputError(f"{given!r} is not a valid {name}.", str(remedy)) from None


def known_keys(kind: type, table: dict[str, Any], also: Iterable[str] = ()) -> dict[str, Any]:
    """A table's entries under the names of `kind`'s fields; hyphens stand for underscores."""
    names = [*also, *(member.name for member in fields(kind))]
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name not in names:
            remedy = f"{did_you_mean(name, names)}The options are {', '.join(names)}."
            raise InputError(f"{key!r} is not an option.", remedy)
        if name in found:
            raise InputError(f"{name} is given twice.", "Remove one of them.")
        found[name] = value
    return found
