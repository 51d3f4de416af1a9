import csv
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ampify import core
from ampify.core.commands import predict
from ampify.core.formats.programs import read_program

from support.built_programs import save_training
from support.command import ampify
from support.exact_auc import exact_auc
from support.paths import SAMPLES, SUFFIX
from support.serving import served
from support.splitting import AWKWARD, load, train_here

ADS = SAMPLES / "ads"
HELD_OUT = ADS / "held_out"
STORED = AWKWARD.parent / "stored" / "2"


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, request):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(predict, "run_in_child", lambda call, *args, **kw: call(*args, **kw))


@pytest.fixture(scope="module", params=["desc", "pir"])
def ads(request, tmp_path_factory):
    """An export of the sample, and the held-out AUC that training reported."""
    folder, source = tmp_path_factory.mktemp("ads"), ADS / request.param
    main, startup = (source / f"{name}{SUFFIX[request.param]}" for name in ("main", "startup"))
    core.convert(main, folder / "model", startup=startup, level="O0")
    data = {"data": str(ADS / "day1"), "eval_data": str(HELD_OUT)}
    result, _ = train_here(folder / "model", **data, steps=15)
    core.export(folder / "model", folder / "model.npz", folder / "served")
    return folder / "served", result.eval["auc"]


def scored(model, data, folder, **options):
    """The columns of the CSV file, as text."""
    core.predict(model, data, folder / "scores.csv", force=True, **options)
    with (folder / "scores.csv").open(encoding="utf-8", newline="") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def written(path, text):
    path.write_text(text, "utf-8")
    return path


def test_the_scores_have_the_auc_that_train_reported(ads, tmp_path):
    columns = scored(ads[0], HELD_OUT, tmp_path, keep="click")
    assert list(columns) == ["click", "score"]
    assert exact_auc(np.float32(columns["score"]), np.int64(columns["click"])) == ads[1]


def test_every_format_gives_the_same_scores_and_ids_without_labels(ads, tmp_path):
    ids, user, dense = ["007", "b", "18446744073709551615"], [1, 2, 3], [0.5, 1.0, 2.0]
    rows = list(zip(ids, user, dense, strict=True))
    arrays = {"row": ids, "user": user, "ad": [4] * 3, "site": [5] * 3}
    arrays["dense"] = [[x, 0.0, 1.0] for x in dense]
    np.savez(tmp_path / "d.npz", **arrays)
    pq.write_table(pa.table(arrays), tmp_path / "d.parquet")
    lines = "".join(f"{i},{u},4,5,{x} 0 1\n" for i, u, x in rows)
    written(tmp_path / "d.csv", f"row,user,ad,site,dense\n{lines}")
    lines = (f"row:{i} user:{u} ad:4 site:5 dense:{x} dense:0 dense:1\n" for i, u, x in rows)
    written(tmp_path / "d.slots", "".join(lines))
    written(tmp_path / "d.multi", "".join(f"1 {i} 1 {u} 1 4 1 5 3 {x} 0 1\n" for i, u, x in rows))
    written(tmp_path / "d.tsv", "".join(f"{i}\t{u}\t4\t5\t{x}\t0\t1\n" for i, u, x in rows))
    found = [
        scored(ads[0], tmp_path / f"d.{suffix}", tmp_path, keep="row,user", slots=slots)
        for suffix, slots in [
            *((suffix, ()) for suffix in ("npz", "parquet", "slots")),
            ("csv", "y=click"),
            ("tsv", "row,C1=user,ad,site,I1..I3=dense"),
            ("multi", "row,user,ad,site,dense"),
        ]
    ]
    assert (found[0]["row"], found[0]["user"]) == (ids, ["1", "2", "3"])
    assert len(set(found[0]["score"])) == 3
    assert all(columns == found[0] for columns in found)


def test_kept_text_is_no_formula_in_csv_and_keeps_its_type_in_parquet(ads, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "-5", 'a, "b"\nc', "é", None]
    ids = pa.array([2**64 - 1, None, *range(5)], pa.uint64())
    feeds = {"user": [1] * 7, "ad": [1] * 7, "site": [1] * 7, "dense": [[0.0] * 3] * 7}
    pq.write_table(pa.table({"=text": texts, "id": ids, **feeds}), data := tmp_path / "d.parquet")
    columns = scored(ads[0], data, tmp_path, keep="=text,id")
    assert columns["'=text"] == ["'=1+1", "'@SUM(A1)", "'-2+3", "-5", 'a, "b"\nc', "é", ""]
    core.predict(ads[0], data, tmp_path / "s.parquet", keep="=text,id", batch_size=2)
    table = pq.read_table(tmp_path / "s.parquet")
    assert (table["=text"].to_pylist(), table["id"].combine_chunks()) == (texts, ids)
    assert table["score"].type == pa.float32()


def test_bad_input_leaves_no_file_and_replaces_none(ads, tmp_path):
    data = written(tmp_path / "d.csv", "user,ad,site,dense\n1,2,3,0 0 0\n1,2,3,0 x 0\n")

    def refused(*arguments, output=tmp_path / "s.csv", model=ads[0]):
        outcome = ampify("predict", model, "--data", data, "-o", output, *arguments)
        assert (outcome.code, [path.name for path in tmp_path.iterdir()]) == (2, ["d.csv"])
        return outcome.err

    assert "line 3" in refused()
    assert "Did you mean user?" in refused("--keep", "users")
    assert "overwrite the input" in refused("--force", output=data)
    assert ".parquet" in refused(output=tmp_path / "s.txt")
    assert "Export it first" in refused(model=ads[0].with_name("model"))
    command = ("predict", ads[0], "--data", data, "-o", tmp_path / "s.csv", "--max-bad-lines", 1)
    report = ampify(*command, "--json").json
    assert (report["rows"], report["bad_lines"], len(report["warnings"])) == (1, 1, 1)
    assert "--force" in ampify(*command).err


