"""`--cache-rows`, against the same split without it."""

import numpy as np
import pytest

from ampify import core
from ampify.core.training.roles.server import Server
from ampify.core.training.strategies.row_cache import RowCache

from support.in_process import in_process  # noqa: F401
from support.splitting import DATA, INIT, distance, load, programs, split, train_here

DECAY = {"lr_schedule": "exponential:gamma=0.5,decay_steps=4"}


def with_and_without(folder, name, format, rows, converting, **training):
    """Each one's result and weights."""
    for own, cache in (("cached", {"cache_rows": rows}), ("plain", {})):
        split(name, format, folder / own, **{"trainers": 1} | converting | cache)
    return [train_here(folder / own, **training) for own in ("cached", "plain")]


def apart(got, expected, start=INIT):
    return distance(got, expected) / distance(load(start), expected)


@pytest.mark.parametrize(
    ("name", "format", "rows", "converting"),
    [
        ("ctr", "pir", 1, DECAY),
        ("ctr", "desc", 300, {"level": "O1", "init_loss_scaling": 2**24}),
        ("adam_lazy", "desc", 300, DECAY),
        ("adam_lazy", "pir", 300, {}),
        ("adagrad_sparse", "desc", 10**6, {"mode": "async"}),
        ("momentum_sparse", "desc", 300, {}),
        ("sgd_sparse_clip", "desc", 300, {}),
    ],
)
def test_one_trainer_ends_as_without_a_cache(name, format, rows, converting, tmp_path):
    (cached, got), (plain, expected) = with_and_without(
        tmp_path, name, format, rows, converting, init=INIT, steps=30
    )
    assert apart(got, expected) < 1e-4
    assert cached.losses == pytest.approx(plain.losses, rel=1e-5)
    assert cached.skipped_steps == plain.skipped_steps
    assert plain.details["cache_hit_rate"] is None


def test_padding_and_computed_ids_pass_through_it(tmp_path):
    (_, got), (_, expected) = with_and_without(tmp_path, "lookups", "desc", 300, {})
    train_here(tmp_path / "plain", steps=0)
    assert apart(got, expected, tmp_path / "plain.npz") < 1e-4


def test_it_holds_no_more_rows_than_asked_and_fetches_them_early(tmp_path, monkeypatch):
    held, waits, push = [], [], RowCache.push

    def watched(client, pushed):
        waits.append(bool(client._arriving))
        push(client, pushed)
        held.append(client._held())

    monkeypatch.setattr(RowCache, "push", watched)
    split("adam_lazy", "desc", tmp_path / "split", trainers=1, cache_rows=200)
    train_here(tmp_path / "split", batch_size=8, steps=60)
    assert 180 < max(held) <= 200
    assert any(waits)


def test_evaluation_and_checkpoints_see_the_cached_rows(tmp_path):
    watching = {"init": INIT, "eval_data": str(DATA), "eval_every": 10, "batch_size": 256}
    (cached, _), (plain, expected) = with_and_without(
        tmp_path, "adam_lazy", "desc", 900, {}, **watching
    )
    assert [e["loss"] for e in cached.evals] == pytest.approx([e["loss"] for e in plain.evals])
    run = {"batch_size": 256, "checkpoint": tmp_path / "run"}
    train_here(tmp_path / "cached", init=INIT, steps=7, **run)
    train_here(tmp_path / "plain", steps=13, resume=True, **run)
    _, got = train_here(tmp_path / "cached", resume=True, **run)
    assert apart(got, expected) < 1e-4


@pytest.mark.parametrize("trainers", [1, 2])
def test_on_zipf_ids_table_traffic_falls_to_a_quarter(trainers, tmp_path):
    data = load(DATA)
    data["ids"] = np.random.default_rng(0).zipf(1.5, data["ids"].shape) % 1000
    np.savez(tmp_path / "zipf.npz", **data)
    training = {"data": str(tmp_path / "zipf.npz"), "steps": 100, "batch_size": 64, "init": INIT}
    (cached, weights), (plain, _) = with_and_without(
        tmp_path, "ctr", "desc", 500, {"trainers": trainers, "mode": "async"}, **training
    )
    dense = 2 * sum(own.nbytes for name, own in weights.items() if name != "embedding.weight")
    ours, theirs = (sum(each.details["traffic"].values()) - dense for each in (cached, plain))
    assert ours < theirs / 4
    assert cached.details["cache_hit_rate"] == pytest.approx(1 - ours / theirs, abs=0.01)
    assert np.mean(cached.losses[-20:]) == pytest.approx(np.mean(plain.losses[-20:]), rel=0.02)


