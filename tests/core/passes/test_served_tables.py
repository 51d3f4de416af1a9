import numpy as np
import pytest

from ampify import core
from ampify.core.formats.arrays import Lod
from ampify.core.formats.programs import serialise_program
from ampify.core.formats.tensors import encode_tensor
from ampify.core.passes.served_tables import guard_lookups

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
from support.paths import SUFFIX
from support.serving import served
from support.splitting import DATA, INIT, load, train_here
from support.text_programs import program_of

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


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize("padding", [-1, 1])
def test_an_id_outside_its_table_reads_an_empty_row(padding, dtype, format, tmp_path):
    height = 2**24 + 2 if (padding, dtype) == (-1, "int64") else 4
    model = program_of(
        f"""
        ids = feed([-1, 2], "{dtype}")
        table = weight([4, 1])
        rows = embedding(ids, table, padding_idx={padding}, as_shape=[-1, 2, 1])
        fetch(rows)
        """,
        format,
    )
    model.persistables()["table"].shape = (height, 1)
    guard_lookups(model, ())
    table = np.zeros((height, 1), "float32")
    table[[0, 1, -1], 0] = 5, 6, 7
    (tmp_path / f"inference{SUFFIX[format]}").write_bytes(serialise_program(model))
    (tmp_path / "inference.pdiparams").write_bytes(encode_tensor(table))
    far = np.iinfo(dtype)
    ids = np.array([[0, 1], [height - 1, height], [-1, -7], [far.min, far.max]], dtype)
    (rows,) = served(tmp_path, {"ids": ids})
    assert rows[..., 0].tolist() == [[5, 0 if padding == 1 else 6], [7, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("layout", [{}, {"servers": 2}])
def test_an_export_scores_all_ids_outside_the_table_alike(layout, format, tmp_path):
    folder = converted("ctr", tmp_path / "out", format, **layout)
    weights = load(INIT)
    weights[TABLE][5] = 0
    ids = np.repeat([[5], [1000], [-1], [4_000_000_000], [6]], 6, axis=1)
    batch = {"ids": ids, "dense": load(DATA)["dense"][[0] * 5]}
    *empty, other = answers(folder, saved(tmp_path / "weights.npz", **weights), batch).ravel()
    assert empty == pytest.approx([empty[0]] * 4, abs=1e-7)
    assert other != pytest.approx(empty[0], abs=1e-5)
