"""Saved state goes only into its own model, and tables follow their feeds."""

import shutil
from pathlib import Path

import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.checkpoint.lineage import ParameterRecord
from ampify.core.checkpoint.signature import Signature, TensorMatching

from support.built_programs import save_training
from support.daily_jobs import served_bytes
from support.slot_models import slot_data, slot_model, trained


def summed_model(folder, slots, **conversion):
    """The order of its slots shows only in its tables' names."""

    def build(paddle):
        nn, data = paddle.nn, paddle.static.data
        rows = {s: nn.Embedding(50, 1, sparse=True)(data(s, [-1, 1], "int64")) for s in slots}
        logit = paddle.add_n([rows[slot].reshape([-1, 1]) for slot in sorted(rows)])
        score = nn.functional.sigmoid(nn.Linear(1, 1)(logit))
        paddle.optimizer.Adagrad(0.1).minimize(
            nn.functional.log_loss(score, data("click", [-1, 1])).mean()
        )

    source = save_training(build, folder.with_name(f"{folder.name}_source"))
    core.convert(
        source / "main.json", folder, startup=source / "startup.json", level="O0", **conversion
    )
    return folder


@pytest.mark.parametrize("layout", [{}, {"servers": 2, "trainers": 1}, {"hash_tables": "*"}])
def test_tables_and_their_state_follow_their_feeds(layout, tmp_path):
    data, run = slot_data(tmp_path / "data.npz"), tmp_path / "run"
    old = summed_model(tmp_path / "old", ["user", "item"], **layout)
    new = summed_model(tmp_path / "new", ["item", "user"], **layout)
    _, unbroken, _ = trained(old, data, steps=12)
    loss, _, _ = trained(old, data, checkpoint=run)
    for init in (old.with_suffix(".npz"), run):
        assert trained(new, data, steps=0, init=init)[0] == pytest.approx(loss)
    exported = [served_bytes(new, p, tmp_path / "served") for p in (run, new.with_suffix(".npz"))]
    assert exported[0] == exported[1]
    _, resumed, _ = trained(new, data, steps=12, checkpoint=run, resume=True)
    assert resumed.losses == pytest.approx(unbroken.losses[8:])
    assert "followed their feeds" in " ".join(resumed.notes)


def test_state_with_a_trained_parameter_that_the_program_lacks_is_refused(tmp_path):
    data, run = slot_data(tmp_path / "data.npz"), tmp_path / "run"
    trained(large := summed_model(tmp_path / "large", ["user", "item"]), data, checkpoint=run)
    small, message = summed_model(tmp_path / "small", ["item"]), "lacks its .*, the table of user"
    for params in (run, large.with_suffix(".npz")):
        with pytest.raises(InputError, match=message):
            core.export(small, params, tmp_path / "served")
        with pytest.raises(InputError, match=message):
            trained(small, data, init=params)
    with pytest.raises(InputError, match=message):
        trained(small, data, checkpoint=run, resume=True)


def test_a_layer_that_reads_its_slots_in_another_order_is_refused(tmp_path):
    data = slot_data(tmp_path / "data.npz")
    trained(old := slot_model(tmp_path / "old", ["user", "item"]), data)
    with pytest.raises(InputError, match=r"fc\.w reads its inputs in another order"):
        trained(slot_model(tmp_path / "new", ["item", "user"]), data, init=old.with_suffix(".npz"))


def places(saved, own):
    def record(tables):
        return {n: ParameterRecord((9, w), feeds=tuple(feeds)) for n, (feeds, w) in tables.items()}

    return TensorMatching(
        record(saved), Signature(record(own), frozenset(own)), Path("w.npz")
    ).places


def test_a_name_that_the_user_gave_wins_over_the_feed():
    assert places({"users": ("u", 4)}, {"users": ("v", 4)}) == {"users": "users"}


def test_a_shared_table_may_gain_a_slot():
    assert places({"e_0.w_0": ("ab", 4)}, {"e_1.w_0": ("abc", 4)}) == {"e_0.w_0": "e_1.w_0"}


def test_tables_that_cannot_be_told_apart_are_refused():
    with pytest.raises(InputError, match="cannot be told"):
        places({"e_0.w_0": ("a", 4)}, {"e_0.w_0": ("a", 4), "e_1.w_0": ("a", 4)})


def test_tables_follow_their_feeds_from_a_file_beside_the_program(tmp_path):
    data, old = slot_data(tmp_path / "data.npz"), summed_model(tmp_path / "old", ["user", "item"])
    loss, _, _ = trained(old, data)
    trained(old, data, save=(file := tmp_path / "trained.pdparams"))
    converted = summed_model(tmp_path / "converted", ["item", "user"], params=file)
    copied = summed_model(tmp_path / "copied", ["item", "user"])
    shutil.copy(file, copied / "main.pdparams")
    assert [trained(new, data, steps=0)[0] for new in (converted, copied)] == pytest.approx(
        [loss] * 2
    )
