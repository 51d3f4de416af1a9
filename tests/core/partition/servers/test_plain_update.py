"""Updates that are more than one optimizer for each parameter."""

import numpy as np
import pytest

from ampify import core
from ampify.core.analysis.graph import analyse
from ampify.core.formats.programs import serialise_program
from ampify.core.ir.build import Builder
from ampify.core.partition.split_folder import read_split

from support.paths import training_programs
from support.splitting import INIT, split, train_here
from support.training import Run, converted_run, original, share_apart


@pytest.mark.parametrize("scaling", ["none", "dynamic"])
@pytest.mark.parametrize("name", ["gradient_merge", "moving_average"])
def test_a_split_equals_one_process(name, scaling, tmp_path):
    report = split(name, "desc", tmp_path / "split", loss_scaling=scaling)
    assert all(parameter["whole"] is None for parameter in report["split"]["parameters"])
    _, got = train_here(tmp_path / "split", init=INIT, steps=10)
    whole = Run(training_programs(name, "desc")[0], name)
    whole.steps(10)
    with np.load(INIT) as start:
        moved = {name: got[name] - start[name] for name in start}
        assert share_apart(moved, {name: whole.moved()[name] for name in start}) < 1e-4


def test_under_gradient_merge_a_schedule_counts_updates(tmp_path):
    name, options = "gradient_merge", {"level": "O0", "lr_schedule": "exponential:gamma=0.5"}
    split(name, "desc", tmp_path / "split", **options)
    _, got = train_here(tmp_path / "split", init=INIT, steps=10)
    whole = converted_run(name, "desc", tmp_path / "whole", **options)
    whole.steps(10)
    assert whole.number("ampify.step") == 3
    assert share_apart({n: got[n] - a for n, a in whole.start.items()}, whole.moved()) < 1e-4


def test_a_moving_averages_counter_is_in_the_servers_guarded_update(tmp_path):
    split("moving_average", "desc", tmp_path, level="O1")
    written = read_split(tmp_path)
    assert not written.on_trainers()
    assert "increment" in {
        op.kind for op in written.program("server-1", "main").body.ops[-1].blocks[0].ops
    }


def test_data_norms_sums_live_on_the_servers_and_travel_in_float32(tmp_path):
    split("data_norm", "desc", tmp_path, level="O1")
    pushes = read_split(tmp_path).plan.tasks[0].pushes
    assert [dtype for name, dtype in pushes.items() if name.startswith("norm.")] == ["float32"] * 3
    assert pushes["head.weight"] == "float16"


def test_what_only_shows_an_updated_weight_is_dropped(format, tmp_path):
    program, (main, startup) = original("momentum", format), training_programs("momentum", format)
    builder = Builder(program, scope="/")
    builder.fetch(builder.call("abs", x=analyse(program).optimizers[0].output("param_out")))
    (tmp_path / main.name).write_bytes(serialise_program(program))
    core.convert(tmp_path / main.name, tmp_path / "split", startup=startup, servers=2)
    written = read_split(tmp_path / "split").programs.values()
    assert "abs" not in {op.kind for each in written for op in each.walk()}