def test_with_several_trainers_no_row_is_staler_than_the_bound(tmp_path, monkeypatch):
    """No row is read more than 5 steps after it was fetched, or written back later than that."""
    clients, fetched, unwritten = [], {}, {}
    pull, read, write = RowCache.pull, Server.read_rows, Server.write_rows

    def keys(server, rows):
        number = [handle.hosted for handle in clients[-1]._servers].index(server)
        return [(clients[-1], 2 * row + number) for row in rows]

    def reading(server, table, rows):
        fetched.update(dict.fromkeys(keys(server, rows), clients.count(clients[-1])))
        return read(server, table, rows)

    def writing(server, table, rows, *rest):
        for key in keys(server, rows):
            unwritten.pop(key, None)
        write(server, table, rows, *rest)

    def pulling(client, ids, task):
        clients.append(client)
        pulled, step = pull(client, ids, task), clients.count(client)
        for row in ids["embedding.weight"]:
            assert step - fetched[client, row] < 5
            unwritten.setdefault((client, row), step)
        assert all(step - first < 5 for (own, _), first in unwritten.items() if own is client)
        return pulled

    for kind, name, spy in ((Server, "read_rows", reading), (Server, "write_rows", writing)):
        monkeypatch.setattr(kind, name, spy)
    monkeypatch.setattr(RowCache, "pull", pulling)
    split("adam_lazy", "desc", tmp_path / "split", mode="async", cache_rows=999, cache_staleness=5)
    train_here(tmp_path / "split", steps=23)
    assert len(clients) == 46


def test_the_movements_of_several_trainers_add_up(tmp_path):
    settings = {"trainers": 2, "mode": "async", "learning_rate": 1e-3}
    (_, got), (_, expected) = with_and_without(tmp_path, "ctr", "desc", 999, settings, init=INIT)
    assert apart(got, {"embedding.weight": expected["embedding.weight"]}) < 0.01


def test_a_fault_in_the_data_comes_with_its_batch(tmp_path):
    split("ctr", "desc", tmp_path / "split", trainers=1, cache_rows=300)
    (tmp_path / "short.py").write_text(
        "from support.batches import unequal\n"
        "def batches(rank, trainers):\n"
        "    yield from unequal(rank, trainers)\n"
        "    raise OSError('the disk is gone')\n"
    )
    run = {"checkpoint": tmp_path / "run", "checkpoint_every": 8}
    with pytest.raises(core.InputError, match="the disk is gone"):
        train_here(tmp_path / "split", data=f"{tmp_path}/short.py:batches", **run)
    assert len(list((tmp_path / "run").glob("step-8-*"))) == 1


def test_verify_steps_through_the_cache(tmp_path):
    split("adam_lazy", "desc", tmp_path, trainers=1, cache_rows=300)
    main = programs("adam_lazy", "desc")[0]
    assert core.verify(main, tmp_path, inputs=DATA, steps=4).error < 1e-4


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("ctr", {}, "sync mode forbids"),
        ("ctr", {"mode": "geo"}, "has its rows already"),
        ("ctr", {"runtime": "fleet"}, "runs on Ray"),
        ("momentum_sparse", {"mode": "async"}, "each trainer would repeat"),
        ("lamb_table", {"trainers": 1}, "needs all of it"),
        ("cnn_train", {"trainers": 1}, "no sparse table"),
    ],
)
def test_what_a_cache_cannot_do_is_refused(name, options, why, tmp_path):
    with pytest.raises(core.InputError, match=why):
        split(name, "desc", tmp_path, cache_rows=100, **options)
