import sys

import pytest

from ampify.core.data.parties import PartyColumns, PartyData
from ampify.core.data.schema import Schema
from ampify.core.errors import InputError
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

from support.data_files import ids, stored, write_samples

pytestmark = pytest.mark.usefixtures("small_pieces")

FEEDS = [Value(Cell("x"), "int64", (-1, 1)), Value(Cell("y"), "float32", (-1, 9))]
COLUMNS = PartyColumns(Schema(FEEDS), {"a": ["x"], "b": ["y"]}, "id")


def opened(a, b, **options):
    return PartyData({"a": [str(a)], "b": [str(b)]}, COLUMNS, 8, ReadingOptions(**options))


def run(data, steps=None):
    """The ids that both parties read, and where they then stand."""
    a, b = (source.batches(steps=steps) for source in data.sources.values())
    used = ids(a)
    assert used == ids(b)
    return used, stored(data.position([a.cursor]))


def write_day(folder, name, numbers):
    """The parties' files differ in format, and are cut at other rows."""
    write_samples(folder / "a" / f"{name}.gz", [{"id": [n], "x": [n]} for n in numbers], "slots")
    for part, own in enumerate((numbers[:7], numbers[7:])):
        samples = [{"id": [n], "y": [0.5] * 9} for n in own]
        write_samples(folder / "b" / f"{name}-{part}", samples, "parquet")


def test_parties_shuffle_and_resume_in_step_however_their_files_are_cut(tmp_path):
    folders = tmp_path / "a", tmp_path / "b"
    write_day(tmp_path, "1", range(100))
    begun, position = run(opened(*folders, shuffle=True), steps=3)
    write_day(tmp_path, "2", range(100, 130))
    rest, position = run(opened(*folders, shuffle=True).resumed(position))
    assert sorted(begun + rest) == list(range(130)) != begun + rest
    with pytest.raises(InputError, match="used other rows of a's files than of b's"):
        write_samples(tmp_path / "new", [{"id": [n], "x": [0]} for n in range(130)], "csv")
        opened(tmp_path / "new", folders[1]).resumed(position)


def test_parties_generators_resume_in_step(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sides.py").write_text(
        "def a(*_): return ({'id': [n], 'x': [n]} for n in range(5))\n"
        "def b(*_): return ({'id': [n], 'y': [[1] * 9]} for n in range(5))\n"
    )
    data = opened(f"{tmp_path}/sides.py:a", f"{tmp_path}/sides.py:b")
    assert run(data.resumed(run(data, steps=2)[1]))[0] == [2, 3, 4]
