"""The options with which `train` and `verify` read their data."""

from dataclasses import dataclass

from ..validation import choice, count, flag, names_in_order, option, parse_fields

DATA_FORMATS = ("slots", "slots-reversed", "multislot", "csv", "parquet", "npz")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """Each field is the flag of the same name."""

    data_format: str | None = option(None, choice(DATA_FORMATS))
    slots: tuple[str, ...] = option((), names_in_order)
    max_bad_lines: int = option(0, count(0))
    epochs: int | None = option(None, count(1))
    shuffle: bool = option(False, flag)
    seed: int = option(0, count(0))

    def __post_init__(self) -> None:
        parse_fields(self)
