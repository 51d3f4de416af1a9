"""`--init` gives the whole model, unless a part is asked for, and `export` only a trained one."""

import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.checkpoint.parameter_files import write_save

from support.built_programs import save_training
from support.command import ampify
from support.daily_jobs import ADS, DAY1, JOBS, ads_job
from support.federations import federated, train_clients
from support.in_process import in_process  # noqa: F401
from support.paths import SAMPLES
from support.serving import served
from support.slot_models import SLOTS, slot_data, slot_model, trained
from support.splitting import equal, laid_out, load, train_here

TABLE = "site.weight"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = ads_job("one process", tmp_path_factory.mktemp("ads") / "model")
    return train_here(folder, data=DAY1, steps=4)[1]


def written(path, arrays, without=()):
    write_save(path, [(name, array) for name, array in arrays.items() if name not in without])
    return path


def said(outcome):
    return outcome.code, " ".join(outcome.err.split())


@pytest.mark.parametrize("name", JOBS)
def test_a_part_of_the_model_needs_grow_and_then_training(name, weights, tmp_path):
    folder, run = ads_job(name, tmp_path / "model"), tmp_path / "run"
    job = {"data": DAY1, "init": written(tmp_path / "part.npz", weights, without=["fc1.weight"])}
    with pytest.raises(InputError, match=r"part\.npz lacks fc1(?s:.*)--grow"):
        train_here(folder, checkpoint=run, **job)
    assert not run.exists()
    result, start = train_here(folder, steps=0, grow=True, checkpoint=run, **job)
    assert np.array_equal(start[TABLE], weights[TABLE])
    assert "new: fc1.weight" in result.notes
    first = shutil.copy(folder.with_suffix(".npz"), tmp_path / "first.npz")
    train_here(folder, data=DAY1, steps=0, init=first)
    for params in (run, first, folder.with_suffix(".npz")):
        with pytest.raises(InputError, match="before any step had trained"):
            core.export(folder, params, tmp_path / "served")
    train_here(folder, data=DAY1, steps=2, checkpoint=run, resume=True)
    for params in (run, folder.with_suffix(".npz")):
        core.export(folder, params, tmp_path / "served", force=True)


@pytest.mark.parametrize("name", ["one process", "async"])
def test_each_command_names_what_is_lacking(name, weights, tmp_path):
    folder = ads_job(name, tmp_path / "model")
    part = written(tmp_path / "part.npz", weights, without=["fc2.bias"])
    for command in (
        ["verify", ADS / "desc", folder, "--init", part],
        ["export", folder, "--params", part, "-o", tmp_path / "served"],
        ["train", folder, "--init", part, "--eval-data", DAY1],
    ):
        code, message = said(ampify(*command))
        assert (code, "lacks fc2.bias" in message) == (2, True)


@pytest.mark.parametrize("name", ["one process", "cache"])
def test_pretrained_tables_alone_start_a_job(name, weights, tmp_path):
    folder, tables = ads_job(name, tmp_path / "model"), ("user.weight", TABLE)
    job = {"data": DAY1, "init": written(tmp_path / "rows.npz", {n: weights[n] for n in tables})}
    _, start = train_here(folder, steps=0, **job)
    assert all(np.array_equal(start[table], weights[table]) for table in tables)
    with pytest.raises(InputError, match="before any step had trained"):
        core.export(folder, folder.with_suffix(".npz"), tmp_path / "served")
    assert train_here(folder, steps=1, **job)[0].warnings == []
    core.export(folder, folder.with_suffix(".npz"), tmp_path / "served")


def test_several_files_may_make_up_the_model(weights, tmp_path):
    files = [
        written(tmp_path / "table.npz", {TABLE: weights[TABLE]}),
        written(tmp_path / "rest.npz", weights, without=[TABLE]),
    ]
    result, start = train_here(ads_job("async", tmp_path / "model"), data=DAY1, steps=0, init=files)
    assert (equal(start, weights), result.warnings) == (True, [])


def test_the_file_beside_the_program_completes_a_part_but_not_another_model(weights, tmp_path):
    beside = written(tmp_path / "main.pdparams", weights)
    folder, rows = ads_job("one process", tmp_path / "model", params=beside), weights[TABLE] + 1
    job = {"data": DAY1, "steps": 0}
    part = {TABLE: rows, "fc2.bias": weights["fc2.bias"] + 1}
    _, start = train_here(folder, init=written(tmp_path / "part.npz", part), **job)
    assert equal(start, weights | part)
    renamed = written(tmp_path / "other.npz", {TABLE: rows, "linear_0.w_0": weights["fc1.weight"]})
    with pytest.raises(InputError, match="lacks"):
        train_here(folder, init=renamed, **job)


