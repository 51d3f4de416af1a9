"""Parsers that turn what a user gives for an option into its value."""

import math
import re
from collections.abc import Callable
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ..errors import InputError, did_you_mean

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


class Choice:
    """One of a few words, in any case or by a common alias."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.words = words
        self._spellings = {word.lower(): word for word in words}
        self._spellings |= {alias: word for alias, word in _ALIASES.items() if word in words}

    def __call__(self, given: Any) -> str:
        word = str(given).strip()
        if word.lower() not in self._spellings:
            raise ValueError(f"{did_you_mean(word, self.words)}Use one of {', '.join(self.words)}.")
        return self._spellings[word.lower()]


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
share = number(float, "a share from 0 to 1, such as 0.9", lambda n: 0 <= n <= 1)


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


def texts(given: Any) -> tuple[str, ...]:
    """One text or a list of them. Commas do not part them."""
    return tuple(map(text, given if isinstance(given, list | tuple) else [given]))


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


def path_as_given(given: Any) -> Path:
    if not isinstance(given, str | PathLike) or given == "":
        raise ValueError("Give a path.")
    return Path(given)


def paths(given: Any) -> tuple[str, ...]:
    items = [given] if isinstance(given, str | PathLike) else given
    if not isinstance(items, list | tuple) or not all(isinstance(i, str | PathLike) for i in items):
        raise ValueError("Give a path, or a list of them.")
    return tuple(map(fspath, items))


def path(given: Any) -> Path:
    """Absolute, since a role may work in another folder."""
    return path_as_given(given).absolute()
