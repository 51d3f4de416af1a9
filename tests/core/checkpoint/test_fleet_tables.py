import gzip
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from ampify.core.checkpoint.fleet_tables import fleet_rows
from ampify.core.errors import InputError
from ampify.core.tables.usage import AGE, CLICKS, SHOWS

from support.damage import damaged_bytes, fuzzing
from support.hash_tables import LAYOUTS, clicks, converted, one_pass, placement, rows_by_key

BIG = 2**64 - 3
# After key, slot, unseen days, delta score, show and click: a row of 0.5, -1 and 2, with its state.
LINES = {
    "SGD": "0.5 -1 2",
    "Adagrad": "0.5 9 -1 2 9",
    "Adam": "0.5 9 9 9 9 -1 2 9 9 9 9 9 9",
}


def saved_table(folder, text, name="part-000-00000.gz"):
    (folder / "000").mkdir(parents=True, exist_ok=True)
    data = text.encode() if isinstance(text, str) else text
    (folder / "000" / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder / "000"


def read(folder):
    rows, optimizer = fleet_rows(folder, placement())
    found = {}
    for part in rows.parts():
        keys = part.keys.view(np.uint64).tolist()
        found |= zip(keys, part.columns["table"].tolist(), strict=True)
    return found, optimizer


@pytest.mark.parametrize("optimizer", LINES)
def test_the_length_of_a_line_tells_weights_from_state(optimizer, tmp_path):
    folder = saved_table(tmp_path, f"{BIG} 0 0 0.1 4 1 {LINES[optimizer]}\n")
    assert read(folder) == ({BIG: [0.5, -1, 2]}, optimizer)


def test_the_double_accessor_has_its_columns_in_another_order(tmp_path):
    lines = "7 3 14 14 2 0.5 1.25 0 1.5 -1 2\n8 0 0.1 1 0 -0.25 1.5 0\n"
    folder = saved_table(tmp_path, lines)
    assert read(folder) == ({7: [0.5, -1, 2], 8: [-0.25, 0, 0]}, "CtrDoubleAccessor")
    (part,) = fleet_rows(folder, placement())[0].parts()
    counts = [part.columns[name].tolist() for name in (SHOWS, CLICKS, AGE)]
    assert counts == [[14, 1], [2, 0], [4, 1]]


def test_a_later_file_may_tell_the_layout(tmp_path):
    folder = saved_table(tmp_path, "7 0 4 4 2 1 1 0 1 2 3\n")
    with pytest.raises(InputError, match="cannot be told: Adagrad or CtrDoubleAccessor"):
        read(folder)
    saved_table(tmp_path, "8 0 0.4 4 0 0.5 1 0 1 2 3\n", "part-000-00001")
    assert read(folder)[0] == {7: [1, 2, 3], 8: [0.5, 2, 3]}


def test_a_table_of_another_width_is_not_read_in_a_layout_of_the_same_length(tmp_path):
    with pytest.raises(InputError, match="fit no layout"):
        read(saved_table(tmp_path, "9 0 1.4 14 0 -0.5 1.5 0 1.5\n"))


def test_a_key_below_fleets_threshold_has_only_its_first_weight(tmp_path):
    saved_table(tmp_path, f"7 0 0 0.1 4 1 {LINES['Adagrad']}\n")
    folder = saved_table(tmp_path, "\ufeff8\t0 0 0.1 1 0 0.25 9\r\n\r\n", "part-001-00001")
    assert read(folder)[0] == {7: [0.5, -1, 2], 8: [0.25, 0, 0]}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_job_starts_from_the_rows_and_counts_that_fleet_saved(layout, tmp_path):
    saved_table(tmp_path / "fleet", f"{BIG} 0 0 0.1 4 1 {LINES['Adam']}\n")
    folder, data = (
        converted("plain", tmp_path / "out", **layout),
        clicks(tmp_path / "d.npz", [7] * 4),
    )
    _, got = one_pass(folder, data, init=tmp_path / "fleet", evict_after_days=9)
    assert rows_by_key(got)[BIG].tolist() == [0.5, -1, 2]
    assert (got["table.shows"].tolist(), got["table.clicks"].tolist()) == ([4, 4], [0, 1])


def test_fleets_delta_goes_on_top_of_its_base(tmp_path):
    base = saved_table(tmp_path / "base", "7 0 0 0.1 4 1 1 1 1\n8 0 0 0.1 4 1 2 2 2\n")
    delta = saved_table(tmp_path / "delta", "8 0 0 0.1 4 1 3 3 3\n")
    folder, data = converted("plain", tmp_path / "out"), clicks(tmp_path / "d.npz", [9] * 4)
    rows = rows_by_key(one_pass(folder, data, init=[base, delta])[1])
    assert (rows[7].tolist(), rows[8].tolist()) == ([1] * 3, [3] * 3)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("8 0 0 0.1 4 1 0.5 -1", "line 2: it has 8 numbers"),
        ("-8 0 0 0.1 4 1 0.5 -1 2", "line 2: .* is no key"),
        ("8 0 0 0.1 4 1 0.5 nan 2", "line 2: .* is no finite number"),
        ("8" * (2**24 + 1), "line 2.*16,777,216"),
    ],
    ids=["short", "key", "nan", "long"],
)
def test_a_bad_line_is_named(line, why, tmp_path):
    with pytest.raises(InputError, match=why):
        read(saved_table(tmp_path, f"7 0 0 0.1 4 1 {LINES['SGD']}\n{line}\n"))


@fuzzing
@given(damaged_bytes(f"7 0 0 0.1 4 1 {LINES['Adam']}\n8 0 2 0.1 1 0 0.5 9 9 9 9\n".encode()))
def test_a_damaged_table_is_read_or_refused(text):
    with tempfile.TemporaryDirectory() as scratch, suppress(InputError):
        rows, _ = read(saved_table(Path(scratch), text))
        assert np.isfinite(list(rows.values())).all()
