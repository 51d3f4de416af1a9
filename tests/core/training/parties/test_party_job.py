import json
import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core.checkpoint.run_folder import RunFolder
from ampify.core.errors import InputError

from support.built_programs import save_training
from support.parties import (
    ADS,
    ads_columns,
    convert_apart,
    own_options,
    run_here,
    share_out,
    train_apart,
    write_csv,
)
from support.running import run_model
from support.splitting import distance, equal, load, train_here

COLUMNS, HELD_OUT = ads_columns(500), ads_columns(150, seed=1)


def prepared(folder, **options):
    convert_apart(folder, **options)
    share_out(folder, COLUMNS, party=options.get("party", ADS))
    share_out(folder, HELD_OUT, "test", party=options.get("party", ADS))
    return folder


@pytest.fixture
def folder(tmp_path):
    return prepared(tmp_path)


def saved(folder, names=tuple(ADS), file="own.npz"):
    parts = [load(folder / name / file) for name in names]
    assert sum(map(len, parts)) == len({name for part in parts for name in part})
    return {name: array for part in parts for name, array in part.items()}


def trial(folder, **options):
    job = {"data": str(folder / "train.csv"), "batch_size": 64, "steps": None} | options
    return train_here(folder / "joint", **job)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("pir", {}),
        ("desc", {"level": "O2", "micro_batches": 3, "init_loss_scaling": 2.0**22}),
        pytest.param("pir", {"level": "O1", "hash_tables": "user*,site*"}, marks=pytest.mark.slow),
    ],
)
def test_without_noise_the_parties_end_as_one_command_does(tmp_path, format, options):
    folder, job = prepared(tmp_path, format=format, **options), {"epochs": 2, "shuffle": True}
    bank, shop = train_apart(
        folder, save="own.npz", eval_data="test.csv", eval_every=8, label_privacy="off", **job
    )
    expected, weights = trial(folder, eval_data=str(folder / "test.csv"), eval_every=8, **job)
    assert (bank.losses, bank.evals) == (expected.losses, expected.evals)
    assert equal(saved(folder), weights)
    assert bank.skipped_steps == shop.skipped_steps == expected.skipped_steps
    assert bool(bank.skipped_steps) == ("init_loss_scaling" in options)
    assert bank.details["label_leak_auc"] == expected.details["label_leak_auc"] > 0.9
    assert bank.details["crossing_bytes"] == shop.details["crossing_bytes"] > 0


def clipped_towers(paddle):
    """Three towers, clipped by their global norm."""
    nn, towers = paddle.nn, []
    for name in "abc":
        feed = paddle.static.data(f"{name}_columns", [-1, 3], "float32")
        weights = {"weight_attr": f"{name}_tower.w", "bias_attr": f"{name}_tower.b"}
        towers.append(paddle.tanh(nn.Linear(3, 4, **weights)(feed)))
    label = paddle.static.data("outcome", [-1, 1], "float32")
    logit = nn.Linear(12, 1, "top.w", "top.b")(paddle.concat(towers, 1))
    loss = nn.functional.binary_cross_entropy_with_logits(logit, label)
    paddle.optimizer.Adam(0.01, grad_clip=nn.ClipGradByGlobalNorm(0.05)).minimize(loss)


@pytest.mark.slow
def test_three_parties_with_other_rows_end_as_the_unsplit_program_does(tmp_path):
    party = {"a": "a_columns,outcome", "b": "b_columns", "c": "c_columns"}
    model = save_training(clipped_towers, tmp_path / "model")
    folder = convert_apart(tmp_path, (model / "main.json", model / "startup.json"), party)
    rng, names = np.random.default_rng(0), tuple(party)
    columns = {f"{name}_columns": rng.normal(size=(300, 3)).round(2) for name in party}
    columns |= {"outcome": rng.integers(0, 2, 300), "id": np.arange(300)}
    share_out(folder, columns, party=party)
    write_csv(folder / "b" / "train.csv", columns, "id,b_columns", slice(299, 49, -1))
    write_csv(folder / "c" / "train.csv", columns, "id,c_columns", slice(0, 250))
    write_csv(folder / "train.csv", columns, rows=slice(50, 250))
    results = train_apart(folder, names, save="own.npz", a={"label_privacy": "off"})
    assert [result.details["matched_rows"] for result in results] == [200] * 3
    core.convert(model, folder / "whole", level="O0")
    np.savez(folder / "start.npz", **(start := trial(folder, steps=0)[1]))
    job = {"data": str(folder / "train.csv"), "batch_size": 64, "steps": None}
    _, expected = train_here(folder / "whole", init=folder / "start.npz", **job)
    assert distance(saved(folder, names), expected) < 1e-4 * distance(start, expected)
    for own, foreign in (("a", "b_ c_"), ("b", "a_ c_ top. outcome"), ("c", "a_ b_ top. outcome")):
        held = b"".join(p.read_bytes() for p in (folder / own / f"party-{own}").iterdir()).decode()
        assert [word for word in foreign.split() if f'"{word}' in held] == []