@pytest.mark.parametrize("servers", [0, 1])
def test_batch_norms_statistics_are_part_of_the_model(servers, format, tmp_path):
    sample, folder = (
        SAMPLES / "cnn_train",
        laid_out("cnn_train", format, tmp_path / "m", servers, 1),
    )
    arrays = load(sample / "init.npz")
    part = written(tmp_path / "part.npz", arrays, [name for name in arrays if "variance" in name])
    with pytest.raises(InputError, match=r"lacks .*variance"):
        train_here(folder, data=str(sample / "data.npz"), init=part, steps=0)


def with_frozen_table(folder, initialiser, **conversion):
    def build(paddle):
        nn, data = paddle.nn, paddle.static.data
        logit = nn.Linear(2, 1, "fc.w", "fc.b")(data("dense", [-1, 2]))
        if initialiser:
            frozen = paddle.ParamAttr("frozen", initialiser(nn.initializer), trainable=False)
            rows = nn.Embedding(50, 1, weight_attr=frozen)(data("user", [-1, 1], "int64"))
            logit += rows.reshape([-1, 1])
        loss = nn.functional.log_loss(nn.functional.sigmoid(logit), data("click", [-1, 1]))
        paddle.optimizer.SGD(0.1).minimize(loss.mean())

    source = save_training(build, folder.with_name(f"{folder.name}_source"))
    core.convert(source, folder, level="O0", **conversion)
    return folder


@pytest.mark.parametrize("layout", [{}, {"servers": 1, "trainers": 1}])
def test_a_frozen_parameter_is_needed_unless_the_program_states_it(layout, tmp_path):
    data, run = slot_data(tmp_path / "data.npz"), tmp_path / "run"
    trained(old := with_frozen_table(tmp_path / "old", None), data, checkpoint=run)
    drawn = with_frozen_table(tmp_path / "drawn", lambda own: own.Normal(), **layout)
    stated = with_frozen_table(tmp_path / "stated", lambda own: own.Constant(0.5), **layout)
    for start in ({"init": old.with_suffix(".npz")}, {"checkpoint": run, "resume": True}):
        with pytest.raises(InputError, match=r"lacks .*frozen"):
            trained(drawn, data, steps=9, **start)
        trained(stated, data, steps=9, **start)
    _, _, unbroken = trained(drawn, data)
    trained(drawn, data, steps=4, checkpoint=tmp_path / "own")
    assert equal(trained(drawn, data, checkpoint=tmp_path / "own", resume=True)[2], unbroken)


def test_a_grown_model_that_scores_as_before_is_exported_at_once(tmp_path):
    data, batch = slot_data(tmp_path / "data.npz"), load(tmp_path / "data.npz")
    old = slot_model(tmp_path / "old", SLOTS[1:])
    new = slot_model(tmp_path / "new", SLOTS, wide=True)
    trained(old, data)
    with pytest.raises(InputError, match=r"lacks the table of .*has tables for user, item"):
        trained(
            slot_model(tmp_path / "wide", SLOTS[1:], wide=True), data, init=tmp_path / "old.npz"
        )
    trained(new, data, steps=0, init=old.with_suffix(".npz"), grow=True)
    scores = []
    for folder in (old, new):
        export = core.export(folder, folder.with_suffix(".npz"), tmp_path / f"{folder.name}_served")
        feeds = {feed["name"]: batch[feed["name"]] for feed in export.report["feeds"]}
        scores += served(export.output, feeds)
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_a_client_that_has_never_trained_is_not_exported(tmp_path):
    two = federated("adam", "desc", tmp_path / "two", private="fc3.*", trainers=2)
    three = federated("adam", "desc", tmp_path / "three", private="fc3.*")
    job = {"checkpoint": tmp_path / "run", "resume": True, "client": 2}
    train_clients(two, checkpoint=tmp_path / "run")
    result, _ = train_clients(three, steps=0, **job)
    assert "client 2 is new, and starts its private parameters" in result.notes
    for params in (tmp_path / "run", three.with_suffix(".npz")):
        with pytest.raises(InputError, match=r"before any step had trained fc3.* of client 2"):
            core.export(three, params, tmp_path / "served", client=2)
    core.export(three, tmp_path / "run", tmp_path / "first")
    train_clients(three, **job)
    core.export(three, tmp_path / "run", tmp_path / "served", client=2)


@pytest.mark.parametrize("name", ["one process", "async"])
@pytest.mark.parametrize("feature", ["user=hash", "dense=log1p"])
def test_a_file_without_a_record_goes_with_feature_only_on_purpose(
    name, feature, weights, tmp_path
):
    folder = ads_job(name, tmp_path / "model", feature=[feature])
    bare, output = written(tmp_path / "bare.pdparams", weights), tmp_path / "served"
    for command in (
        ["train", folder, "--init", bare, "--data", DAY1],
        ["verify", ADS / "desc", folder, "--init", bare],
        ["export", folder, "--params", bare, "-o", output],
    ):
        code, message = said(ampify(*command))
        assert (code, "was not trained with --feature" in message) == (2, True)
    assert equal(train_here(folder, data=DAY1, init=bare, grow=True, steps=0)[1], weights)
    assert ampify("export", folder, "--params", folder.with_suffix(".npz"), "-o", output).code == 0
