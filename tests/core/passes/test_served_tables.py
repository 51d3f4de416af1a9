import numpy as np
import pytest

from ampify import core
from ampify.core.formats.arrays import Lod

from support.hash_tables import (
    KEY_OF,
    TABLE,
    clicks,
    converted,
    keyed_ctr,
    one_pass,
    rows_by_key,
    saved,
)
from support.serving import served
from support.splitting import load, train_here

BIG = 2**63 + 5


def answers(folder, params, batch):
    output = folder.with_name("served")
    core.export(folder, params, output, force=True)
    return served(output, batch)[0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("layout", [{}, {"servers": 2, "level": "O2"}])
@pytest.mark.parametrize("format", ["desc", "pir"])
def test_the_stock_predictor_takes_keys_and_reads_zeros_for_unseen_ones(format, layout, tmp_path):
    data, _ = keyed_ctr(tmp_path)
    folder = converted("ctr", tmp_path / "hashed", format, hash_tables=TABLE, **layout)
    _, got = train_here(folder, data=data, steps=2, checkpoint=tmp_path / "run")
    rows = rows_by_key(got, TABLE)
    whole = np.array([rows.get(key, np.zeros(8, "float32")) for key in KEY_OF.tolist()])
    batch = {"dense": load(data)["dense"][:200], "ids": np.arange(1200).reshape(-1, 6) % 1000}
    assert 0.05 < whole.any(axis=1).mean() < 0.95
    del got[f"{TABLE}.keys"]
    plain = converted("ctr", tmp_path / "plain", format)
    expected = answers(plain, saved(tmp_path / "whole.npz", **got | {TABLE: whole}), batch)
    batch["ids"] = KEY_OF[batch["ids"]].view(np.int64)
    for params in (folder.with_suffix(".npz"), tmp_path / "run"):
        np.testing.assert_array_equal(answers(folder, params, batch), expected)


@pytest.mark.parametrize("layout", [{}, {"servers": 2}])
def test_evaluation_scores_what_is_served_and_admits_nothing(layout, tmp_path):
    folder = converted("plain", tmp_path / "out", **layout)
    held_out = clicks(tmp_path / "held_out.npz", [BIG, 7, 8, 2**40, 0, BIG])
    batch = load(held_out)
    for ids in ([BIG, 7, BIG, 9], [1, 7, 1, 9]):
        data = clicks(tmp_path / "data.npz", ids)
        run = tmp_path / f"run-{ids[0]}"
        result, got = one_pass(folder, data, eval_data=held_out, checkpoint=run, seed=3)
        assert result.report["tables"]["table"]["rows"] == 3
        for params in (folder.with_suffix(".npz"), run):
            score = answers(folder, params, {"ids": batch["ids"].view(np.int64)})
            loss = -np.log(np.where(batch["click"], score, 1 - score)).mean()
            assert result.eval["loss"] == pytest.approx(loss, rel=1e-5)
            assert score[3] == score[4] == 0.5
            assert (score[2] == 0.5) == ("table.keys" in got)


def test_sequences_counters_and_a_row_for_the_padding_are_served(tmp_path):
    folder, rows = (
        converted("counters", tmp_path / "out"),
        np.arange(15, dtype="float32").reshape(3, 5),
    )
    head = np.full((5, 1), 0.02, "float32")
    keys = np.array([-(2**63), 0, 2**63 - 1])
    params = saved(tmp_path / "params.npz", table=rows, head=head, **{"table.keys": keys})
    ids = Lod(np.array([[*keys, 5, keys[2]]]).T, ((0, 2, 5),))
    ones = np.ones((2, 1), "float32")
    pooled = np.array([rows[0], 2 * rows[2]])
    pooled[:, :2] = np.log1p(pooled[:, :2])
    pooled[:, 1] -= pooled[:, 0]
    got = answers(folder, params, {"ids": ids, "show": ones, "click": ones})
    np.testing.assert_allclose(got, sigmoid(pooled @ head), rtol=1e-5)


def test_a_table_without_rows_is_served(tmp_path):
    folder = converted("count", tmp_path / "out")
    _, got = one_pass(folder, clicks(tmp_path / "data.npz", [BIG, 1, 2, 3]))
    assert got["table"].shape == (0, 3)
    ids = np.array([[-(2**63)], [1], [2**63 - 1]])
    assert (answers(folder, folder.with_suffix(".npz"), {"ids": ids}) == 0.5).all()
