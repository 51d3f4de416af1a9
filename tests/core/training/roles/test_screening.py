import numpy as np
import pytest

from ampify import core
from ampify.core.training.roles.screening import Screen

from support.splitting import DATA, INIT, equal, laid_out, latest_checkpoint, load, train_here
from support.text_programs import program_of

LAYOUTS = [(0, "sync"), (2, "sync"), (2, "async"), (2, "geo")]


def spoiled(tmp_path, value):
    """With one trainer, the third batch holds the value."""
    arrays = load(DATA)
    arrays["dense"][70] = value
    np.savez(tmp_path / "spoiled.npz", **arrays)
    return tmp_path / "spoiled.npz"


@pytest.mark.parametrize(
    ("layout", "amp", "value"),
    [
        *((layout, {}, np.nan) for layout in LAYOUTS),
        (LAYOUTS[0], {"level": "O2", "dtype": "bfloat16"}, -np.inf),
        (LAYOUTS[1], {"level": "O1", "init_loss_scaling": 8}, np.inf),
    ],
)
def test_a_batch_that_is_not_finite_is_named_and_changes_nothing(layout, amp, value, tmp_path):
    (servers, mode), data = layout, spoiled(tmp_path, value)
    folder = laid_out("ctr", "desc", tmp_path / "out", servers, 1, mode=mode, **amp)
    sound, before = train_here(folder, data=data, steps=2)
    result, after = train_here(folder, data=data, steps=3, checkpoint=tmp_path / "run")
    assert equal(after, before)
    assert (result.skipped_steps, result.loss_scale) == (1, sound.loss_scale)
    assert result.warnings == ["step 3 was skipped: its batch holds NaN or infinity in dense"]


def test_one_trainers_batch_skips_the_step_of_all_in_sync_mode(tmp_path):
    folder, data = laid_out("adam_lazy", "pir", tmp_path / "out", 2, 2), spoiled(tmp_path, np.nan)
    _, before = train_here(folder, data=data, steps=1)
    assert equal(train_here(folder, data=data, steps=2)[1], before)
    result, _ = train_here(folder, data=data, steps=4)
    assert np.isfinite(result.losses).tolist() == [True, False, True, True]


@pytest.mark.parametrize(("servers", "mode"), LAYOUTS)
def test_a_job_that_diverges_stops_and_keeps_its_files(servers, mode, tmp_path):
    folder = laid_out("ctr", "desc", tmp_path / "out", servers, 1, mode=mode)
    options = {"data": spoiled(tmp_path, 3e38), "checkpoint": tmp_path / "run", "init": INIT}
    _, saved = train_here(folder, steps=2, **options)
    with pytest.raises(core.CheckError, match=r"step [34]"):
        train_here(folder, steps=6, resume=True, **options)
    assert equal(load(tmp_path / "out.npz"), saved)
    assert latest_checkpoint(tmp_path / "run").step == 2


@pytest.mark.parametrize("servers", [0, 2])
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_a_job_that_can_make_no_update_stops(servers, value, tmp_path):
    amp = {"level": "O2", "white_list": "matmul"}
    folder, arrays = laid_out("ctr", "desc", tmp_path / "out", servers, 1, **amp), load(DATA)
    np.savez(tmp_path / "d.npz", **arrays | {"dense": np.full_like(arrays["dense"], value)})
    with pytest.raises(core.CheckError, match="nothing was trained"):
        train_here(folder, data=tmp_path / "d.npz", steps=60)
    assert not (tmp_path / "out.npz").exists()


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    folder, init = laid_out("ctr", "desc", tmp_path / "out", 0, 1), load(INIT)
    _, saved = train_here(folder, steps=0, init=INIT)
    init["embedding.weight"][-1] = np.inf
    np.savez(tmp_path / "init.npz", **init)
    with pytest.raises(core.CheckError, match=r"embedding.weight is not finite"):
        train_here(folder, steps=0, init=tmp_path / "init.npz")
    assert equal(load(tmp_path / "out.npz"), saved)


def test_a_mask_may_hold_infinities():
    program = program_of(
        """
        x = feed([2, 2])
        v = feed([2, 2])
        s = matmul(x, x)
        m = add(s, v)
        p = softmax(m)
    """,
        "desc",
    )
    screen = Screen(program)
    fine, masked = np.ones(2), np.array([0, -np.inf])
    assert screen.bad_feed({"x": fine, "v": masked}) is None
    assert screen.bad_feed({"x": masked, "v": fine}) == "x"
