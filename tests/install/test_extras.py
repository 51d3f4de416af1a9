"""With each extra. All but `paddle` are installed beside Paddle, and apart from each other."""

import pytest

from support.environments import Environment, succeed
from support.manual import run_page
from support.paths import ROOT, SAMPLES, training_programs

CNN, ADS = SAMPLES / "cnn", SAMPLES / "ads"


@pytest.fixture(scope="module")
def with_paddle(environment, sources):
    environment.install(sources["wheel"], "paddle")
    succeed(environment.bin / "pip", "uninstall", "--yes", "ampify")
    return environment


@pytest.fixture
def installed(python, with_paddle, sources, tmp_path):
    def install(extra, source):
        environment = Environment(python, tmp_path / "environment", beside=with_paddle)
        environment.install(sources[source], extra)
        return environment

    return install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_jobs_of_the_readme_run(installed, source, tmp_path):
    run_page(ROOT / "README.md", tmp_path, installed("paddle", source).bin)
    assert (tmp_path / "cnn_amp" / "inference.pdiparams").exists()
    assert (tmp_path / "served" / "inference.pdiparams").exists()


def test_ray_trains_a_split_from_text(installed):
    ampify, (main, startup) = installed("ray,data", "git").ampify, training_programs("ads", "pir")
    assert ampify("convert", main, "--startup", startup, "--servers", "1", "-o", "split").code == 0
    done = ampify("train", "split", "--data", ADS / "day1", "--steps", "3", "--json")
    assert len(done.json["losses"]) == 3


@pytest.mark.parametrize("target", ["openvino", "onnx"])
def test_one_extra_serves_both_formats_in_its_runtime(installed, target):
    ampify = installed(target, "wheel").ampify
    for saved_as in ("desc", "pir"):
        assert ampify("convert", CNN / saved_as, "--target", target, "-o", saved_as).code == 0
        done = ampify("verify", CNN / saved_as, saved_as, "--inputs", CNN / "inputs.npz")
        assert done.code == 0, done.err
