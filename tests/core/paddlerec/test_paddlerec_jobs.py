import re
import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core.commands import train
from ampify.core.errors import InputError
from ampify.core.formats.programs import read_program
from ampify.core.paddlerec.config import read_job_config
from ampify.core.passes.schedule import recorded_schedule

from support.command import installed_ampify
from support.in_process import called_here
from support.paths import SAMPLES
from support.serving import served
from support.splitting import equal, load

ADS = SAMPLES / "ads"
SLOTS = "click=label,user=user_id,ad=ad_id,site=site_id,dense=dense_input"


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(train, "run_in_child", called_here)


def copied(root):
    shutil.copytree(ADS / "day1", root / "ads" / "day1")
    return shutil.copytree(SAMPLES / "paddlerec", root / "job")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def conversion(tmp_path_factory):
    output = tmp_path_factory.mktemp("paddlerec") / "model"
    return core.convert(SAMPLES / "paddlerec" / "config.yaml", output, level="O0").output


@pytest.fixture
def model(conversion, tmp_path):
    """A conversion of the job in tmp_path/job, whose config and reader a test may change."""
    job, model = copied(tmp_path), shutil.copytree(conversion, tmp_path / "model")
    edit(model / "paddlerec.json", str(SAMPLES / "paddlerec"), str(job))
    return model


def trained(model, **options):
    result = core.train(model, save=model.with_suffix(".npz"), **options)
    return result, load(model.with_suffix(".npz"))


def with_doubled_features(model):
    edit(model.with_name("job") / "click_reader.py", "*ids, dense]", "*ids, 2 * dense]")


def test_the_program_keeps_lazy_adam_and_the_schedule(conversion):
    main = read_program(conversion / "main.json")
    gradients = {
        op.input("param").name: op.input("grad") for op in main.walk() if op.kind == "adam"
    }
    assert gradients["user.weight"].form == "rows"
    assert recorded_schedule([main], conversion).rate(1, 2) == pytest.approx(0.99**2)


def test_the_config_gives_the_data_the_batch_size_and_the_epochs(model):
    result, weights = trained(model)
    assert (len(result.losses), result.samples) == (40, 2000)
    assert "ampify's own reader was used" in " ".join(result.notes)
    named = {"data": ADS / "day1", "slots": SLOTS, "batch_size": 50, "epochs": 2}
    assert equal(weights, trained(model, **named)[1])


@pytest.mark.parametrize("own_reader", [True, False])
@pytest.mark.parametrize(
    ("flags", "steps", "samples"),
    [
        ({"batch_size": 300}, 8, 2000),
        ({"epochs": 1}, 20, 1000),
        ({"steps": 45}, 45, 2250),
        ({"data": ADS / "held_out"}, 20, 1000),
    ],
)
def test_flags_win_over_the_config(flags, steps, samples, own_reader, model):
    if not own_reader:
        with_doubled_features(model)
    result, _ = trained(model, **flags)
    assert (len(result.losses), result.samples) == (steps, samples)


def test_a_reader_that_changes_the_samples_is_obeyed(model, tmp_path):
    with_doubled_features(model)
    result, weights = trained(model, eval_data=ADS / "day1")
    assert "RecDataset" in " ".join(result.notes)
    doubled = tmp_path / "doubled.txt"
    words = "".join(p.read_text() for p in sorted((ADS / "day1").iterdir())).replace("\n", " \n ")
    doubled.write_text(
        " ".join(f"dense:{2 * float(w[6:])}" if "dense" in w else w for w in words.split(" "))
    )
    expected, same = trained(model, data=doubled, eval_data=doubled, slots=SLOTS)
    assert equal(weights, same)
    assert result.eval == expected.eval


def with_a_rare_line(model, folder):
    """Three days, and a reader that caps a value which one line in the middle of them has."""
    edit(model.with_name("job") / "click_reader.py", "*ids, dense]", "*ids, np.minimum(dense, 50)]")
    text = "".join(path.read_text() for path in sorted((ADS / "day1").iterdir()))
    rare = "click:1 user:1 ad:1 site:1 dense:{} dense:0 dense:0\n"
    folder.mkdir()
    for name, lines in {"1": text, "2": 5 * text + rare.format(9000), "3": 2 * text}.items():
        (folder / name).write_text(lines)
    return folder


def test_a_reader_that_changes_one_sample_among_many_is_obeyed(model, tmp_path):
    days, job = with_a_rare_line(model, tmp_path / "days"), {"batch_size": 500, "epochs": 1}
    result, weights = trained(model, data=days, **job)
    assert "RecDataset" in " ".join(result.notes)
    edit(days / "2", "9000", "50")
    assert equal(weights, trained(model, data=days, slots=SLOTS, **job)[1])


def test_a_reader_that_leaves_out_the_last_sample_is_obeyed(model):
    edit(model.with_name("job") / "click_reader.py", "splitlines()", "splitlines()[:4096]")
    day = model.with_name("day")
    day.write_text("click:1 user:1 ad:1 site:1 dense:1 dense:0 dense:0\n" * 4097)
    assert trained(model, data=day, batch_size=512, epochs=1)[0].samples == 4096


def test_a_day_without_a_rare_slot_can_be_shuffled(model):
    day = model.with_name("day")
    day.write_text(re.sub(r" site:\d+", "", (ADS / "day2" / "part-0").read_text()))
    result, weights = trained(model, data=day, shuffle=True)
    assert "--slots" not in " ".join(result.notes)
    assert equal(weights, trained(model, data=day, shuffle=True, slots=f"{SLOTS},=site_id")[1])


