import json
from contextlib import nullcontext

import numpy as np
import pytest

from ampify import core
from ampify.core.commands import train
from ampify.core.data.batches import needed_feeds, open_data
from ampify.core.formats.programs import read_program
from ampify.core.progress import Progress

from support.built_programs import save_training
from support.command import ampify
from support.exact_auc import exact_auc
from support.in_process import called_here
from support.paths import SAMPLES, training_file
from support.serving import served
from support.splitting import DATA, equal, load, programs, split, train_here

ADS = SAMPLES / "ads"
DAY, HELD_OUT = ADS / "day1", ADS / "held_out"
SPLIT = {"servers": 2, "trainers": 2, "min_block_size": 64}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(train, "run_in_child", called_here)


def converted(name, format, folder, **options):
    main, startup = programs(name, format)
    return core.convert(main, folder / "converted", startup=startup, **options).output


@pytest.fixture(scope="module")
def ads(tmp_path_factory):
    return converted("ads", "desc", tmp_path_factory.mktemp("ads"), level="O0")


@pytest.mark.parametrize(
    "options", [{"level": "O2", "dtype": "bfloat16"}, SPLIT | {"level": "O2", "mode": "async"}]
)
def test_loss_and_auc_are_those_of_the_served_model_on_every_sample(format, options, tmp_path):
    folder = converted("ads", format, tmp_path, **options)
    result, _ = train_here(folder, data=DAY, eval_data=HELD_OUT, steps=3)
    core.export(folder, folder.with_suffix(".npz"), tmp_path / "served")
    feeds = needed_feeds(read_program(programs("ads", format)[0]))
    [batch] = open_data(str(HELD_OUT), feeds, 1000).batches()
    [chance], clicked = served(tmp_path / "served", batch), batch["click"]
    loss = -np.log(np.where(clicked, chance, 1 - chance) + 1e-4).mean()
    assert (result.eval["step"], result.eval["samples"]) == (3, 500)
    assert result.eval["auc"] == pytest.approx(exact_auc(chance, clicked), abs=1e-4)
    assert result.eval["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("ads", "pir", {"level": "O2"}),
        ("ads", "desc", SPLIT | {"level": "O1"}),
        ("cnn_train", "desc", {"level": "O0"}),
        ("cnn_train", "pir", SPLIT | {"level": "O0"}),
        ("ctr", "pir", SPLIT | {"level": "O0", "mode": "geo", "k_steps": 4}),
        ("ctr", "desc", SPLIT | {"level": "O0", "mode": "async", "trainers": 1}),
    ],
)
def test_a_run_that_evaluates_equals_one_that_does_not(name, format, options, tmp_path):
    """`ads` has dropout and an auc op, and `cnn_train` batch norm."""
    folder = converted(name, format, tmp_path, **options)
    data = HELD_OUT if name == "ads" else training_file(name, "data.npz")
    settings = {"data": data, "steps": 7, "batch_size": 128}
    plain, expected = train_here(folder, **settings)
    watched, found = train_here(folder, **settings, eval_data=data, eval_every=3)
    assert [each["step"] for each in watched.evals] == [3, 6, 7]
    assert (watched.losses, equal(found, expected)) == (plain.losses, True)
    assert watched.details.get("traffic") == plain.details.get("traffic")
    assert (watched.eval["auc"] is None) == (name == "cnn_train")


def test_the_log_has_every_step_and_evaluation_and_a_resumed_run_adds_to_it(ads, tmp_path):
    log = tmp_path / "logs" / "job.jsonl"
    flags = ["--eval-data", HELD_OUT, "--log", log, "--checkpoint", tmp_path / "run", "--json"]
    first = ampify("train", ads, "--data", DAY, "--eval-every", 8, *flags).json
    second = ampify("train", ads, "--data", ADS / "day2", "--resume", *flags).json
    lines = list(map(json.loads, log.read_text().splitlines()))
    steps = [line for line in lines if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 33))
    assert [line["loss"] for line in steps] == first["losses"] + second["losses"]
    assert [line["eval"] for line in lines if "eval" in line] == [*first["evals"], second["eval"]]
    assert [each["step"] for each in first["evals"]] == [8, 16]
    assert (steps[-1]["auc"] > 0.6, steps[-1]["samples_per_second"] > 0) == (True, True)
    assert first["samples"] == 1000


def test_the_log_of_free_trainers_has_their_mean_loss(tmp_path):
    split("ctr", "desc", tmp_path / "split", mode="async")
    result, _ = train_here(tmp_path / "split", log=tmp_path / "log", steps=5)
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [line["loss"] for line in lines] == result.losses


