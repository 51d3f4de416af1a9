"""Days, deltas and checkpoints."""

import numpy as np
import pytest

from ampify import core
from ampify.core.errors import InputError

from support.hash_tables import LAYOUTS, SPLIT, assert_same, clicks, converted, one_pass, saved
from support.splitting import load

layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
BIG = 2**63 + 5
KEYS = np.random.default_rng(0).integers(1, 2**64, 60, np.uint64)


def day(folder, number):
    """Each shares half of its keys with the day before."""
    random = np.random.default_rng(number)
    ids = random.choice(KEYS[10 * number : 10 * number + 20], 48)
    return clicks(folder / f"day-{number}.npz", ids, random.integers(0, 2, 48))


@layouts
def test_shows_and_clicks_decay_and_a_low_score_evicts(layout, tmp_path):
    folder = converted("show_click", tmp_path / "out", **layout)
    data = clicks(tmp_path / "data.npz", [BIG, 7, 7, 7, 7, 8, 9, 9], [1, 0, 0, 0, 0, 0, 0, 0])
    result, got = one_pass(folder, data, show_click_decay=0.5, evict_below=0.1)
    assert got["table.keys"].tolist() == [7, 9, BIG]
    assert (got["table.shows"].tolist(), got["table.clicks"].tolist()) == ([2, 1, 0.5], [0, 0, 0.5])
    assert result.report["tables"]["table"]["evicted"] == 1


@layouts
def test_a_key_unseen_for_days_is_evicted_and_then_starts_anew(layout, tmp_path):
    folder, held = converted("plain", tmp_path / "out", **layout), []
    for number, ids in enumerate([[BIG, 7], [7, 8], [7, 9], [7, BIG]]):
        data = clicks(tmp_path / f"day-{number}.npz", ids)
        run = {"checkpoint": tmp_path / "run", "resume": number > 0}
        _, got = one_pass(folder, data, 2, evict_after_days=2, **run)
        held.append(dict(zip(got["table.keys"].tolist(), got["table.shows"], strict=True)))
    assert held[1:] == [{7: 2, 8: 1, BIG: 1}, {7: 3, 8: 1, 9: 1}, {7: 4, 9: 1, BIG: 1}]


def test_running_a_finished_day_again_ages_nothing_and_writes_the_same_delta(tmp_path):
    folder, delta = converted("plain", tmp_path / "out"), tmp_path / "delta.npz"
    options = {"checkpoint": tmp_path / "run", "save_delta": delta, "show_click_decay": 0.5}
    one_pass(folder, day(tmp_path, 0), **options)
    _, first = one_pass(folder, data := day(tmp_path, 1), resume=True, **options)
    written = load(delta)
    assert_same(one_pass(folder, data, resume=True, **options)[1], first)
    assert_same(load(delta), written)


@pytest.mark.parametrize(
    ("name", "layout", "ageing", "by"),
    [
        ("plain", {}, {}, "init"),
        ("plain", SPLIT, {"evict_after_days": 1}, "checkpoint"),
        ("count", {}, {"show_click_decay": 0.5, "evict_below": 0.1}, "checkpoint"),
        ("count", SPLIT, {"show_click_decay": 0.5, "evict_below": 0.1}, "init"),
    ],
)
def test_a_base_and_its_deltas_equal_a_full_save(name, layout, ageing, by, tmp_path):
    folder = converted(name, tmp_path / "out", **layout)
    ageing = ageing | ({"checkpoint": tmp_path / "run"} if by == "checkpoint" else {})
    _, full = one_pass(folder, day(tmp_path, 0), **ageing)
    files, evicted = [saved(tmp_path / "base.npz", **full)], 0
    for number in (1, 2, 3):
        start = {"resume": True} if by == "checkpoint" else {"init": list(files)}
        files.append(tmp_path / f"delta-{number}.npz")
        before, data = set(full["table.keys"]), day(tmp_path, number)
        _, full = one_pass(folder, data, save_delta=files[-1], **start, **ageing)
        delta, now = load(files[-1]), set(full["table.keys"])
        assert set(delta["table.keys"]) == now & set(load(data)["ids"].ravel())
        assert set(delta["table.evicted"]) == before - now
        evicted += len(before - now)
    assert bool(evicted) == bool(ageing)
    core.export(folder, files, tmp_path / "joined")
    core.export(folder, saved(tmp_path / "full.npz", **full), tmp_path / "full")
    joined, whole = (
        (tmp_path / n / "inference.pdiparams").read_bytes() for n in ("joined", "full")
    )
    assert joined == whole
    ageing.pop("checkpoint", None)
    expected = one_pass(folder, data, steps=0, init=tmp_path / "full.npz", **ageing)[1]
    assert_same(one_pass(folder, data, steps=0, init=files, **ageing)[1], expected)


def test_a_first_runs_delta_needs_no_base(tmp_path):
    folder, delta = converted("plain", tmp_path / "out"), tmp_path / "delta.pdparams"
    _, full = one_pass(folder, data := day(tmp_path, 0), save_delta=delta)
    result, got = one_pass(folder, data, init=delta, steps=0)
    assert_same(got, full)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("name", "first", "second", "on_disk"),
    [("count", {}, SPLIT, False), ("probability", SPLIT, {"servers": 2}, True)],
)
def test_another_layout_goes_on_as_if_nothing_had_stopped(name, first, second, on_disk, tmp_path):
    before, after = (
        converted(name, tmp_path / label, **layout)
        for label, layout in (("first", first), ("second", second))
    )
    init = saved(tmp_path / "init.npz", head=np.ones((3, 1), "float32"))
    data, run = day(tmp_path, 0), {"checkpoint": tmp_path / "run"}
    _, expected = one_pass(before, data, init=init, grow=True, seed=5)
    stopped, _ = one_pass(before, data, init=init, grow=True, seed=5, steps=7, **run)
    assert stopped.report["tables"]["table"]["waiting"]
    disk = {"table_dir": tmp_path / "rows"} if on_disk else {}
    assert_same(one_pass(after, data, seed=5, resume=True, **run, **disk)[1], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"table.keys": np.array([1, 1])}, "the key 1 twice"),
        ({"table.keys": np.array([1.0, 2.0])}, "holds table.keys as float64"),
        ({"table.keys": np.array([1, 2, 3])}, "for each of its 3 keys"),
        ({}, "and there are no keys"),
        ({"table.keys": np.array([1, 2]), "table.shows": np.ones(3)}, "holds table.shows as"),
        ({"table.keys": np.array([1, 2]), "table.decays": np.array([2.0])}, "no factor from 0"),
        ({"table.keys": np.array([1, 2]), "table": np.full((2, 3), np.nan)}, "NaN or infinity"),
    ],
)
def test_rows_that_do_not_fit_their_keys_are_refused(arrays, message, tmp_path):
    init = saved(tmp_path / "init.npz", **{"table": np.ones((2, 3))} | arrays)
    with pytest.raises(InputError, match=message):
        one_pass(converted("plain", tmp_path / "out"), day(tmp_path, 0), init=init)


def test_rows_without_their_counts_are_not_evicted_by_score(tmp_path):
    folder = converted("plain", tmp_path / "out")
    _, first = one_pass(folder, day(tmp_path, 0), checkpoint=tmp_path / "run")
    with pytest.raises(InputError, match="no shows or clicks for table"):
        one_pass(
            folder, day(tmp_path, 1), init=saved(tmp_path / "init.npz", **first), evict_below=0.1
        )
    _, got = one_pass(folder, day(tmp_path, 1), init=tmp_path / "run", evict_below=0.1)
    assert set(first["table.keys"]) < set(got["table.keys"])