@pytest.mark.parametrize("format", ["desc", "pir"])
def test_a_partys_folder_names_nothing_of_anothers(tmp_path, format):
    convert_apart(tmp_path, format=format, level="O2")
    foreign = {"shop": ["fc1", "fc2", "site", "click", '"dense"'], "bank": ["user", "ad.weight"]}
    for name, words in foreign.items():
        files = list((tmp_path / name / f"party-{name}").iterdir())
        assert [(f.name, w) for f in files for w in words if w.encode() in f.read_bytes()] == []


def test_only_the_labels_owner_learns_losses_and_scores(folder):
    bank, shop = train_apart(folder, eval_data="test.csv", log="log", checkpoint="run")
    assert len(bank.losses) == bank.steps == shop.report["steps"] == 8
    assert bank.eval["auc"] and bank.details["label_privacy"] == 1
    assert (shop.losses, shop.evals, shop.warnings) == ([], [], [])
    assert "label_leak_auc" not in shop.report
    lines = [json.loads(line) for line in (folder / "shop" / "log").read_text().splitlines()]
    assert {(s.get("eval", s)["loss"], s.get("eval", s)["auc"]) for s in lines} == {(None, None)}
    run = RunFolder(folder / "shop" / "run").latest().run
    assert (run.loss, run.eval) == (None, None)


def test_each_party_takes_its_own_of_the_whole_models_weights(folder):
    _, whole = trial(folder, steps=2)
    results = train_apart(folder, init="../joint.npz", steps=0, save="own.npz")
    assert [result.warnings for result in results] == [[], []]
    assert equal(saved(folder), whole)


def test_the_noise_follows_no_seed(folder):
    trial(folder, steps=0)
    for file in ("first.npz", "second.npz"):
        train_apart(folder, init="../joint.npz", steps=2, save=file)
    assert not equal(*(load(folder / "shop" / file) for file in ("first.npz", "second.npz")))


@pytest.mark.parametrize("format", ["desc", "pir"])
def test_starting_weights_follow_no_seed_and_keep_their_distribution(tmp_path, format):
    folder = prepared(tmp_path, format=format)
    _, seeded = trial(folder, steps=0)
    train_apart(folder, steps=0, save="own.npz")
    for name, own in saved(folder).items():
        assert np.array_equal(np.sort(own, axis=None), np.sort(seeded[name], axis=None))
        if own.size > 50 and own.std():
            assert np.mean(own == seeded[name]) < 0.2


def test_the_new_rows_of_a_hash_table_follow_no_seed(tmp_path):
    folder = prepared(tmp_path, hash_tables="user*")
    trial(folder, steps=0)
    first, second = (train_apart(folder, init="../joint.npz", steps=1)[0] for _ in range(2))
    assert first.losses != second.losses


def test_a_party_hears_that_the_labels_owner_has_turned_the_protection_off(folder):
    _, shop = train_apart(folder, steps=1, bank={"label_privacy": "off"})
    assert "starting weights follow from --seed" in shop.warnings[0]


