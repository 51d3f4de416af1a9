import numpy as np
import pytest

from ampify import core
from ampify.core.errors import InputError

from support.exact_auc import exact_auc
from support.hash_tables import (
    KEY_OF,
    LAYOUTS,
    SPLIT,
    TABLE,
    assert_same,
    clicks,
    converted,
    keyed_ctr,
    one_pass,
    rows_by_key,
    saved,
)
from support.serving import served
from support.splitting import DATA, INIT, distance, load, train_here

layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
BIG = 2**63 + 5


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("ctr", "desc", {}),
        ("ctr", "pir", {}),
        ("ctr", "pir", {"servers": 2, "trainers": 2}),
        ("ctr", "desc", {"servers": 2, "trainers": 2, "mode": "geo", "k_steps": 3}),
        ("adam_lazy", "desc", {}),
        ("adam_lazy", "desc", {"servers": 3, "trainers": 2, "mode": "async"}),
        ("adam_lazy", "desc", {"level": "O1"}),
        ("adam_sparse", "pir", {}),
        ("adam_sparse", "pir", {"servers": 2}),
        ("momentum_sparse", "desc", {}),
        ("momentum_sparse", "desc", {"servers": 2}),
        ("sgd_sparse_clip", "desc", {}),
        ("sgd_sparse_clip", "pir", {"servers": 2, "level": "O1"}),
        ("adam_sparse", "pir", {"table_optimizer": "adagrad:lr=0.05"}),
        ("adam_sparse", "desc", {"table_optimizer": "adam", "servers": 2}),
    ],
)
def test_training_on_keys_equals_training_on_ids(name, format, options, tmp_path):
    data, init = keyed_ctr(tmp_path)
    plain = converted(name, tmp_path / "plain", format, **options)
    hashed = converted(name, tmp_path / "hashed", format, hash_tables="embedding.*", **options)
    _, expected = train_here(plain, init=INIT, steps=8)
    _, got = train_here(hashed, init=init, data=data, steps=8)
    rows = rows_by_key(got, TABLE)
    assert len(rows) == len(KEY_OF)
    got[TABLE] = np.array([rows[key] for key in KEY_OF.tolist()])
    for own in ({TABLE: expected[TABLE]}, expected):
        assert distance(got, own) <= 1e-4 * distance(load(INIT), own)


def test_a_new_row_follows_from_the_seed_and_the_key_in_any_layout(tmp_path):
    data, _ = keyed_ctr(tmp_path)
    dense = saved(tmp_path / "dense.npz", **{n: a for n, a in load(INIT).items() if n != TABLE})

    def trained(label, format, seed, **layout):
        folder = converted("ctr", tmp_path / label, format, hash_tables=TABLE, **layout)
        return train_here(folder, data=data, init=dense, grow=True, steps=3, seed=seed)

    _, alone = trained("alone", "desc", 1)
    result, split = trained("split", "pir", 1, **SPLIT)
    assert_same(split, alone, atol=1e-6)
    assert set(alone[f"{TABLE}.keys"]) == set(load(data)["ids"][:96].ravel())
    assert result.report["tables"][TABLE]["rows"] == len(alone[TABLE])
    assert np.abs(trained("other", "desc", 2)[1][TABLE] - alone[TABLE]).mean() > 0.01


@layouts
def test_small_ids_are_keys_like_any_other_and_a_whole_array_gives_them_rows(layout, tmp_path):
    folder = converted("plain", tmp_path / "out", **layout)
    _, got = one_pass(folder, data := clicks(tmp_path / "ids.npz", [1, 2, 63, 2]))
    assert (got["table.keys"].tolist(), got["table"].shape) == ([1, 2, 63], (3, 3))
    start = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    _, got = one_pass(folder, data, init=saved(tmp_path / "init.npz", table=start))
    assert got["table.keys"].tolist() == [*range(64)]
    assert np.flatnonzero((got["table"] != start).any(axis=1)).tolist() == [1, 2, 63]


@layouts
def test_a_key_has_no_row_until_it_has_occurred_often_enough(layout, tmp_path):
    folder = converted("count", tmp_path / "out", **layout)
    ids = [BIG, BIG, 7, 0, 7, 9, 0, 0, BIG, 0, 0, 0, BIG, BIG, BIG, BIG]
    result, got = one_pass(folder, clicks(tmp_path / "data.npz", ids, np.ones(16)))
    assert got["table.keys"].tolist() == [BIG]
    assert result.report["tables"]["table"]["waiting"] == 2
    # Zeros make a score of one half, since the layer after them has no bias.
    assert result.losses[:3] == pytest.approx([np.log(2)] * 3)
    assert result.losses[3] != pytest.approx(np.log(2))


def test_the_zeros_of_a_whole_array_are_ids_that_were_not_admitted(tmp_path):
    folder, data = converted("count", tmp_path / "out"), clicks(tmp_path / "d.npz", [6, 7, 8, 9])
    table = np.zeros((64, 3), "float32")
    table[5] = 1
    _, got = one_pass(folder, data, init=saved(tmp_path / "init.npz", table=table))
    assert got["table.keys"].tolist() == [5]


def test_each_occurrence_admits_a_key_with_the_entrys_chance(tmp_path):
    keys = np.arange(4000, dtype=np.uint64) + BIG
    data = clicks(tmp_path / "data.npz", np.append(keys, keys[2000:]))
    found = [
        one_pass(converted("probability", tmp_path / name, **layout), data, 500)[1]["table.keys"]
        for name, layout in LAYOUTS.items()
    ]
    assert found[0].tolist() == found[1].tolist()
    assert np.isin(keys[:2000], found[0]).mean() == pytest.approx(0.25, abs=0.04)
    assert np.isin(keys[2000:], found[0]).mean() == pytest.approx(1 - 0.75**2, abs=0.04)