def test_the_bar_shows_loss_auc_and_speed(ads):
    shown = []

    class Recording(Progress):
        def task(self, title, total=None):
            return nullcontext(lambda amount=1, status="": shown.append(status))

    core.train(ads, DAY, progress=Recording())
    assert len(shown) == 16
    assert [word for word in shown[-1].split() if word[0].isalpha()] == ["loss", "AUC", "samples/s"]


def test_files_that_the_shell_listed_stay_held_out(ads):
    arguments = ["--eval-data", *sorted(DAY.iterdir()), "--data", HELD_OUT, ADS / "day2"]
    report = ampify("train", "--json", ads, *arguments).json
    assert (report["eval"]["samples"], report["samples"]) == (1000, 1500)


def test_the_score_and_the_label_can_be_named(ads):
    flags = ["train", ads, "--data", DAY, "--eval-data", HELD_OUT, "--json"]
    found = ampify(*flags).json["eval"]
    wrong = ampify(*flags, "--score", "logit")
    assert (wrong.code, "Choose with --score" in wrong.err) == (2, True)
    logit = wrong.err.splitlines()[3].split(":")[0].strip()
    named = ampify(*flags, "--score", logit, "--label", "click").json["eval"]
    assert named["aucs"] == {"click": pytest.approx(found["auc"], abs=1e-4)}
    assert named["calibration"] == pytest.approx(found["calibration"])
    assert "--score and --label" in ampify(*flags, "--label", "dense").json["notes"][0]
    assert "Did you mean click" in ampify(*flags, "--label", "clicks").err.replace("'", "")


def test_a_bad_held_out_line_costs_no_weights(ads, tmp_path):
    (tmp_path / "test").write_text((HELD_OUT / "part-0").read_text() + "click:yes user:1\n")
    flags = ["--data", DAY, "--eval-data", tmp_path / "test", "--save", tmp_path / "w.npz"]
    stopped = ampify("train", ads, *flags)
    assert (stopped.code, "test, line 501" in stopped.err) == (2, True)
    assert "fc1.weight" in load(tmp_path / "w.npz")
    found = ampify("train", ads, *flags, "--max-bad-lines", 1, "--json").json["eval"]
    assert (found["samples"], found["bad_lines"]) == (500, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--eval-every", 5], "--eval-every needs --eval-data"),
        (["--eval-data", "nowhere"], "nowhere"),
        (["--eval-data", DATA], "lacks the feed"),
        (["--log", ADS], "is a folder, not a file"),
    ],
)
def test_what_cannot_be_watched_is_refused_before_a_step(flags, cause, ads, tmp_path):
    outcome = ampify("train", ads, "--data", DAY, "--save", tmp_path / "w.npz", *flags)
    assert (outcome.code, cause in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("layout", [{}, SPLIT, {"party": ["a=x", "b=z,y"]}])
@pytest.mark.parametrize(("tasks", "takes_logits"), [(2, True), (3, False)])
def test_sigmoid_tasks_in_one_tensor_have_an_auc_each(tasks, takes_logits, layout, tmp_path):
    def build(paddle):
        functional = paddle.nn.functional
        logits = sum(
            paddle.nn.Linear(3, tasks, f"w{name}", False)(paddle.static.data(name, [-1, 3]))
            for name in "xz"
        )
        labels = paddle.static.data("y", [-1, tasks])
        if takes_logits:
            loss = functional.binary_cross_entropy_with_logits(logits, labels)
        else:
            loss = functional.binary_cross_entropy(functional.sigmoid(logits), labels)
        paddle.optimizer.SGD(0.1).minimize(loss)

    model = save_training(build, tmp_path / "model")
    folder = core.convert(model, tmp_path / "out", level="O0", **layout).output
    random = np.random.default_rng(0)
    x, z, wx, wz = (random.normal(size=s).astype("f") for s in [(256, 3)] * 2 + [(3, tasks)] * 2)
    logits = x @ wx + z @ wz
    y = (logits + random.normal(size=logits.shape) * np.arange(1, tasks + 1) > 0).astype("f")
    data, init = tmp_path / "data.npz", tmp_path / "init.npz"
    np.savez(data, x=x, z=z, y=y)
    np.savez(init, wx=wx, wz=wz)
    result, _ = train_here(folder, data=data, eval_data=data, init=init, steps=0)
    expected = [exact_auc(logits[:, task], y[:, task]) for task in range(tasks)]
    assert list(result.eval["aucs"].values()) == pytest.approx(expected, abs=1e-4)
