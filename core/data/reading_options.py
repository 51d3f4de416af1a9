"""The options with which `train` and `verify` read their data."""

from dataclasses import dataclass
from typing import Any

from ..options.declaration import Options, option
from ..options.parsers import Choice, count, flag, names_in_order

DATA_FORMATS = ("slots", "slots-reversed", "multislot", "csv", "parquet", "npz")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(Options):
    """Each field is the flag of the same name."""

    data_format: str | None = option(None, Choice(DATA_FORMATS))
    slots: tuple[str, ...] = option((), names_in_order)
    max_bad_lines: int = option(0, count(0))
    epochs: int | None = option(None, count(1))
    shuffle: bool = option(False, flag)
    skip_unfinished: bool = option(False, flag)
    seed: int = option(0, count(0))
    # No flag: a PaddleRec job's own reader, which is a `batches.FileReader`.
    file_reader: Any = option(None, lambda reader: reader)  # noqa: RUF009
