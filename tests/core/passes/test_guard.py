"""What loss scaling costs the host, and what it leaves alone in a step that overflows."""

import numpy as np
import pytest

from ampify import core
from ampify.core import ops
from ampify.core.analysis.graph import analyse
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.ir.build import Builder
from ampify.core.partition.split_folder import read_split

from support.paths import SUFFIX, training_programs
from support.running import run_program
from support.splitting import split
from support.training import Run, convert_fixture, converted_run, original, share_apart

SCALE = "ampify.loss_scaling"
SCHEDULE = "warmup:warmup_steps=2+piecewise:boundaries=3,values=0.1/0.01"


def waits(program):
    """A branch needs its condition on the host, and a kernel the numbers that it takes as such."""
    found = []
    for op in program.walk():
        signature = ops.pir_signature(ops.pir_name(op.kind) or "")
        ports = [port.name for port in signature.inputs if port.attribute] if signature else []
        numbers = [value for port in ports for value in op.inputs.get(port, ())]
        computed = [v for v in numbers if not v.producer or v.producer.operands()]
        found += [op.kind] * (len(computed) + bool(op.blocks))
    return found


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["ctr", "cnn_train", "adam_lazy", "irregular"])
def test_a_scaled_step_makes_the_host_wait_once(name, level, format, tmp_path):
    convert_fixture(name, format, tmp_path, level=level, lr_schedule=SCHEDULE)
    converted = read_program(tmp_path / f"main{SUFFIX[format]}")
    assert sorted(waits(converted)) == sorted([*waits(original(name, format)), "if"])


def test_in_a_split_only_the_servers_wait(format, tmp_path):
    split("cnn_train", format, tmp_path, level="O1")
    written = read_split(tmp_path)
    assert waits(written.mains()[0]) == waits(original("cnn_train", format))
    assert waits(written.program("server-0", "main")) == ["if"]


@pytest.mark.parametrize("name", ["gradient_merge", "moving_average"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_advances_no_counter_and_no_sum(name, level, tmp_path):
    run = converted_run(name, "desc", tmp_path, level=level)
    run.steps(2)
    run.set(SCALE, 2.0**100)
    before = dict(run.trainer.state())
    assert run.steps(1)[0].skipped
    changed = {n for n, array in run.trainer.state() if not np.array_equal(array, before[n])}
    assert changed == {SCALE, "ampify.found_inf", "ampify.good_steps"}


@pytest.mark.parametrize("name", ["gradient_merge", "moving_average"])
def test_sums_and_counters_follow_the_original_while_the_scale_changes(name, tmp_path):
    options = {"level": "O0", "loss_scaling": "dynamic", "incr_every_n_steps": 1}
    runs = (
        converted_run(name, "desc", tmp_path, **options),
        Run(training_programs(name, "desc")[0], name),
    )
    for run in runs:
        run.steps(8)
    got, expected = (dict(run.trainer.state()) for run in runs)
    assert got[SCALE] == 2.0**24
    for tensor, array in expected.items():
        np.testing.assert_allclose(got[tensor], array, rtol=1e-4, atol=1e-7, err_msg=tensor)


def test_data_norms_sums_are_scaled_before_they_are_unscaled(tmp_path):
    convert_fixture("data_norm", "desc", tmp_path)
    (check,) = analyse(read_program(tmp_path / "main.pdmodel")).scaling.checks
    sums = [value.producer for value in check.inputs["x"] if value.name.startswith("norm.")]
    assert [(op.kind, op.input("y").name) for op in sums] == [("multiply", SCALE)] * 3


def results_of_the_update(graph):
    """A raw gradient, the norm of them all, and a gradient that is clipped and decayed."""
    norm = next(op for op in graph.clipping if op.kind == "sqrt").output("out")
    return [graph.parameters[0].gradient, norm, graph.optimizers[-1].input("grad")]


def test_what_the_user_named_in_pir_stays_outside_the_branch(tmp_path):
    name, path = "momentum_clip_decay", tmp_path / "main.json"
    program = original(name, "pir")
    builder, graph = Builder(program, scope=""), analyse(program)
    moved = builder.call("abs", x=graph.optimizers[0].output("param_out"))
    for number, value in enumerate([*results_of_the_update(graph), moved]):
        builder.op("shadow_output", {}, x=value, output_name=f"named{number}")
    path.write_bytes(serialise_program(program))
    core.convert(path, tmp_path / "out", startup=training_programs(name, "pir")[1])

    def named(model):
        run = Run(model, name)
        main = run.trainer.model.main
        values = [op.input("x") for op in main.body.ops if op.kind == "shadow_output"]
        return run_program(main, next(run.batches), dict(run.trainer.state()), values)

    (tmp_path / "startup.json").write_bytes(training_programs(name, "pir")[1].read_bytes())
    got, expected = named(tmp_path / "out"), named(path)
    assert len(got) == 4
    for ours, theirs in zip(got, expected, strict=True):
        assert share_apart({0: ours}, {0: theirs}) < 0.05
    assert np.abs(got[3] - expected[3]).max() < 1e-4