@pytest.mark.slow
def test_the_exported_parts_together_score_as_the_whole_model_does(folder):
    train_apart(folder, save="own.npz", checkpoint="run")
    np.savez(folder / "all.npz", **saved(folder))
    core.export(folder / "joint", folder / "all.npz", folder / "served")
    shop, bank = (
        core.export(folder / n / f"party-{n}", folder / n / "run", folder / n / "served")
        for n in ("shop", "bank")
    )
    feeds = {name: HELD_OUT[name][:, None] for name in ("user", "ad", "site")}
    feeds["dense"] = HELD_OUT["dense"].astype(np.float32)
    assert [feed["name"] for feed in shop.report["feeds"]] == ["user", "ad"]
    sent = run_model(shop.output / "inference.json", {n: feeds[n] for n in ("user", "ad")})
    own = {name: feeds[name] for name in ("site", "dense")}
    own |= {f"ampify.cut.{number}": tensor for number, tensor in enumerate(sent)}
    (got,) = run_model(bank.output / "inference.json", own)
    assert np.allclose(got, run_model(folder / "served" / "inference.json", feeds)[0], atol=1e-6)


def test_resume_goes_on_from_the_last_step_that_all_have(folder):
    job = {"checkpoint": "run", "label_privacy": 0, "shuffle": True, "save": "own.npz"}
    train_apart(folder, steps=3, **job)
    shutil.copytree(folder / "shop" / "run", folder / "shop" / "behind")
    train_apart(folder, steps=6, resume=True, **job)
    results = train_apart(folder, steps=12, resume=True, shop={"checkpoint": "behind"}, **job)
    assert [result.first_step for result in results] == [3, 3]
    assert equal(saved(folder), trial(folder, steps=12, shuffle=True)[1])


def test_checkpoints_of_different_runs_do_not_belong_together(folder):
    for run in ("first", "second"):
        train_apart(folder, steps=2, checkpoint=run)
    for error in train_apart(
        folder, resume=True, checkpoint="first", shop={"checkpoint": "second"}
    ):
        assert isinstance(error, InputError)
        assert "no checkpoint in common" in error.cause


@pytest.mark.slow
def test_new_data_on_one_side_alone_is_refused_on_resuming(folder):
    train_apart(folder, checkpoint="run")
    write_csv(folder / "bank" / "new.csv", COLUMNS | {"click": 1 - COLUMNS["click"]})
    for error in train_apart(folder, checkpoint="run", resume=True, bank={"data": "new.csv"}):
        assert "has used other rows" in error.cause


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"batch_size": 32}, "shop has --batch-size 32"),
        ({"eval_data": "test.csv"}, "bank has no --eval-data"),
        ({"label_privacy": "off"}, "shop has --label-privacy 0"),
    ],
)
def test_other_settings_are_refused_on_both_sides(folder, own, message):
    for error in train_apart(folder, shop=own):
        assert isinstance(error, InputError)
        assert message in error.cause


def test_a_part_of_another_conversion_is_refused_on_both_sides(folder):
    other = convert_apart(folder / "other", learning_rate=0.5)
    shutil.copytree(other / "shop" / "party-shop", folder / "shop/party-shop", dirs_exist_ok=True)
    for error in train_apart(folder):
        assert "parts of different conversions" in error.cause


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cert": None, "key": None}, "needs --cert, --key"),
        ({"id_column": None}, "needs --id-column"),
        ({"peer": ["bnak=127.0.0.1:1"]}, "Did you mean bank?"),
        ({"peer": ["bank"]}, "NAME=HOST:PORT"),
        ({"listen": "unix:/socket"}, "HOST:PORT"),
        ({"address": "127.0.0.1:1"}, "--address does not apply"),
        ({"min_auc": 0.6, "eval_data": "x"}, "is for the party with the label"),
        ({"label_privacy": "much"}, "off, on, or a number"),
    ],
)
def test_a_slip_is_refused_before_any_wait(folder, change, message):
    error = run_here("train", folder / "shop" / "party-shop", own_options(folder)["shop"] | change)
    assert isinstance(error, InputError) and message in str(error)


@pytest.mark.parametrize(
    ("option", "message"),
    [("address", "own party-NAME"), ("listen", "own folder")],
)
def test_the_trial_stays_on_this_machine(folder, option, message):
    error = run_here("train", folder / "joint", {"data": "train.csv", option: "127.0.0.1:1"})
    assert isinstance(error, InputError) and message in str(error)
