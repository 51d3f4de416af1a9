import pickle
import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core.errors import InputError
from ampify.core.formats.weights.pdparams import read_checkpoint
from ampify.core.options.train import TrainOptions
from ampify.core.progress import Progress
from ampify.core.training.launch import launch

from support.paths import training_file
from support.splitting import load, programs
from support.training import convert_fixture


def train(folder, name="ctr", **options):
    data = str(training_file(name, "data.npz"))
    return launch(folder, TrainOptions.of(data=data, **options), Progress())


def test_a_resumed_run_ends_as_an_unbroken_one(format, tmp_path):
    folder, kept = tmp_path / "out", tmp_path / "kept"
    schedule = "noam:d_model=1,warmup_steps=3"
    convert_fixture("encoder", format, folder, level="O2", lr_schedule=schedule)
    whole = train(folder, "encoder", steps=4, save=tmp_path / "whole.pdparams")
    train(folder, "encoder", steps=2, checkpoint=kept)
    with pytest.raises(InputError, match="holds a checkpoint already"):
        train(folder, "encoder", steps=2, checkpoint=kept)
    rest = train(folder, "encoder", steps=4, checkpoint=kept, resume=True, save=tmp_path / "r.npz")

    assert (rest.first_step, rest.losses) == (2, whole.losses[2:])
    np.testing.assert_equal(
        dict(np.load(tmp_path / "r.npz")), read_checkpoint(tmp_path / "whole.pdparams")
    )


def test_save_gives_the_fp32_parameters_under_their_names(format, tmp_path):
    init = training_file("cnn_train", "init.npz")
    convert_fixture("cnn_train", format, tmp_path / "out", level="O2")
    train(tmp_path / "out", "cnn_train", steps=0, init=init, save=tmp_path / "saved.npz")
    np.testing.assert_equal(load(tmp_path / "saved.npz"), load(init))


def test_init_stands_in_for_a_startup_program(format, tmp_path):
    init = training_file("adam", "init.npz")
    options = {"level": "O2", "learning_rate": 0.003}
    convert_fixture("adam", format, tmp_path / "with", **options)
    convert_fixture("adam", format, tmp_path / "without", startup=None, **options)
    with pytest.raises(InputError, match="--startup, or give its value with --init"):
        train(tmp_path / "without", steps=1)
    results = [train(tmp_path / name, steps=3, init=init) for name in ("with", "without")]
    assert results[0].losses == pytest.approx(results[1].losses, rel=1e-5)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_training_goes_on_from_a_converted_checkpoint(level, format, tmp_path):
    convert_fixture("checkpoint", format, tmp_path, level=level, startup=None)
    result = train(tmp_path, steps=3)
    expected = train(training_file("checkpoint", format), steps=3)
    assert result.emulated == (level == "O2")
    assert result.losses == pytest.approx(expected.losses, rel=1e-3)


def test_a_program_without_an_optimizer_is_not_trained(format, tmp_path):
    convert_fixture("no_optimizer", format, tmp_path)
    with pytest.raises(InputError, match="no optimizer"):
        train(tmp_path)


def test_another_models_parameters_are_refused(tmp_path):
    np.savez(tmp_path / "init.npz", **{"fc1.bias": np.zeros(3, np.float32)})
    with pytest.raises(InputError, match=r"holds fc1.bias as float32 \[3\]"):
        train(training_file("ctr", "desc"), init=tmp_path / "init.npz")


def test_a_readers_variables_are_fed_by_name(tmp_path):
    convert_fixture("data_loader", "desc", tmp_path, level="O0")
    folders = (training_file("data_loader", "desc"), tmp_path)
    original, converted = (train(folder, "data_loader", steps=3).losses for folder in folders)
    assert (len(original), original) == (3, converted)


def test_a_table_declared_for_paddles_own_servers_trains_unsplit(tmp_path):
    main, startup = programs("distributed", "desc")
    core.convert(main, tmp_path / "out", startup=startup)
    np.savez(tmp_path / "data.npz", ids=np.arange(64), label=np.ones(64, np.float32))
    for steps in (0, 2):
        files = {"data": str(tmp_path / "data.npz"), "save": tmp_path / f"{steps}.npz"}
        launch(tmp_path / "out", TrainOptions.of(steps=steps, **files), Progress())
    before, after = (load(tmp_path / f"{steps}.npz") for steps in (0, 2))
    assert not any(np.array_equal(before[name], after[name]) for name in before)


def test_the_startup_program_is_found_under_any_name_without_a_report(format, tmp_path):
    main, startup = programs("ctr", format)
    renamed = shutil.copy(startup, tmp_path / f"begin{startup.suffix}")
    core.convert(main, tmp_path / "out", startup=renamed)
    (tmp_path / "out" / "report.json").unlink()
    assert len(train(tmp_path / "out", steps=2).losses) == 2


def test_a_nested_checkpoint_serves_init_and_params(tmp_path):
    init, nested = load(training_file("ctr", "init.npz")), tmp_path / "saved.pdparams"
    state = {f"net.{name}": array for name, array in init.items()}
    names = {"StructuredToParameterName@@": {f"net.{name}": name for name in init}}
    scheduler = {"LR_Scheduler": {"last_epoch": 7, "last_lr": 0.1}}
    nested.write_bytes(pickle.dumps({"model": state | names, "epoch": 3, "optimizer": scheduler}))
    train(training_file("ctr", "desc"), steps=0, init=nested, save=tmp_path / "start.npz")
    np.testing.assert_equal(load(tmp_path / "start.npz"), init)

    convert_fixture("ctr", "desc", tmp_path / "out", params=nested, level="O2")
    written = pickle.loads((tmp_path / "out" / "main.pdparams").read_bytes())
    assert written["net.fc1.weight"].dtype == np.float16
    assert {key: written[key] for key in (*names, *scheduler)} == names | scheduler
