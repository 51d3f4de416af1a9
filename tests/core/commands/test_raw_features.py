"""`--feature` from `convert` to `predict`, against the same job on data that was prepared."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from xxhash import xxh64_intdigest

from ampify import core
from ampify.core.commands.predict import score
from ampify.core.errors import InputError
from ampify.core.formats.arrays import Lod
from ampify.core.options.predict import PredictOptions
from ampify.core.options.train import TrainOptions
from ampify.core.progress import Progress
from ampify.core.training.launch import launch

from support.built_programs import save_training
from support.exact_auc import exact_auc
from support.paths import SAMPLES, SUFFIX
from support.serving import served
from support.splitting import programs, train_here

FEATURES = ["user,ad=hash", "dense=log1p", "site=bucket:boundaries=1/10/100"]
LAYOUTS = {
    "one process": {"level": "O2", "init_loss_scaling": 64},
    "hash tables": {"hash_tables": "user*"},
    "servers": {"servers": 2, "level": "O1", "dtype": "bfloat16"},
    "cached": {"servers": 1, "cache_rows": 64},
    "federated": {"servers": 1, "mode": "federated", "k_steps": 2},
    "stages": {"servers": 1, "heter": True},
    "parties": {"party": ["a=click,user,dense", "b=ad,site"]},
}


def converted(folder, format="pir", **options):
    return core.convert(SAMPLES / "ads" / format, folder, **{"level": "O0"} | options).output


def key_of(feed, word):
    return xxh64_intdigest(word.encode(), xxh64_intdigest(feed.encode()))


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """A log, and its columns. The counts are far beyond float16."""
    random = np.random.default_rng(0)
    user, ad = ([f"{n * 0x9E3779B:08x}" for n in random.integers(1, 20, 128)] for _ in range(2))
    dense = np.round(random.normal(size=(128, 3)) * 10.0 ** random.integers(0, 8, (128, 3)))
    site = random.choice([0, 1, 9.5, 10, 1e6], 128)
    columns = {"click": np.int64(dense[:, 0] > 0), "user": user, "ad": ad, "site": site}
    path = tmp_path_factory.mktemp("raw") / "log.csv"
    lines = (",".join(map(str, row)) for row in zip(*columns.values(), *dense.T, strict=True))
    path.write_text("\n".join(["click,user,ad,site,dense_0,dense_1,dense_2", *lines]))
    return str(path), columns | {"dense": dense}


def prepared(columns, path, has_hash_table):
    arrays = {"click": columns["click"], "site": np.digitize(columns["site"], [1, 10, 100])}
    arrays["dense"] = np.sign(columns["dense"]) * np.log1p(np.abs(columns["dense"]))
    for feed, rows in ("user", 2**64 if has_hash_table else 200), ("ad", 100):
        arrays[feed] = np.array([key_of(feed, word) % rows for word in columns[feed]], np.uint64)
    np.savez(path, **arrays)
    return str(path)


def predicted(model, data, path):
    score(model, PredictOptions.of(data=data, output=path), Progress())
    return pq.read_table(path)["score"].to_numpy()


@pytest.mark.parametrize(
    "layout",
    [
        name if name in ("one process", "parties") else pytest.param(name, marks=pytest.mark.slow)
        for name in LAYOUTS
    ],
)
def test_raw_data_trains_and_scores_as_prepared_data_does(layout, format, raw, tmp_path):
    (log, columns), options = raw, LAYOUTS[layout]
    ready = prepared(columns, tmp_path / "ready.npz", "hash_tables" in options)
    expected, _ = train_here(converted(tmp_path / "plain", format, **options), data=ready, steps=4)
    model = converted(tmp_path / "model", format, feature=FEATURES, **options)
    result, _ = train_here(model, data=log, eval_data=log, steps=4)
    np.testing.assert_allclose(
        result.losses, expected.losses, rtol=2e-3 if "level" in options else 1e-5
    )
    out = core.export(model, tmp_path / "model.npz", tmp_path / "out").output
    scores = predicted(out, log, tmp_path / "scores.parquet")
    assert exact_auc(scores, columns["click"]) == result.eval["auc"]
    [answers] = served(out, core.Features(out)(columns))
    np.testing.assert_allclose(answers[:, 0], scores, atol=1e-6)


@pytest.mark.parametrize("padding", [0, 2, 9])
def test_buckets_skip_the_padding_id_which_a_missing_number_gets(padding, tmp_path):
    def build(paddle):
        start = paddle.nn.initializer.Assign(np.arange(1, 11, dtype="f")[:, None])
        table = paddle.nn.Embedding(10, 1, padding, weight_attr=paddle.ParamAttr(initializer=start))
        rows = table(paddle.static.data("age", [-1, 1], "int32")).reshape([-1, 1])
        loss = paddle.nn.functional.mse_loss(rows, paddle.static.data("y", [-1, 1]))
        paddle.optimizer.SGD(0.1).minimize(loss)

    source, model = save_training(build, tmp_path / "source"), tmp_path / "model"
    core.convert(source, model, level="O0", feature="age=bucket:boundaries=-1/10/100")
    (data := tmp_path / "ages.csv").write_text("age,y\n,0\n-5,0\n-1,0\n99.5,0\n1e9,0\n")
    train_here(model, data=str(data), steps=0)
    out = core.export(model, tmp_path / "model.npz", tmp_path / "out").output
    rows = [number + 1 for number in range(10) if number != padding]
    assert predicted(out, data, tmp_path / "s.parquet").tolist() == [0, *rows[:4]]


@pytest.mark.parametrize("transform", ["hash", "bucket:boundaries=2/5"])
def test_a_ragged_feed_keeps_its_offsets(transform, tmp_path):
    main, startup = programs("sequences", "desc")
    model = tmp_path / "model"
    core.convert(main, model, startup=startup, servers=1, level="O0", feature=f"ids={transform}")
    (data := tmp_path / "d.csv").write_text("ids,label\n1|3|7,1\n4,0\n")
    train_here(model, data=str(data), steps=2)
    out = core.export(model, tmp_path / "model.npz", tmp_path / "out").output
    feeds = core.Features(out)({"ids": [[1, 3, 7], "4"]})
    assert feeds["ids.lod"].tolist() == [0, 3, 4]
    [answers] = served(out, {"ids": Lod(feeds["ids"], ((0, 3, 4),))})
    np.testing.assert_allclose(predicted(out, data, tmp_path / "s.parquet"), answers[:, -1])


def test_state_goes_only_to_a_program_with_the_same_transforms(raw, tmp_path):
    run, log = tmp_path / "run", raw[0]
    train_here(converted(tmp_path / "first", feature=FEATURES), data=log, steps=2, checkpoint=run)
    options = TrainOptions.of(data=log, steps=1, save=tmp_path / "first.pdparams")
    launch(tmp_path / "first", options, Progress())
    changes = [
        (0, "user,ad=hash:salt=id"),
        (1, "user=hash"),
        (2, "site=bucket:boundaries=2/10/100"),
    ]
    for place, entry in changes:
        other = converted(
            tmp_path / f"other{place}", feature=[*FEATURES[:place], entry, *FEATURES[place + 1 :]]
        )
        for start in (
            {"checkpoint": run, "resume": True},
            {"init": run},
            {"init": tmp_path / "first.npz", "grow": True},
        ):
            with pytest.raises(InputError, match="trained with another --feature"):
                train_here(other, data=log, steps=3, **start)
        with pytest.raises(InputError, match="trained with another --feature"):
            core.export(other, run, tmp_path / "out")
    with pytest.raises(InputError, match="trained with another --feature"):
        converted(tmp_path / "none", params=tmp_path / "first.pdparams")
    split = converted(tmp_path / "split", config=tmp_path / "first" / "ampify.toml", servers=2)
    assert len(train_here(split, data=log, steps=3, checkpoint=run, resume=True)[0].losses) == 1


def test_a_model_whose_transforms_are_lost_is_refused(format, raw, tmp_path):
    model = converted(tmp_path / "model", format, feature=FEATURES)
    train_here(model, data=raw[0], steps=1)
    out = core.export(model, tmp_path / "model.npz", tmp_path / "out").output
    small = core.convert(out, tmp_path / "small", target="cpu").output
    assert (
        core.Features(small)(raw[1])["user"].tolist() == core.Features(out)(raw[1])["user"].tolist()
    )
    (small / "serving.toml").unlink()
    with pytest.raises(InputError, match="takes hashed text"):
        core.Features(small)
    (model / "ampify-features.toml").unlink()
    with pytest.raises(InputError, match="is missing"):
        train_here(model, data=raw[0], steps=1)


def test_a_party_is_told_only_of_its_own_feeds(tmp_path):
    model = converted(tmp_path / "model", feature=FEATURES, **LAYOUTS["parties"])
    text = (model / "party-b" / "ampify-features.toml").read_text()
    assert ("features.ad" in text, "user" in text) == (True, False)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["users=hash"], "Did you mean user?"),
        (["user=hsah"], "Did you mean hash?"),
        (["dense=hash"], "dense is float32"),
        (["user=log1p"], "user is int64"),
        (["user=hash:row=5"], "settings"),
        (["user=hash:rows=201"], "table has 200"),
        (["user=hash", "user=bucket:boundaries=1"], "two transforms"),
        (["site=bucket:boundaries=2/1"], "rise"),
        ([f"site=bucket:boundaries={'/'.join(map(str, range(30)))}"], "need 31 rows"),
    ],
)
def test_a_feature_that_does_not_fit_is_refused(entries, cause, tmp_path):
    with pytest.raises(InputError) as refusal:
        converted(tmp_path / "model", feature=entries)
    assert cause in str(refusal.value)


def test_a_glob_passes_over_labels_and_feeds_that_are_named(tmp_path):
    entries = ["*=hash", "*=log1p", "site=bucket:boundaries=1"]
    notes = core.convert(SAMPLES / "ads" / "pir", dry_run=True, feature=entries).report["notes"]
    assert [note.partition(" into")[0] for note in notes[:4]] == [
        "user: hash",
        "ad: hash",
        "site: bucket at 1",
        "dense: log1p",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_the_ops_of_the_transforms_run_in_other_runtimes(target, format, raw, tmp_path):
    train_here(converted(tmp_path / "model", format, feature=FEATURES), data=raw[0], steps=2)
    out = core.export(tmp_path / "model", tmp_path / "model.npz", tmp_path / "out").output
    other = core.convert(out, tmp_path / target, target=target, level="O0").output
    core.predict(other, raw[0], tmp_path / "other.parquet")
    found = pq.read_table(tmp_path / "other.parquet")["score"].to_numpy()
    np.testing.assert_allclose(found, predicted(out, raw[0], tmp_path / "s.parquet"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one process", "servers"])
def test_verify_holds_the_original_to_the_same_transforms(layout, format, raw, tmp_path):
    model = converted(tmp_path / "model", format, feature=FEATURES, **LAYOUTS[layout])
    original = SAMPLES / "ads" / format / f"main{SUFFIX[format]}"
    assert core.verify(original, model, inputs=raw[0], steps=3).failures == ()
