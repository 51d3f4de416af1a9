import numpy as np
import pytest

from support.command import ampify, installed_ampify
from support.paths import SAMPLES

MODEL, INPUTS = SAMPLES / "cnn" / "pir", SAMPLES / "cnn" / "inputs.npz"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    assert "on 1 file" in ampify("convert", MODEL, "-o", folder, "--inputs", INPUTS).out
    return folder


def test_a_sound_conversion_prints_one_document_and_none_of_paddles_noise(converted):
    done = installed_ampify("verify", MODEL, converted, "--inputs", INPUTS, "--json")
    assert (done.code, done.err, done.json["passed"]) == (0, "", True)
    assert 0 < done.json["error"] < 1e-2


def test_a_missed_tolerance_exits_1_naming_an_op(converted):
    done = ampify("verify", MODEL, converted, "--tolerance", "1e-9")
    assert done.code == 1
    assert "seeded, image [2, 1, 12, 12]" in done.out
    assert "error: op " in done.err


def test_wrong_inputs_exit_2_with_the_expected_feeds(converted, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones(3))
    done = ampify("verify", MODEL, converted, "--inputs", tmp_path / "x.npz")
    assert done.code == 2
    assert "image: float32 [-1, 1, 12, 12]" in done.err


def test_the_text_says_which_metric_counted_the_answers(converted):
    done = ampify("verify", MODEL, converted, "--inputs", INPUTS, "--min-agreement", "0.9")
    assert done.code == 0
    assert "100% by argmax (at least 90%)" in done.out


@pytest.mark.parametrize("flags", [["--metric", "argmx"], ["--min-agreement", "97"]])
def test_a_bad_goal_exits_2(converted, flags):
    assert ampify("verify", MODEL, converted, *flags).code == 2
    assert ampify("convert", MODEL, "--dry-run", "--inputs", INPUTS, *flags).code == 2
