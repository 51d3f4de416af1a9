"""The options that decide what a conversion writes. `ampify.toml` holds exactly these."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any

from .errors import InputError, did_you_mean

StrPath = str | PathLike[str]

LEVELS = ("O0", "OD", "O1", "O2")
DTYPES = ("float16", "bfloat16")
TARGETS = ("gpu", "cpu", "openvino", "onnx")
LOSS_SCALINGS = ("dynamic", "static", "none")
MODES = ("sync", "async", "geo", "auto")
RUNTIMES = ("ray", "fleet")
DEVICES = ("cpu", "gpu")
MOST_ROLES = 1024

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
_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38

# Turns what a user typed into the option's value, or raises ValueError with the remedy.
Parser = Callable[[Any], Any]


def _choice(choices: tuple[str, ...]) -> Parser:
    spellings = {choice.lower(): choice for choice in choices}
    spellings |= {alias: choice for alias, choice in _ALIASES.items() if choice in choices}

    def parse(given: Any) -> str:
        word = str(given).strip()
        if word.lower() not in spellings:
            raise ValueError(f"{did_you_mean(word, choices)}Use one of {', '.join(choices)}.")
        return spellings[word.lower()]

    return parse


def _number(kind: type, wanted: str, holds: Callable[[float], bool]) -> Parser:
    def parse(given: Any) -> Any:
        try:
            number = math.nan if isinstance(given, bool) else float(given)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (abs(number) <= _FLOAT32_MAX and kind(number) == number and holds(number)):
            raise ValueError(f"Give {wanted}.")
        return kind(number)

    return parse


def _count(least: int, most: int = _INT32_MAX) -> Parser:
    return _number(int, f"a whole number from {least} to {most:,}", lambda n: least <= n <= most)


_positive = _number(float, "a number above 0 that float32 can hold", lambda n: n >= 2.0**-126)


def _flag(given: Any) -> bool:
    if not isinstance(given, bool):
        raise ValueError("Give true or false, without quotes.")
    return given


def _text(given: Any) -> str:
    if not isinstance(given, str):
        raise ValueError("Give text, in quotes.")
    return given.strip()


def _words(given: Any) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple | set) or not all(isinstance(i, str) for i in items):
        raise ValueError("Give a list of names.")
    words = (word.strip() for item in items for word in item.split(","))
    return tuple(sorted({word for word in words if word}))


def _size(given: Any) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([a-z]*)", str(given).strip().lower())
    if not match or match[2] not in _UNITS or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError("Give a number of bytes, or a size such as 512MiB or 8GiB.")
    return size


def op_ranges(text: str) -> list[range]:
    """Op numbers as a region writes them: "3,10-12"."""
    found = [
        re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part) for part in text.split(",")
    ]
    ranges = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in found]
    if not all(ranges):
        raise ValueError('Give op numbers as `inspect --ops` shows them, such as "3,10-12".')
    return ranges


def _ops(given: Any) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    return ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in op_ranges(text))


def _regions(given: Any) -> tuple["Region", ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(r, Region | dict) for r in given):
        raise ValueError("Write each region as a [[region]] table.")
    return tuple(r if isinstance(r, Region) else Region(**known_keys(Region, r)) for r in given)


def _option(default: Any, parse: Parser) -> Any:
    return field(default=default, metadata={"parse": parse})


def _parse_fields(options: Any) -> None:
    for option in fields(options):
        given = getattr(options, option.name)
        if given is None and option.default is None:
            continue
        try:
            object.__setattr__(options, option.name, option.metadata["parse"](given))
        except ValueError as remedy:
            name = option.name.replace("_", "-")
            raise InputError(f"{given!r} is not a valid {name}.", str(remedy)) from None
    if both := set(options.white_list) & set(options.black_list):
        cause = f"{min(both)} is on both the white list and the black list."
        raise InputError(cause, "Take it off one of them.")


def known_keys(kind: type, table: dict[str, Any], also: Iterable[str] = ()) -> dict[str, Any]:
    """A table's entries under the names of `kind`'s fields; hyphens stand for underscores."""
    names = [*also, *(option.name for option in fields(kind))]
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


@dataclass(frozen=True, kw_only=True)
class Region:
    """Options for the ops that match every one of `scope`, `vars` and `ops` that is given."""

    scope: str | None = _option(None, _text)
    vars: tuple[str, ...] = _option((), _words)
    ops: str | None = _option(None, _ops)
    level: str | None = _option(None, _choice(LEVELS))
    promote: bool | None = _option(None, _flag)
    white_list: tuple[str, ...] = _option((), _words)
    black_list: tuple[str, ...] = _option((), _words)
    reason: str | None = _option(None, _text)

    def __post_init__(self) -> None:
        _parse_fields(self)
        if not (self.scope or self.vars or self.ops):
            raise InputError("a region selects no ops.", "Give it a scope, vars or ops.")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """Each field is the flag of the same name. None leaves the choice to `resolved`."""

    target: str = _option("gpu", _choice(TARGETS))
    level: str | None = _option(None, _choice(LEVELS))
    dtype: str = _option("float16", _choice(DTYPES))
    promote: bool | None = _option(None, _flag)
    keep_io_types: bool = _option(True, _flag)
    no_params: bool = _option(False, _flag)

    white_list: tuple[str, ...] = _option((), _words)
    black_list: tuple[str, ...] = _option((), _words)
    black_vars: tuple[str, ...] = _option((), _words)
    fp16_guard: bool = _option(False, _flag)

    max_casts: int | None = _option(None, _count(0))
    min_coverage: float | None = _option(
        None, _number(float, "a share from 0 to 1, such as 0.9", lambda n: 0 <= n <= 1)
    )

    loss_scaling: str | None = _option(None, _choice(LOSS_SCALINGS))
    init_loss_scaling: float = _option(65536.0, _positive)
    incr_every_n_steps: int = _option(2000, _count(1))
    decr_every_n_nan_or_inf: int = _option(1, _count(1))
    incr_ratio: float = _option(2.0, _number(float, "a number above 1", lambda n: n > 1))
    decr_ratio: float = _option(
        0.5, _number(float, "a number between 0 and 1", lambda n: 0 < n < 1)
    )
    master_grad: bool = _option(False, _flag)
    learning_rate: float | None = _option(None, _positive)
    lr_schedule: str | None = _option(None, _text)

    servers: int | None = _option(None, _count(1, MOST_ROLES))
    trainers: int = _option(1, _count(1, MOST_ROLES))
    mode: str = _option("sync", _choice(MODES))
    k_steps: int = _option(800, _count(1))
    trainer_memory: int = _option(8 * 2**30, _size)
    min_block_size: int = _option(81920, _count(1))
    runtime: str = _option("ray", _choice(RUNTIMES))
    endpoints: str | None = _option(None, lambda v: _text(",".join(v) if _is_texts(v) else v))

    region: tuple[Region, ...] = _option((), _regions)

    def __post_init__(self) -> None:
        _parse_fields(self)

    def resolved(self) -> "ConvertOptions":
        """These options, with the defaults that depend on other options filled in."""
        level = self.level or ("O0" if self.runtime == "fleet" else "O1")
        lowers = level != "O0" or any(region.level not in (None, "O0") for region in self.region)
        scaling = "dynamic" if lowers and self.dtype == "float16" else "none"
        promote = level != "O2" if self.promote is None else self.promote
        return replace(
            self, level=level, promote=promote, loss_scaling=self.loss_scaling or scaling
        )


def _is_texts(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(item, str) for item in given)


def _names_from(first: str, stop: str) -> tuple[str, ...]:
    names = [option.name for option in fields(ConvertOptions)]
    return tuple(names[names.index(first) : names.index(stop)])


TRAINING_OPTIONS = _names_from("loss_scaling", "servers")
SPLIT_OPTIONS = _names_from("servers", "region")
