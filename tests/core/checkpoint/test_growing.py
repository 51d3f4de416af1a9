import numpy as np
import pytest

from ampify.core import InputError

from support.slot_models import SLOTS, slot_data, slot_model, trained
from support.splitting import latest_checkpoint

GROWN = {
    "a first slot": {"slots": SLOTS},
    "another order": {"slots": ("item", "user")},
    "taller tables": {"height": 80},
    "wider tables": {"width": 6},
    "a wider layer": {"hidden": 12},
    "a wide part": {"wide": True},
    "all at once, split": {"slots": SLOTS, "height": 80, "width": 6, "servers": 2, "trainers": 1},
    "wider hash tables": {"width": 6, "hash_tables": "*"},
}


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    root = tmp_path_factory.mktemp("yesterday")
    data = slot_data(root / "data.npz")
    loss, _, _ = trained(slot_model(root / "old", ("user", "item")), data, checkpoint=root / "run")
    return root, data, loss


@pytest.mark.parametrize("changes", GROWN.values(), ids=GROWN)
def test_a_grown_model_scores_as_the_old_one_did(changes, yesterday, tmp_path):
    root, data, loss = yesterday
    folder = slot_model(tmp_path / "new", **{"slots": ("user", "item")} | changes)
    for init in (root / "old.npz", root / "run"):
        found, result, _ = trained(folder, data, steps=0, init=init, grow=True)
        assert found == pytest.approx(loss, rel=1e-5)
        assert result.warnings == []
        assert any(note.startswith(("resized: ", "new: ")) for note in result.notes)


def test_what_is_new_learns_and_the_optimizers_state_keeps_its_places(yesterday, tmp_path):
    root, data, _ = yesterday
    folder = slot_model(tmp_path / "new", SLOTS, wide=True)
    grow = {"init": root / "run", "grow": True}
    _, result, start = trained(folder, data, steps=0, checkpoint=tmp_path / "run", **grow)
    assert "resized: fc.w from [10, 8] to [14, 8]" in result.notes
    old, new = (latest_checkpoint(path / "run").whole("fc.w_moment_0") for path in (root, tmp_path))
    np.testing.assert_equal(new, np.pad(old, ((4, 0), (0, 0))))
    _, _, later = trained(folder, data, steps=3, **grow)
    assert [name for name in start if np.array_equal(start[name], later[name])] == []


def test_a_file_that_does_not_record_a_layers_inputs_cannot_give_it_a_slot(yesterday, tmp_path):
    root, data, _ = yesterday
    with np.load(root / "old.npz") as file:
        np.savez(tmp_path / "bare.npz", **{"fc.w": file["fc.w"]})
    with pytest.raises(InputError, match=r"which input each row of fc\.w is for"):
        trained(slot_model(tmp_path / "new", SLOTS), data, init=tmp_path / "bare.npz", grow=True)
