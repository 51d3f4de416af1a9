import pytest

from ampify.core.partition.split_folder import read_fleet_split

from support.command import ampify
from support.fleet import HAS_SERVERS, convert, programs_of
from support.paths import ROOT, training_file

DATA = training_file("ctr", "data.npz")


def verify(model, folder):
    return ampify("verify", programs_of(model)[0], folder, "--inputs", DATA, "--json")


@pytest.mark.skipif(HAS_SERVERS, reason="this Paddle has parameter servers")
def test_a_paddle_without_servers_names_the_releases_that_have_them(tmp_path):
    outcome = ampify("train", convert("ctr", tmp_path / "split"), "--data", DATA)
    assert (outcome.code, "2.6.2 and 3.0.0" in outcome.err) == (3, True)


def test_checkpoints_are_left_to_ray(tmp_path):
    flags = ("--data", DATA, "--checkpoint", tmp_path / "run")
    outcome = ampify("train", convert("ctr", tmp_path / "split"), *flags)
    assert (outcome.code, "--runtime ray" in outcome.err) == (2, True)


def test_verify_steps_the_trainer_beside_the_original(tmp_path):
    flags = ("--learning-rate", 1, "--lr-schedule", "noam:d_model=4,warmup_steps=5")
    outcome = verify("shared_table", convert("shared_table", tmp_path / "split", *flags))
    assert (outcome.code, outcome.json["steps"]) == (0, 20)
    assert outcome.json["error"] < 1e-4
    assert "servers were not started" in outcome.err


def test_a_parameter_that_no_op_reads_is_kept_for_saving(tmp_path):
    model = ROOT / "tests" / "fixtures" / "split" / "recurrent" / "desc"
    folder = convert(model, tmp_path / "split")
    assert "lstm_0.w_0" in read_fleet_split(folder).plan.shapes
    assert verify(model, folder).code == 0


def test_verify_fails_the_split_of_another_program(tmp_path):
    folder = convert("ctr", tmp_path / "split")
    assert verify("sgd_sparse_clip", folder).json["error"] > 1e-2
    assert "with sgd" in verify("adam", folder).json["failures"][0]


def test_verify_says_that_it_cannot_run_the_servers_adam(tmp_path):
    outcome = verify("adam", convert("adam", tmp_path / "split"))
    assert (outcome.code, outcome.json["error"]) == (0, None)
    assert "nothing was run" in outcome.err
