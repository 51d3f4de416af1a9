import pytest

from ampify import core
from ampify.core.training.backend import LostError
from ampify.core.training.ray.server import Server

from support.paths import training_file
from support.splitting import equal, split, train_here


@pytest.mark.parametrize(
    ("name", "mode"), [("adam_lazy", "sync"), ("encoder", "sync"), ("ctr", "geo")]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, mode, format, tmp_path):
    folder, run = tmp_path / "split", tmp_path / "run"
    amp = {"level": "O1", "incr_every_n_steps": 4, "lr_schedule": "inverse-time:gamma=0.1"}
    split(name, format, folder, mode=mode, k_steps=1, trainers=2 if mode == "sync" else 1, **amp)
    data = str(training_file(name, "data.npz"))
    whole, unbroken = train_here(folder, data=data, steps=6)
    train_here(folder, data=data, steps=3, checkpoint=run, checkpoint_every=2)
    rest, resumed = train_here(folder, data=data, steps=6, checkpoint=run, resume=True)
    assert equal(resumed, unbroken)
    assert (rest.first_step, rest.losses, rest.loss_scale) == (
        3,
        whole.losses[3:],
        whole.loss_scale,
    )
    assert len(list(run.glob("step-*"))) == 1


def test_a_server_lost_while_it_saves_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    folder, run, saves, save = tmp_path / "split", tmp_path / "run", [], Server.save
    split("momentum", "desc", folder)
    whole, unbroken = train_here(folder)

    def failing(server, path):
        saves.append(path)
        if len(saves) == 4:
            raise LostError("server-1 was lost.")
        save(server, path)

    monkeypatch.setattr(Server, "save", failing)
    result, restarted = train_here(folder, checkpoint=run, checkpoint_every=5, max_restarts=1)
    assert equal(restarted, unbroken)
    assert (result.losses, result.details["restarts"]) == (whole.losses, 1)


def test_a_checkpoint_is_neither_overwritten_nor_given_to_another_split(tmp_path):
    run = tmp_path / "run"
    split("ctr", "desc", tmp_path / "two")
    split("ctr", "desc", tmp_path / "three", servers=3)
    with pytest.raises(core.InputError, match="holds no checkpoint"):
        train_here(tmp_path / "two", checkpoint=run, resume=True)
    train_here(tmp_path / "two", steps=1, checkpoint=run)
    with pytest.raises(core.InputError, match="holds a checkpoint already"):
        train_here(tmp_path / "two", checkpoint=run)
    with pytest.raises(core.InputError, match="another placement"):
        train_here(tmp_path / "three", checkpoint=run, resume=True)
    index = run / "checkpoint.json"
    index.write_text(index.read_text().replace('"step-', '"../step-'))
    with pytest.raises(core.InputError, match="did not write"):
        train_here(tmp_path / "two", checkpoint=run, resume=True)
