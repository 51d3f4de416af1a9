"""The written programs in Paddle's own executor and loaders, with no emulation."""

import subprocess
import sys

import numpy as np
import pytest

from ampify.core.formats.programs import read_program
from ampify.core.formats.weights.pdparams import read_checkpoint, write_checkpoint

from support.paths import ROOT, SUFFIX, training_file, training_programs
from support.training import Run, convert_fixture, share_apart


def in_stock_paddle(folder, format, *arguments, first=()):
    startup, main = (folder / f"{stem}{SUFFIX[format]}" for stem in ("startup", "main"))
    names = ",".join(read_program(main).persistables())
    script, out = ROOT / "tests" / "support" / "stock_paddle.py", folder / "state.npz"
    command = [sys.executable, script, out, *first, startup, main, "--names", names, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return dict(np.load(out))


def test_skipped_and_applied_steps_run_in_order(format, tmp_path):
    """At O0 the loss scaling runs on real CPU kernels. The first scale makes step 1 overflow."""
    options = {"level": "O0", "loss_scaling": "dynamic", "init_loss_scaling": 3.4e38}
    schedule = "exponential:gamma=0.5,decay_steps=2"
    convert_fixture(
        "cnn_train", format, tmp_path, decr_ratio=1e-36, lr_schedule=schedule, **options
    )
    run = Run(tmp_path, "cnn_train")
    start = dict(run.trainer.state()) | {"fc.weight": 100 * run.start["fc.weight"]}
    run.trainer.load(start)
    parameters = {name: start[name] for name in run.start}
    write_checkpoint(tmp_path / "start.pdparams", parameters.items())
    write_checkpoint(tmp_path / "start.pdopt", start.items())

    data = training_file("cnn_train", "data.npz")
    got = in_stock_paddle(
        tmp_path, format, "--load", tmp_path / "start", "--data", data, "--steps", 4
    )

    assert [step.skipped for step in run.steps(4)] == [True, False, False, False]
    assert got["ampify.step"] == 3
    assert got["ampify.loss_scaling"] == pytest.approx(340)
    moved = [{n: end[n] - start[n] for n in parameters} for end in (got, dict(run.trainer.state()))]
    assert share_apart(*moved) < 1e-4


def test_a_converted_checkpoint_loads(format, tmp_path):
    convert_fixture("checkpoint", format, tmp_path, level="O2")
    saved = read_checkpoint(training_programs("checkpoint", format)[0].with_suffix(".pdparams"))

    got = in_stock_paddle(tmp_path, format, "--load", tmp_path / "main")

    assert got["fc1.weight"].dtype == np.float16
    assert np.array_equal(got["fc1.weight"], saved["fc1.weight"].astype(np.float16))
    assert np.array_equal(got["fc1.weight.master"], saved["fc1.weight"])
    assert got["fc1.weight_beta1_pow_acc_0"] == pytest.approx(0.9**4)


def test_the_new_state_alone_follows_the_models_own_startup(format, tmp_path):
    convert_fixture("momentum", format, tmp_path, level="O2", startup=None)

    got = in_stock_paddle(tmp_path, format, first=[training_programs("momentum", format)[1]])

    master = got["fc1.weight.master"]
    assert got["fc1.weight"].dtype == np.float16
    assert np.array_equal(got["fc1.weight"], master.astype(np.float16))
    assert not np.array_equal(got["fc1.weight"], master)
    assert got["ampify.loss_scaling"] == 65536
