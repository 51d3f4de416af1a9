import textwrap

import numpy as np
import pytest

from ampify.core import InputError
from ampify.core.data import generators
from ampify.core.formats.arrays import read_arrays
from ampify.core.formats.user_functions import UserFunction
from ampify.core.progress import Progress

from support.command import ampify
from support.daily_jobs import JOBS, ads_job, history
from support.in_process import in_process  # noqa: F401
from support.paths import SAMPLES
from support.splitting import equal, train_here


def function_of(body, folder, arguments=""):
    text = f"import numpy as np\ndef feeds({arguments}):\n{textwrap.indent(body, '    ')}"
    (folder / "mine.py").write_text(text)
    return UserFunction(str(folder / "mine.py"), "feeds")


def spooled(function, folder):
    generators.spool(function, "det", ["x", "y"], folder, Progress())
    return [read_arrays(file) for file in sorted(folder.glob("*.npz"))]


def test_feeds_come_by_name_or_by_position_and_may_depend_on_the_model(tmp_path):
    body = "a = np.zeros(1)\nyield {'y': a, 'x': [1]}\na += len(model)\nyield [2], a"
    feeds = spooled(function_of(body, tmp_path, "model"), tmp_path)
    assert [(each["x"].item(), each["y"].item()) for each in feeds] == [(1, 0), (2, 3)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return {'x': 1, 'y': 1}", "returns a dict"),
        ("return []", "yields no feeds"),
        ("yield 1, 2\nyield 1 / 0", "ZeroDivisionError at line 4"),
        ("yield 1, 2\nyield np.ones(2)", "feed 2 of .*mine.py:feeds has 1 items"),
        ("yield {'x': 'a photo.jpg'}", "not numbers"),
        ("while True: yield 1, 2", "more than 5 feeds"),
    ],
)
def test_a_bad_generator_is_refused(body, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(generators, "MOST_FEEDS", 5)
    with pytest.raises(InputError, match=cause):
        spooled(function_of(body, tmp_path), tmp_path)


def test_the_commands_take_a_generator_that_prints(tmp_path):
    model, inputs = SAMPLES / "cnn" / "desc", SAMPLES / "cnn" / "inputs.npz"
    body = f"print('loading')\nfor _ in range(3): yield dict(np.load({str(inputs)!r}))"
    flags = ["--inputs", function_of(body, tmp_path), "--json"]
    converted = ampify("convert", model, "-o", tmp_path / "out", *flags)
    assert (converted.code, converted.json["data"]["files"]) == (0, 3)

    strict = ampify("verify", model, tmp_path / "out", "--tolerance", "0", *flags)
    assert "mine.py:feeds/00001.npz" in strict.json["failures"][0]

    (name,) = np.load(inputs)
    function_of(f"yield {{{name!r}: np.ones(3, 'float32')}}", tmp_path)
    verified = ampify("verify", model, tmp_path / "out", *flags)
    assert verified.code == 2
    assert f"mine.py:feeds/00001.npz holds {name} with the shape [3]" in verified.err


DAYS = """
import os
batch = {name: np.zeros((8, 1), "int64") for name in ("click", "user", "ad", "site")}
for number in os.environ["BATCHES"].split():
    batch["user"][:] = int(number)
    yield batch | {"dense": np.ones((8, 3), "float32")}
"""


@pytest.fixture(params=JOBS)
def run_on(request, tmp_path, monkeypatch):
    """Trains on batches with these numbers, going on from the run before."""
    folder, run = ads_job(request.param, tmp_path / "model"), tmp_path / "run"
    data = str(function_of(DAYS, tmp_path, "rank, trainers"))

    def trained(batches, steps=None, **options):
        monkeypatch.setenv("BATCHES", batches)
        job = {"checkpoint": run, "resume": run.exists()} | options
        return train_here(folder, data=data, steps=steps, **job)

    return trained


def test_a_resumed_generator_must_give_the_batches_that_were_used(run_on, tmp_path):
    run_on("1 2 3 4", steps=2)
    with pytest.raises(InputError, match="first 2 batches"):
        run_on("1 9 2 3 4")
    assert history(tmp_path / "run") == [(2, "finished")]
    resumed = run_on("1 2 3 4")[1]
    assert equal(resumed, run_on("1 2 3 4", checkpoint=None, resume=False)[1])


def test_a_failed_day_is_dropped_only_on_purpose(run_on):
    with pytest.raises(InputError, match="oops"):
        run_on("1 2 3 4 5 6 7 8 oops", checkpoint_every=4)
    with pytest.raises(InputError, match="--skip-unfinished"):
        run_on("11 12 13 14")
    assert run_on("11 12 13 14", skip_unfinished=True)[0].steps == 4


@pytest.mark.parametrize(("batches", "steps"), [("1 2", None), ("1 2 unread", 2)])
def test_a_new_day_follows_one_that_has_ended(batches, steps, run_on):
    run_on(batches, steps)
    assert run_on("3 4 5 6")[0].steps == 4
