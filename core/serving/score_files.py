"""A model's outputs as named columns, and the CSV or Parquet file that holds them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..data.feeds import Feeds
from ..data.schema import kept_key
from ..errors import InputError
from ..files.output import replacing
from ..formats.arrays import values_of
from ..formats.tensors import Array
from .manifest import Result

SCORE = "score"

Columns = dict[str, Array]

_ROW_GROUP_CELLS = 2**21
# A spreadsheet runs a cell that begins so, unless it is just a number.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def result_columns(results: Sequence[Result], outputs: Sequence[Array], samples: int) -> Columns:
    """Of two classes, the score is the second's probability, or its logit less the first's."""
    is_one_task = sum(len(result.tasks) for result in results) == 1
    columns: Columns = {}
    for result, output in zip(results, outputs, strict=True):
        if output.shape[:1] != (samples,) and not samples == output.size == 1:
            raise InputError(
                f"the model's {result.name} is {list(output.shape)} for {samples:,} samples, so it "
                "has no row for each.",
                "Export results that have one, with --fetch.",
            )
        rows = output.reshape(samples, -1)
        if rows.dtype.kind not in "biu" and rows.dtype.itemsize < 4:
            rows = rows.astype(np.float32)
        name = result.name
        if len(result.tasks) == 1:
            name = SCORE if is_one_task else result.tasks[0]
            if output.shape[1:] == (2,):
                rows = rows[:, 1:] - rows[:, :1] if result.is_logit else rows[:, 1:]
        names = [name] if rows.shape[1] == 1 else [f"{name}_{n}" for n in range(rows.shape[1])]
        if len(result.tasks) == rows.shape[1] > 1:
            names = list(result.tasks)
        for own, values in zip(names, rows.T, strict=True):
            columns[_unused(own, columns)] = values
    return columns


def _unused(name: str, taken: Mapping[str, object]) -> str:
    """A task has its label's name, and the label may be kept beside it."""
    while name in taken:
        name += f"_{SCORE}"
    return name


class ScoreFile:
    """Takes a batch at a time. The kept columns come first."""

    def __init__(
        self, sink: "_CsvSink | _ParquetSink", results: Sequence[Result], kept: Sequence[str]
    ) -> None:
        self._sink, self._results, self._kept = sink, results, kept
        self.columns: list[str] = []
        self.rows = 0
        # How many of the rows hold an infinity, as a masked logit or a logarithm may.
        self.rows_not_finite = 0

    def add(self, batch: Feeds, outputs: Sequence[Array], samples: int) -> None:
        """`batch` has the kept columns, as data that is read with `Schema.kept` does."""
        columns = {name: values_of(batch[kept_key(name)]) for name in self._kept}
        scores = result_columns(self._results, outputs, samples)
        for name, values in scores.items():
            if len(rows := np.flatnonzero(np.isnan(values))):
                raise InputError(
                    f"the model's {name} is NaN for sample {self.rows + rows[0] + 1:,}, so no "
                    "scores were written.",
                    "Check that sample for extreme values, and the model with `ampify verify`.",
                )
            columns[_unused(name, columns)] = values
        if self.rows and list(columns) != self.columns:
            raise InputError(
                f"the model gave {len(self.columns)} columns for one batch, and {len(columns)} for "
                "another.",
                "Export results of a fixed width, with --fetch.",
            )
        self._sink.write(columns)
        self.columns, self.rows = list(columns), self.rows + samples
        self.rows_not_finite += int((~np.isfinite(list(scores.values()))).any(axis=0).sum())


@contextmanager
def writing_scores(
    path: Path,
    results: Sequence[Result],
    kept: Sequence[str] = (),
    kept_types: Mapping[str, Any] | None = None,
) -> Iterator[ScoreFile]:
    """The file appears whole or not at all. `kept_types` are Arrow's, where the data has some."""
    with replacing(path) as partial:
        is_csv = path.suffix.lower() == ".csv"
        with closing(_CsvSink(partial) if is_csv else _ParquetSink(partial, kept_types)) as sink:
            yield ScoreFile(sink, results, kept)


class _CsvSink:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._writer = csv.writer(self._file)
        self._has_header = False

    def write(self, columns: Columns) -> None:
        if not self._has_header:
            self._writer.writerow(map(_as_text, columns))
            self._has_header = True
        self._writer.writerows(zip(*map(_cells, columns.values()), strict=True))

    def close(self) -> None:
        self._file.close()


def _cells(values: Array) -> list[str]:
    """A float has the fewest digits that read back as the same number."""
    if values.dtype.kind in "biuf":
        return list(values.astype(str).tolist())
    return list(map(_as_text, values.tolist()))


def _as_text(value: object) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class _ParquetSink:
    def __init__(self, path: Path, types: Mapping[str, Any] | None) -> None:
        self._path, self._types = path, dict(types or {})
        self._writer: Any = None
        self._waiting: list[Columns] = []
        self._cells = 0

    def write(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._cells += sum(map(len, columns.values()))
        if self._cells >= _ROW_GROUP_CELLS:
            self._flush()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        waiting, self._waiting, self._cells = self._waiting, [], 0
        arrays = {}
        for name in waiting[0]:
            try:
                values = np.concatenate([columns[name] for columns in waiting])
                arrays[name] = pa.array(values, self._types.get(name))
            except (pa.ArrowException, OverflowError, TypeError) as error:
                cause = f"the column {name} does not have one type throughout the data: {error}."
                raise InputError(cause, "Write a .csv, or score the files apart.") from error
            self._types[name] = arrays[name].type
        table = pa.table(arrays)
        self._writer = self._writer or pq.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)

    def close(self) -> None:
        try:
            if self._waiting:
                self._flush()
        finally:
            if self._writer:
                self._writer.close()
