"""`--target cpu` on a split."""

import numpy as np
import pytest

from ampify import core
from ampify.core.training.roles.pushes import Push, added, narrowed_push

from support.in_process import in_process  # noqa: F401
from support.splitting import DATA, INIT, distance, load, programs, split, train_here

CPU = {"target": "cpu", "level": None}


@pytest.mark.parametrize(
    ("mode", "dtype", "most"),
    [("sync", "float16", 0.01), ("async", "bfloat16", 0.05), ("geo", "float16", 0.01)],
)
def test_it_halves_the_traffic_and_emulates_nothing(mode, dtype, most, format, tmp_path):
    reports = [
        split("ctr", format, tmp_path / name, mode=mode, k_steps=5, **options)
        for name, options in (("wide", {}), ("low", CPU | {"dtype": dtype}))
    ]
    (wide, expected), (low, got) = (train_here(tmp_path / n, init=INIT) for n in ("wide", "low"))
    assert (low.emulated, low.loss_scale, reports[1]["warnings"]) == (False, None, [])
    for way, full in wide.details["traffic"].items():
        assert low.details["traffic"][way] == pytest.approx(full / 2, abs=1)
        assert reports[1]["split"]["traffic"][way] == reports[0]["split"]["traffic"][way] / 2
    assert 0 < distance(got, expected) < most * distance(load(INIT), expected)


def test_verify_and_inspect_know_the_target(tmp_path):
    split("momentum_clip_decay", "desc", tmp_path, **CPU)
    main = programs("momentum_clip_decay", "desc")[0]
    report = core.verify(main, tmp_path, inputs=DATA, init=INIT, steps=5).report
    assert (report["passed"], report["target"], report["emulated"]) == (True, "cpu", False)
    assert 0 < report["error"] < 0.02
    assert core.inspect(tmp_path).report["target"] == "cpu"


def test_the_options_keep_a_weight_exact(tmp_path):
    report = split("ctr", "desc", tmp_path, black_vars="fc1.weight", **CPU)
    sent = {t["name"]: t["dtype"] for c in report["split"]["channels"] for t in c["tensors"]}
    assert (sent["fc1.weight"], sent["fc2.weight"]) == ("float32", "float16")
    assert "fc1.weight travels in float32" in report["notes"][0]


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_a_push_neither_overflows_nor_vanishes(size):
    gradients = {n: np.array([size, -size / 1e6], np.float32) for n in ("low", "exact")}
    push = narrowed_push(Push(gradients, {}), {"low": "float16"})
    assert push.gradients["low"].dtype == np.float16
    got = push.gradients["low"].astype(np.float64) / push.scale
    assert got == pytest.approx(gradients["low"], rel=1e-3, abs=0)
    assert np.array_equal(push.gradients["exact"] / push.scale, gradients["exact"])


def test_pushes_of_other_scales_add_up():
    pushes = [Push({"w": np.array([size], np.float32)}, {}) for size in (0.25, 64)]
    total = added([narrowed_push(push, {"w": "float16"}) for push in pushes])
    assert total.gradients["w"] / total.scale == 64.25


@pytest.mark.parametrize("options", [{"runtime": "fleet"}, {"servers": None, "trainers": 1}])
def test_it_is_only_for_a_split_on_ray(options, tmp_path):
    with pytest.raises(core.InputError, match="--target cpu"):
        split("ctr", "desc", tmp_path, min_block_size=81920, **CPU, **options)