def test_ids_outside_their_table_are_scored_and_counted(ads, tmp_path):
    data = written(tmp_path / "d.csv", "user,ad,site,dense\n200,2,3,0 0 0\n-1,2,3,0 0 0\n")
    report = core.predict(ads[0], data, tmp_path / "s.csv").report
    assert report["warnings"] == ["2 ids of user lay outside its table, and read zeros"]


def test_a_score_that_is_nan_leaves_no_file(ads, tmp_path):
    model, weights = ads[0].with_name("model"), load(ads[0].with_name("model.npz"))
    weights["user.weight"][7], weights["fc2.weight"][:2, 0] = np.inf, (1, -1)
    weights["fc1.weight"][:4] = 1
    np.savez(tmp_path / "w.npz", **weights)
    core.export(model, tmp_path / "w.npz", tmp_path / "served")
    data = written(tmp_path / "d.csv", "user,ad,site,dense\n1,2,3,0 0 0\n7,2,3,0 0 0\n")
    outcome = ampify("predict", tmp_path / "served", "--data", data, "-o", tmp_path / "s.csv")
    assert (outcome.code, "NaN for sample 2" in outcome.err) == (2, True)
    assert not (tmp_path / "s.csv").exists()


def test_tasks_and_embeddings_have_columns_and_a_fixed_batch_loses_no_row(tmp_path):
    def build(paddle):
        nn, data = paddle.nn, paddle.static.data
        hidden = nn.functional.relu(nn.Linear(2, 3)(data("x", [4, 2])))
        click = nn.functional.log_loss(nn.Linear(3, 1)(hidden).sigmoid(), data("click", [4, 1]))
        buy = nn.functional.cross_entropy(nn.Linear(3, 2)(hidden), data("buy", [4, 1], "int64"))
        paddle.optimizer.SGD(0.1).minimize(click.mean() + buy)

    source, model = save_training(build, tmp_path / "source"), tmp_path / "model"
    core.convert(source / "main.json", model, startup=source / "startup.json", level="O0")
    x, data = np.random.default_rng(0).normal(size=(10, 2)).astype("f"), tmp_path / "d.npz"
    np.savez(data, x=x, click=x[:, :1] > 0, buy=np.int64(x[:, 1:] > 0))
    train_here(model, data=str(data), batch_size=4, steps=2)
    report = core.export(model, tmp_path / "model.npz", tmp_path / "out").report
    assert [fetch["name"] for fetch in report["fetches"]] == ["click", "buy"]
    columns = scored(tmp_path / "out", data, tmp_path, keep="click")
    assert list(columns) == ["click", "click_score", "buy"]
    _, logits = served(tmp_path / "out", {"x": x[6:]})
    np.testing.assert_allclose(np.float32(columns["buy"][6:]), np.diff(logits)[:, 0], atol=1e-6)

    [relu] = (op for op in read_program(model / "main.json").walk() if op.kind == "relu")
    fetch = f"click,vector={relu.results()[0].name}"
    core.export(model, tmp_path / "model.npz", tmp_path / "out", fetch=fetch, force=True)
    assert list(scored(tmp_path / "out", data, tmp_path)) == [
        "score",
        *(f"vector_{n}" for n in range(3)),
    ]


def test_an_export_of_the_last_release_is_scored(tmp_path):
    model, data = STORED / "array_table" / "served", STORED / "array_table" / "data.npz"
    [expected] = served(model, {"ids": load(data)["ids"].view(np.int64)})
    found = np.float32(scored(model, data, tmp_path)["score"])
    np.testing.assert_allclose(found, expected[:, -1], atol=1e-6)


@pytest.mark.slow
def test_a_paddlerec_job_is_scored_through_its_own_reader(tmp_path):
    job = shutil.copytree(SAMPLES / "paddlerec", tmp_path / "job")
    reader = job / "click_reader.py"
    text = reader.read_text()
    # It now makes other samples than the file holds.
    changed = "for sample in Plain.__iter__(self):\n            yield [*sample[:-1], -sample[-1]]"
    reader.write_text(
        f"{text}\n\nPlain = RecDataset\n\n\nclass RecDataset(Plain):\n"
        f"    def __iter__(self):\n        {changed}\n"
    )
    model = core.convert(job / "config.yaml", tmp_path / "model", level="O0").output
    saved = tmp_path / "trained.npz"
    result = core.train(model, ADS / "day1", eval_data=HELD_OUT, steps=10, save=saved)
    core.export(model, saved, tmp_path / "out")
    columns = scored(tmp_path / "out", HELD_OUT, tmp_path, keep="label")
    labels = np.float32(columns["label"])
    assert exact_auc(np.float32(columns["score"]), labels) == result.eval["auc"]
    shutil.rmtree(job)
    with pytest.raises(core.InputError, match="--data-format"):
        scored(tmp_path / "out", HELD_OUT, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "runtime"),
    [("cpu", "Paddle Inference"), ("onnx", "ONNX"), ("openvino", "OpenVINO"), ("gpu", "executor")],
)
def test_a_conversion_is_scored_in_its_own_runtime(ads, target, runtime, tmp_path):
    model = core.convert(ads[0], tmp_path / target, target=target).output
    report = core.predict(model, HELD_OUT, tmp_path / "s.parquet", keep="click").report
    assert (runtime in report["runtime"], report["emulated"]) == (True, target == "gpu")
    table = pq.read_table(tmp_path / "s.parquet").to_pydict()
    assert exact_auc(table["score"], np.int64(table["click"])) == pytest.approx(ads[1], abs=2e-3)
