"""With each extra. Each is installed beside `paddle`, and apart from the others."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.manual import run_page
from support.parties import ADS as PARTIES
from support.parties import ads_columns, as_flags, convert_apart, own_options, share_out
from support.paths import ROOT, SAMPLES, training_programs

CNN, ADS = SAMPLES / "cnn", SAMPLES / "ads"


@pytest.fixture
def ampify(environment):
    def succeed(*arguments):
        done = environment.ampify(*arguments)
        assert done.code == 0, done.err
        return done

    return succeed


def test_both_jobs_of_the_readme_run(environment, tmp_path):
    environment.hold("paddle")
    run_page(ROOT / "README.md", tmp_path, environment.bin)
    assert (tmp_path / "cnn_amp" / "inference.pdiparams").exists()
    assert (tmp_path / "served" / "inference.pdiparams").exists()


def test_ray_trains_a_split_from_text(environment, ampify):
    environment.hold("paddle", "ray")
    main, startup = training_programs("ads", "pir")
    ampify("convert", main, "--startup", startup, "--servers", "1", "-o", "split")
    done = ampify("train", "split", "--data", ADS / "day1", "--steps", "3", "--json")
    assert len(done.json["losses"]) == 3


@pytest.mark.parametrize("target", ["openvino", "onnx"])
def test_one_extra_serves_both_formats_in_its_runtime(environment, ampify, target):
    environment.hold("paddle", target)
    for saved_as in ("desc", "pir"):
        ampify("convert", CNN / saved_as, "--target", target, "-o", saved_as)
        ampify("verify", CNN / saved_as, saved_as, "--inputs", CNN / "inputs.npz")


def test_parties_match_their_rows_and_train(environment, ampify, tmp_path):
    environment.hold("paddle", "parties")
    share_out(convert_apart(tmp_path), ads_columns(200))
    options = own_options(tmp_path, steps=2)

    def train(name):
        return ampify("train", f"{name}/party-{name}", *as_flags(options[name]), "--json")

    with ThreadPoolExecutor() as threads:
        assert {done.json["steps"] for done in threads.map(train, PARTIES)} == {2}


def test_yaml_gzip_and_tensorboard_work(environment, ampify, tmp_path):
    environment.hold("paddle", "data", "tensorboard")
    ampify("convert", SAMPLES / "paddlerec" / "config.yaml", "--level", "O0", "-o", "job")
    main, startup = training_programs("ads", "desc")
    ampify("convert", main, "--startup", startup, "-o", "model")
    (tmp_path / "day.gz").write_bytes(gzip.compress(min((ADS / "day1").iterdir()).read_bytes()))
    ampify("train", "model", "--data", "day.gz", "--tensorboard", "curves")
    assert any((tmp_path / "curves").rglob("events.out.tfevents.*"))
