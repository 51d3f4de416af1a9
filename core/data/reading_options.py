"""The options with which `train` and `verify` read their data."""

from dataclasses import dataclass
from typing import Any

from ..validation import choice, count, flag, option, parse_fields

DATA_FORMATS = ("slots", "slots-reversed", "multislot", "csv", "parquet", "npz")


def _names_in_order(given: Any) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("Give a list of names.")
    return tuple(filter(None, (word.strip() for item in items for word in item.split(","))))


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """Each field is the flag of the same name."""

    data_format: str | None = option(None, choice(DATA_FORMATS))
    slots: tuple[str, ...] = option((), _names_in_order)
    max_bad_lines: int = option(0, count(0))
    epochs: int | None = option(None, count(1))
    shuffle: bool = option(False, flag)
    seed: int = option(0, count(0))

    def __post_init__(self) -> None:
        parse_fields(self)
