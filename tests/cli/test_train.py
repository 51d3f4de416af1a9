import shutil

import numpy as np
import pytest

from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.ir.build import Builder
from ampify.core.ir.edit import remove_ops
from ampify.core.passes.rates import last_values

from support.command import ampify
from support.paths import SAMPLES, training_file, training_programs

DATA = training_file("ctr", "data.npz")


def convert(name, format, output, *flags):
    main, startup = training_programs(name, format)
    return ampify("convert", main, "--startup", startup, "-o", output, *flags)


def test_the_sample_converts_and_learns(format, tmp_path):
    converted = convert("ctr", format, tmp_path, "--level", "O2", "--init-loss-scaling", 2**24)
    assert "ampify.stop_update freezes it" in converted.out
    inspected = ampify("inspect", tmp_path, "--json").json["training"]
    assert inspected["optimizers"] == {"sgd": 7}
    assert inspected["loss_scaling"]["good_steps"] == "ampify.good_steps"

    result = ampify("train", tmp_path, "--data", DATA, "--steps", 200, "--json").json

    assert len(result["losses"]) == 200
    assert sum(result["losses"][-5:]) < 0.7 * sum(result["losses"][:5])
    assert result["emulated"]
    assert result["loss_scale"] == 2 ** (24 - result["skipped_steps"]) < 2**24


def test_verify_follows_dropout_a_new_rate_and_a_schedule(format, tmp_path):
    schedule = ("--learning-rate", 0.01, "--lr-schedule", "exponential:gamma=0.5,decay_steps=2")
    convert("encoder", format, tmp_path, "--init-loss-scaling", 2**19, *schedule)
    main, data = training_programs("encoder", format)[0], training_file("encoder", "data.npz")
    outcome = ampify("verify", main, tmp_path, "--inputs", data, "--steps", 8, "--json")
    assert outcome.code == 0, outcome.err
    assert 0 < outcome.json["error"] < 0.05
    assert outcome.json["steps"] + outcome.json["skipped_steps"] == 8


def test_verify_fails_a_program_that_trains_otherwise(tmp_path):
    convert("momentum", "desc", tmp_path)
    outcome = ampify("verify", training_programs("sgd_dense", "desc")[0], tmp_path, "--steps", 3)
    assert outcome.code == 1
    assert "the weights have an error of" in outcome.err


def test_labels_that_the_loss_cannot_take_are_bad_input(tmp_path):
    data = dict(np.load(SAMPLES / "cnn_train" / "data.npz"))
    np.savez(tmp_path / "data.npz", **data | {"label": data["label"] + 100})
    outcome = ampify("train", SAMPLES / "cnn_train" / "desc", "--data", tmp_path / "data.npz")
    assert outcome.code == 2
    assert "its loss takes labels from 0 to 3" in outcome.err


def test_a_rate_that_float32_would_lose_is_refused(tmp_path):
    assert convert("ctr", "desc", tmp_path, "--learning-rate", 1e-60).code == 2


def test_without_a_startup_program_the_summary_says_so(format, tmp_path):
    outcome = ampify("convert", training_programs("ctr", format)[0], "-o", tmp_path)
    assert "holds just the new state" in outcome.out


def test_a_damaged_checkpoint_stops_the_conversion(tmp_path):
    folder = shutil.copytree(training_file("checkpoint", "desc"), tmp_path / "in")
    (folder / "main.pdopt").write_bytes(b"cos\nsystem\n.")
    outcome = ampify("convert", folder, "-o", tmp_path / "out")
    assert (outcome.code, (tmp_path / "out").exists()) == (2, False)
    assert "main.pdopt is not a valid checkpoint" in outcome.err


@pytest.mark.parametrize(
    ("startup", "cause"),
    [
        (training_programs("ctr", "pir")[1], "different formats"),
        (training_programs("ctr", "desc")[0], "not the startup program"),
        (SAMPLES / "cnn" / "desc" / "inference.pdmodel", "not the startup program"),
    ],
)
def test_a_wrong_startup_program_is_refused(startup, cause):
    outcome = ampify(
        "convert", training_programs("ctr", "desc")[0], "--startup", startup, "--dry-run"
    )
    assert outcome.code == 2
    assert cause in outcome.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-size", 0], "not a valid batch-size"),
        (["--save", "weights.txt"], ".npz or .pdparams"),
        (["--save", DATA], "would overwrite the input"),
        (["--resume"], "needs --checkpoint"),
        (["--address", "127.0.0.1:1"], "is for a split"),
    ],
)
def test_bad_flags_are_refused_before_training(flags, cause):
    outcome = ampify("train", training_file("ctr", "desc"), "--data", DATA, *flags)
    assert outcome.code == 2
    assert cause in outcome.err


def test_a_large_weight_that_the_startup_program_lists_stays_fp32(format, tmp_path):
    main, startup_path = training_programs("ctr", format)
    startup = read_program(startup_path)
    bias = last_values(startup)["fc3.bias"]
    attrs = {"values" if format == "pir" else "fp32_values": (1e6,), "shape": (1,)}
    remove_ops(startup, [bias.producer])
    Builder(startup).op("assign_value", {"out": bias}, dtype="float32", **attrs)
    (tmp_path / startup_path.name).write_bytes(serialise_program(startup))
    outcome = ampify(
        "convert", main, "--startup", tmp_path / startup_path.name, "--dry-run", "--json"
    )
    assert "large-value" in outcome.out
