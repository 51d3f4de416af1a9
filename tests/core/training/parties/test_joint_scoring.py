import csv

import numpy as np
import pytest

from ampify import core
from ampify.core.errors import InputError

from support.parties import (
    ADS,
    ads_columns,
    convert_apart,
    predict_apart,
    run_here,
    share_out,
    train_apart,
    write_csv,
)
from support.splitting import load, programs

COLUMNS = ads_columns(300) | {"id": np.array([f"customer {n}" for n in range(300)])}


def export_own(folder, name, params):
    home = folder / name
    core.export(home / f"party-{name}", home / params, home / "served", force=True)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def folder(tmp_path, request):
    convert_apart(tmp_path, format=getattr(request, "param", "pir"), level="O2")
    share_out(tmp_path, COLUMNS)
    train_apart(tmp_path, save="own.npz")
    for name in ADS:
        export_own(tmp_path, name, "own.npz")
    return tmp_path


@pytest.mark.parametrize(
    "folder", [pytest.param("desc", marks=pytest.mark.slow), "pir"], indirect=True
)
def test_only_the_labels_owner_gets_the_scores_of_the_whole_model(folder):
    rng = np.random.default_rng(0)
    write_csv(folder / "bank/new.csv", COLUMNS, "id,site,dense", own := rng.permutation(250))
    write_csv(folder / "shop/new.csv", COLUMNS, "id,user,ad", 50 + rng.permutation(250))
    bank, shop = predict_apart(folder, data="new.csv", output="scores.csv", bank={"keep": "site"})
    assert (bank["matched_rows"], shop["matched_rows"], shop["output"]) == (200, 200, None)
    assert not (folder / "shop" / "scores.csv").exists()
    assert bank["warnings"] == ["50 rows that not all parties have got no score"]

    np.savez(folder / "all.npz", **load(folder / "bank/own.npz"), **load(folder / "shop/own.npz"))
    core.export(folder / "joint", folder / "all.npz", folder / "served")
    shared = write_csv(folder / "shared.csv", COLUMNS, rows=own[own >= 50])
    options = {"data": shared, "output": folder / "scores.csv", "keep": "id,site"}
    run_here("predict", folder / "served", options)
    got, expected = rows_of(folder / "bank/scores.csv"), rows_of(folder / "scores.csv")
    assert [(r["id"], r["site"]) for r in got] == [(r["id"], r["site"]) for r in expected]
    assert np.allclose(*([float(r["score"]) for r in rows] for rows in (got, expected)), atol=1e-6)


@pytest.mark.slow
def test_a_party_is_warned_of_its_ids_that_have_no_row(folder):
    share_out(folder, COLUMNS | {"ad": COLUMNS["ad"] + 100}, "new")
    _, shop = predict_apart(folder, data="new.csv", bank={"output": "scores.csv"})
    assert shop["warnings"] == ["300 ids of ad lay outside its table, and read zeros"]


@pytest.mark.slow
def test_parts_of_different_steps_are_refused_and_a_part_alone_is(folder):
    train_apart(folder, steps=1, save="early.npz")
    export_own(folder, "shop", "early.npz")
    for error in predict_apart(folder, bank={"output": "scores.csv"}):
        assert isinstance(error, InputError) and "weights of step" in error.cause
    alone = run_here("predict", folder / "bank" / "served", {"data": folder / "train.csv"})
    assert isinstance(alone, InputError) and "needs --listen" in alone.cause


def test_a_party_with_nothing_but_the_label_scores_anothers_sequences(tmp_path):
    party = {"bank": "label", "shop": "ids"}
    convert_apart(tmp_path, programs("sequences", "desc"), party)
    ids = np.array([" ".join("123"[: 1 + row % 3]) for row in range(100)])
    share_out(
        tmp_path, {"id": np.arange(100), "ids": ids, "label": np.arange(100) % 2}, party=party
    )
    assert train_apart(tmp_path, checkpoint="run")[0].details["label_leak_auc"]
    for name in party:
        export_own(tmp_path, name, "run")
    predict_apart(tmp_path, bank={"output": "scores.csv"})
    scores = np.array([float(row["score"]) for row in rows_of(tmp_path / "bank" / "scores.csv")])
    assert np.allclose(scores[3:], scores[:-3]) and len(set(scores[:3])) == 3
