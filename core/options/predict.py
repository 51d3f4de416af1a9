"""The options of `predict`."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .connection import ConnectionOptions
from .declaration import Options, nested, option
from .parsers import count, flag, names_in_order, path_as_given, paths, text
from .train import ReadingOptions, SampleFormatOptions

_PARTIES = ConnectionOptions.heading


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Options):
    data: tuple[str, ...] = option(
        (),
        paths,
        "The data to score: files, folders, globs, or module:function.",
        "DATA",
        repeats=True,
        required=True,
    )
    # Of parties, only the label's owner needs one.
    output: Path | None = option(
        None, path_as_given, "The .csv or .parquet file to write.", "FILE", short="-o"
    )
    keep: tuple[str, ...] = option(
        (),
        names_in_order,
        "Columns to copy beside the scores, such as row ids.",
        "COLUMNS",
        repeats=True,
    )
    force: bool = option(False, flag, "Replace the output file if it exists.")
    batch_size: int | None = option(
        None, count(1), "Samples in a batch.", "N", shown="1024; 64 for padded sequences"
    )
    threads: int = option(1, count(1, 1024), "The runtime's threads.", "N")
    samples: SampleFormatOptions = nested(SampleFormatOptions)
    id_column: str | None = option(
        None, text, "The column by which parties match their rows.", "NAME", heading=_PARTIES
    )
    timeout: int = option(60, count(1), "How long to wait for a peer.", "SECONDS", heading=_PARTIES)
    connection: ConnectionOptions = nested(ConnectionOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise InputError("there is no --data to score.", "Give files, folders or globs.")
        if self.output and self.output.suffix.lower() not in (".csv", ".parquet"):
            raise InputError(f"-o cannot write {self.output}.", "Name a .csv or .parquet file.")
        object.__setattr__(self, "keep", tuple(dict.fromkeys(self.keep)))

    @property
    def reading(self) -> ReadingOptions:
        return ReadingOptions(**self.samples.flat())