def test_a_change_of_reader_trains_no_file_twice(model, tmp_path):
    days = with_a_rare_line(model, tmp_path / "days")
    job = {"batch_size": 500, "epochs": 1, "checkpoint": tmp_path / "run"}
    trained(model, data=days / "1", **job)
    with pytest.raises(InputError, match="just the new files"):
        trained(model, data=days, resume=True, **job)
    for day, samples in (("2", 5001), ("3", 2000)):
        assert trained(model, data=days / day, resume=True, **job)[0].samples == samples


def test_a_reader_that_draws_random_numbers_resumes_exactly(model, tmp_path):
    noise = "*ids, dense + np.random.normal(size=3).astype('float32')]"
    edit(tmp_path / "job" / "click_reader.py", "*ids, dense]", noise)
    _, whole = trained(model, steps=30)
    trained(model, steps=25, checkpoint=tmp_path / "run")
    assert equal(trained(model, steps=30, checkpoint=tmp_path / "run", resume=True)[1], whole)


def test_the_export_scores_samples(model, tmp_path):
    trained(model, steps=2)
    core.export(model, model.with_suffix(".npz"), tmp_path / "served")
    ids = dict.fromkeys(("user_id", "ad_id", "site_id"), np.ones((3, 1), "int64"))
    (scores,) = served(tmp_path / "served", {**ids, "dense_input": np.eye(3, dtype="float32")})
    assert scores.sum(axis=1) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    ("file", "old", "new", "flags", "cause"),
    [
        ("click_reader.py", "slots = {}", "slots = 1 / 0", {}, r"reader.py, line \d+, raised Zero"),
        ("click_reader.py", "[*ids, dense]", "ids", {}, "no item for dense_input"),
        ("click_reader.py", "dense]", "-dense]", {"shuffle": True}, "--shuffle is for ampify's"),
        ("config.yaml", '"click_reader"', '"gone"', {}, "names the reader gone"),
        ("config.yaml", "epochs: 2", "epochs: many", {}, "runner.epochs is 'many'"),
        ("config.yaml", "epochs: 2", "reader_type: QueueDataset", {}, "does not run"),
        ("config.yaml", "epochs: 2", "model_init_path: last", {}, "rec_static.pdparams"),
        ("config.yaml", "", "", {"data": "clients/{client}"}, "a party or a client"),
    ],
)
def test_what_cannot_be_trained_is_named(file, old, new, flags, cause, model, tmp_path):
    edit(tmp_path / "job" / file, old, new)
    with pytest.raises(InputError, match=cause):
        trained(model, **flags)


def test_a_folder_whose_job_has_gone_needs_flags(model, tmp_path):
    shutil.rmtree(tmp_path / "job")
    with pytest.raises(InputError, match="which is not there"):
        trained(model, data=ADS / "day1")
    assert trained(model, data=ADS / "day1", slots=SLOTS)[0].samples == 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("runner: [", "not valid YAML"),
        ("runner: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("Global: {model_name: ocr}", "not the config of a PaddleRec job"),
        ("runner: &loop {again: *loop}", "more than 10,000 settings"),
    ],
)
def test_a_file_that_is_no_config_is_refused(text, cause, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_job_config(tmp_path / "config.yaml")


@pytest.mark.slow
def test_an_error_in_the_model_names_its_line(tmp_path):
    edit(copied(tmp_path) / "config.yaml", "width: 4", "")
    with pytest.raises(InputError, match=r"static_model.py, line \d+, raised"):
        core.convert(tmp_path / "job" / "config.yaml", tmp_path / "model")


PAIRWISE = """
import paddle

class Towers(paddle.nn.Layer):
    def forward(self, user, ad, other):
        table = paddle.nn.Embedding(200, 4)
        return [(table(user) * table(item)).sum(2) for item in (ad, other)]

class StaticModel:
    def __init__(self, config):
        self.batch_size = config.get("runner.train_batch_size")

    def create_feeds(self, is_infer=False):
        names = ["click", "user", "ad", "other"]
        return [paddle.static.data(name, [None, 1], "int64") for name in names[: 4 - is_infer]]

    def net(self, feeds):
        liked, other = Towers()(*feeds[1:])
        self.cost = paddle.nn.functional.relu(paddle.ones([self.batch_size, 1]) - liked + other)

    def create_optimizer(self):
        paddle.optimizer.SGD(0.1).minimize(self.cost.mean())
"""


@pytest.mark.slow
def test_a_split_job_without_a_label_exports_what_its_network_returns(tmp_path):
    job = copied(tmp_path)
    (job / "static_model.py").write_text(PAIRWISE)
    edit(job / "config.yaml", "train_batch_size: 50", "train_batch_size: 300")
    model, weights = tmp_path / "model", tmp_path / "weights.npz"
    core.convert(job / "config.yaml", model, servers=1, trainers=2)
    done = installed_ampify("train", model, "--save", weights, "--json")
    # The model has its batch size built in, so each epoch leaves the last 100 samples out.
    assert done.json["samples"] == 1800
    report = core.export(model, weights, tmp_path / "served").report
    assert [feed["name"] for feed in report["feeds"]] == ["user", "ad"]
    assert [fetch["shape"] for fetch in report["fetches"]] == [[-1, 1]]
