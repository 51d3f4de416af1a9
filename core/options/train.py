"""The options of `train`. Each struct goes only to the code that reads it."""

from dataclasses import dataclass

from .declaration import Options, option
from .parsers import Choice, count, names_in_order

DATA_FORMATS = ("slots", "slots-reversed", "multislot", "csv", "parquet", "npz")


@dataclass(frozen=True, kw_only=True)
class SampleFormatOptions(Options):
    """How files of samples are parsed, by `verify` as by `train`."""

    heading = "Files of samples"

    data_format: str | None = option(None, Choice(DATA_FORMATS), "", shown="told from the files")
    slots: tuple[str, ...] = option(
        (), names_in_order, "MultiSlot's order, or each slot's feed.", "A,B=FEED,.."
    )
    max_bad_lines: int = option(0, count(0), "Skip that many, and count them.", "N")
