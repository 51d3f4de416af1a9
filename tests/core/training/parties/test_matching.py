from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ampify.core.errors import InputError

from support.parties import (
    ADS,
    ads_columns,
    convert_apart,
    own_options,
    recorded,
    run_here,
    share_out,
    train_apart,
    write_csv,
)
from support.splitting import equal, load, train_here

COLUMNS = ads_columns(400)
NAMES = np.array([f'Müller, "{n:03}" | Söhne' for n in range(400)])


@pytest.fixture
def folder(tmp_path):
    return convert_apart(tmp_path)


def write_shop(folder, format, columns, rows):
    own = {name: columns[name][rows] for name in ("id", "user", "ad")}
    if format == "npz":
        np.savez(folder / "shop" / "own.npz", **own)
    elif format == "parquet":
        pq.write_table(pa.table(own), folder / "shop" / "own.parquet")
    else:
        write_csv(folder / "shop" / "own.csv", own)
    return f"own.{format}"


@pytest.mark.parametrize(
    ("ids", "format"),
    [(COLUMNS["id"] + 2**62, "parquet"), (NAMES, "csv"), (NAMES, "npz")],
    ids=["numbers", "text", "text in npz"],
)
def test_other_rows_in_another_order_train_as_the_shared_ones_do(folder, ids, format):
    columns, rng = COLUMNS | {"id": ids}, np.random.default_rng(0)
    bank_rows = rng.permutation(300)
    write_csv(folder / "bank" / "train.csv", columns, f"id,{ADS['bank']}", bank_rows)
    file = write_shop(folder, format, columns, 100 + rng.permutation(300))
    bank, shop = train_apart(
        folder,
        save="saved.npz",
        bank={"label_privacy": 0, "eval_data": "train.csv"},
        shop={"data": file, "eval_data": file},
    )
    assert bank.report["matched_rows"] == shop.report["matched_rows"] == 200
    assert bank.eval["samples"] == shop.report["matched_eval_rows"] == 200
    assert "left out 100 rows of --data that not all parties have" in shop.notes
    shared = write_csv(folder / "shared.csv", COLUMNS, rows=bank_rows[bank_rows >= 100])
    _, expected = train_here(folder / "joint", data=str(shared), batch_size=64, steps=None)
    assert equal(load(folder / "bank/saved.npz") | load(folder / "shop/saved.npz"), expected)


def test_the_order_of_rows_does_not_follow_the_files_of_the_labels_owner(folder):
    share_out(folder, COLUMNS)
    train_here(folder / "joint", steps=0, data=str(folder / "train.csv"))
    losses = []
    for rows in (slice(None), np.argsort(COLUMNS["click"])):
        write_csv(folder / "bank" / "train.csv", COLUMNS, f"id,{ADS['bank']}", rows)
        losses.append(train_apart(folder, init="../joint.npz", steps=1)[0].losses)
    assert losses[0] == losses[1]


def test_no_party_is_sent_an_id_that_it_lacks(folder):
    ids = np.random.default_rng(0).integers(2**61, 2**62, 400)
    for name, rows in (("bank", slice(300)), ("shop", slice(100, None))):
        write_csv(folder / name / "train.csv", COLUMNS | {"id": ids}, f"id,{ADS[name]}", rows)
    train_apart(
        folder, **{name: {"altering": partial(recorded, folder / f"{name}.sent")} for name in ADS}
    )

    def found_in(name):
        sent = (folder / f"{name}.sent").read_bytes()
        forms = ((own.tobytes(), own.byteswap().tobytes(), str(own).encode()) for own in ids)
        return [row for row, own in enumerate(forms) if any(form in sent for form in own)]

    assert (found_in("bank"), found_in("shop")) == (list(range(100, 300)), [])


def test_no_shared_id_is_an_error_on_both_sides(folder):
    share_out(folder, COLUMNS)
    write_csv(folder / "shop" / "train.csv", COLUMNS | {"id": NAMES})
    for error in train_apart(folder):
        assert isinstance(error, InputError) and "no id in common" in error.cause


@pytest.mark.parametrize(
    ("last", "message"),
    [("7", "sample 8 of train.csv and sample 400 of train.csv"), ("", "line 401: it has no value")],
)
def test_a_repeated_or_missing_id_is_refused_before_any_wait(folder, last, message):
    write_csv(folder / "shop/train.csv", COLUMNS | {"id": np.array([*map(str, range(399)), last])})
    error = run_here("train", folder / "shop" / "party-shop", own_options(folder)["shop"])
    assert isinstance(error, InputError) and message in error.cause


def test_a_bad_line_is_left_out_on_both_sides(folder):
    share_out(folder, COLUMNS)
    write_csv(folder / "shop/train.csv", COLUMNS | {"ad": np.append(COLUMNS["ad"][1:], 10**6)})
    bank, shop = train_apart(folder, shop={"max_bad_lines": 1})
    assert (bank.samples, shop.bad_lines) == (399, 1)