@layouts
def test_an_entry_names_the_shows_and_clicks_even_where_no_op_reads_them(layout, tmp_path):
    folder = converted("show_click", tmp_path / "out", **layout)
    ids, click = [BIG, BIG, 7, 8], [1, 1, 0, 1]
    data = clicks(tmp_path / "data.npz", ids, click, views=np.array([2, 3, 4, 1]))
    (text := tmp_path / "data.txt").write_text(f"ids:{BIG} click:1 views:5\nids:7 click:0\n")
    for given, shows, clicked in [
        (data, [4, 1, 5], [0, 1, 2]),
        (clicks(tmp_path / "unviewed.npz", ids, click), [1, 1, 2], [0, 1, 2]),
        (text, [1, 5], [0, 1]),
    ]:
        _, got = one_pass(folder, given, show_click_decay=1)
        assert (got["table.shows"].tolist(), got["table.clicks"].tolist()) == (shows, clicked)


@pytest.mark.parametrize(
    "options", [{}, {"level": "O2"}, {"servers": 2, "trainers": 2, "level": "O2"}]
)
def test_the_two_columns_of_a_continuous_value_model_count_and_are_not_trained(options, tmp_path):
    folder = converted("counters", tmp_path / "out", init_loss_scaling=8, **options)
    (data := tmp_path / "data.txt").write_text(
        f"ids:{BIG} ids:7 click:1\nids:7 click:0 show:2\n" * 4
    )
    _, first = one_pass(folder, data, 2)
    assert first["table"][:, :2].tolist() == [[12, 4], [4, 4]]
    _, second = one_pass(folder, data, 2, init=saved(tmp_path / "first.npz", **first))
    assert second["table"][:, :2].tolist() == [[24, 8], [8, 8]]
    assert (second["table"][:, 2:] != first["table"][:, 2:]).all()


@pytest.mark.parametrize(
    ("name", "glob", "message"),
    [
        ("ctr", "nothing*", "matches no table"),
        ("adam", TABLE, "it is not sparse=True"),
        ("tied", "words", "reads all of it"),
        ("lamb_table", "words", "unless --table-optimizer"),
    ],
)
@layouts
def test_a_table_that_cannot_be_hashed_is_refused(name, glob, message, layout, tmp_path):
    with pytest.raises(InputError, match=message):
        converted(name, tmp_path / "out", hash_tables=glob, **layout)


def test_keys_for_a_plain_table_are_refused_with_the_flag_that_takes_them(tmp_path):
    folder, (data, init) = converted("ctr", tmp_path / "out"), keyed_ctr(tmp_path)
    for options in ({"data": data}, {"init": init}, {"evict_below": 1}):
        with pytest.raises(InputError) as refusal:
            train_here(folder, **options)
        assert "--hash-tables" in refusal.value.remedy


@layouts
def test_the_served_model_finds_each_keys_row_and_zeros_for_others(layout, format, tmp_path):
    folder = converted("adam", tmp_path / "out", format, **layout)
    hashed = converted("ctr", tmp_path / "hashed", format, hash_tables="*", **layout)
    data, _ = keyed_ctr(tmp_path)
    result, got = train_here(hashed, data=str(data), steps=2, eval_data=str(data), batch_size=64)
    core.export(hashed, hashed.with_suffix(".npz"), tmp_path / "by_key")
    rows = rows_by_key(got, TABLE)
    assert len(rows) < len(KEY_OF)
    got[TABLE] = np.stack([rows.get(key, np.zeros(8, np.float32)) for key in KEY_OF.tolist()])
    del got[f"{TABLE}.keys"]
    core.export(folder, saved(tmp_path / "by_id.npz", **got), tmp_path / "by_id")
    batch = load(DATA)
    (scores,) = served(tmp_path / "by_key", batch | {"ids": KEY_OF[batch["ids"]].view(np.int64)})
    np.testing.assert_allclose(scores, served(tmp_path / "by_id", batch)[0], atol=1e-6)
    auc = exact_auc(scores, batch["label"])
    assert result.evals[-1]["auc"] == pytest.approx(auc, abs=1e-3)


@layouts
def test_a_table_has_its_own_optimizer(layout, format, tmp_path):
    def moved(name, **options):
        folder = converted("adam_lazy", tmp_path / name, format, **layout, **options)
        got = train_here(folder, init=INIT, steps=1)[1]
        return {name: array - got[name] for name, array in load(INIT).items()}

    own, adam = moved("sgd", table_optimizer="sgd:learning_rate=100"), moved("adam")
    gradient = own.pop(TABLE) / 100
    assert_same(own, {name: adam[name] for name in own})
    adagrad = moved(
        "adagrad", table_optimizer="adagrad:learning_rate=1,initial_accumulator_value=0.01"
    )
    np.testing.assert_allclose(adagrad[TABLE], gradient / np.sqrt(0.01 + gradient**2), atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "show_click"])
def test_a_row_cache_changes_nothing(name, tmp_path):
    (data := tmp_path / "data.txt").write_text(
        "".join(f"ids:{2**64 - 1 - n * n % 23} click:{n % 2}\n" for n in range(96))
    )
    expected = one_pass(converted(name, tmp_path / "plain", **SPLIT), data)[1]
    cached = converted(name, tmp_path / "cached", cache_rows=6, **SPLIT)
    assert_same(one_pass(cached, data)[1], expected, atol=1e-6)
