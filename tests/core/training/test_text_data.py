import numpy as np
import pytest

from ampify import core
from ampify.core.commands import train
from ampify.core.commands.verify import training
from ampify.core.files.locks import sole_writer

from support.command import ampify
from support.data_files import samples_of, write_samples
from support.in_process import called_here
from support.splitting import DATA, INIT, distance, load, programs, split, train_here

ROWS = 256


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    for module in (train, training):
        monkeypatch.setattr(module, "run_in_child", called_here)


@pytest.fixture
def day(tmp_path):
    samples = samples_of(load(DATA), ROWS)
    write_samples(tmp_path / "day" / "part-0", samples[:10], "slots")
    write_samples(tmp_path / "day" / "part-1.gz", samples[10:], "slots")
    return tmp_path / "day"


@pytest.fixture
def folder(format, tmp_path):
    main, startup = programs("adam_lazy", format)
    return core.convert(main, tmp_path / "converted", startup=startup, level="O0").output


def test_text_trains_as_its_arrays_do_and_resumes(folder, day, tmp_path):
    expected = core.train(folder, DATA, init=INIT, steps=4).losses
    flags = ["--data", *sorted(day.iterdir()), "--checkpoint", tmp_path / "run", "--json"]
    begun = ampify("train", folder, *flags, "--init", INIT, "--steps", 1).json
    assert begun["losses"] + ampify("train", folder, *flags, "--resume").json["losses"] == expected


def test_a_bad_line_stops_the_job_or_is_counted(folder, day, tmp_path):
    (day / "part-2").write_text("ids:1\n")
    stopped = ampify("train", folder, "--data", day, "--save", tmp_path / "saved.npz")
    assert (stopped.code, (tmp_path / "saved.npz").exists()) == (2, False)
    assert "part-2, line 1: ids has 1 values, and takes 6" in stopped.err
    flags = ["--max-bad-lines", 1, "--epochs", 2, "--shuffle", "--json"]
    report = ampify("train", folder, "--data", day, *flags).json
    assert (report["bad_lines"], report["steps"]) == (1, 8)


def test_a_split_shares_the_files_as_it_shares_an_npz(format, day, tmp_path):
    split("adam_lazy", format, tmp_path / "split")
    _, expected = train_here(tmp_path / "split", steps=4, init=INIT)
    result, found = train_here(tmp_path / "split", data=day, steps=None, init=INIT)
    assert (result.details["trainer_steps"], distance(found, expected)) == ([4, 4], 0)


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_a_trainer_may_have_no_samples(mode, day, tmp_path):
    split("sgd_sparse_clip", "desc", tmp_path / "split", mode=mode)
    result, found = train_here(tmp_path / "split", data=day / "part-0", steps=None)
    assert result.details["trainer_steps"] == [1, 0]
    assert all(np.isfinite(array).all() for array in found.values())


def test_verify_takes_the_same_files(folder, format, day, tmp_path):
    text = write_samples(tmp_path / "counted", samples_of(load(DATA), 100), "multislot")
    original = programs("adam_lazy", format)[0]
    for inputs in ([day], [day / "part-*"], [text, "--slots", ",".join(load(DATA))]):
        report = ampify(
            "verify", original, folder, "--steps", 3, "--json", "--inputs", *inputs
        ).json
        assert (report["passed"], report["steps"]) == (True, 3)


def test_a_checkpoint_has_one_writer(folder, tmp_path):
    with sole_writer(tmp_path / "run", "--checkpoint"):
        outcome = ampify("train", folder, "--data", DATA, "--checkpoint", tmp_path / "run")
    assert (outcome.code, "another run of ampify" in outcome.err) == (2, True)
