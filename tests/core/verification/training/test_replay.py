"""`verify` passes sound conversions of training programs, and fails planted faults."""

from contextlib import contextmanager

import numpy as np
import pytest

from ampify import core
from ampify.core.analysis.graph import analyse
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.ir.build import Builder
from ampify.core.ir.edit import remove_ops
from ampify.core.passes.rates import last_values

from support.in_process import in_process  # noqa: F401
from support.paths import SUFFIX, training_file, training_programs
from support.splitting import DATA, INIT
from support.training import convert_fixture
from support.verifying import verify_fixture

SPLIT = {"servers": 2, "trainers": 2, "min_block_size": 64}


@contextmanager
def editing(folder, stem, format):
    path = folder / f"{stem}{SUFFIX[format]}"
    program = read_program(path)
    yield program
    path.write_bytes(serialise_program(program))


def multiply(program, op, port, factor, position=0):
    """Makes `op` read one of its operands times `factor`."""
    builder = Builder(program)
    with builder.into([]) as added:
        op.inputs[port][position] = builder.scale(op.inputs[port][position], factor)
    (block,) = [block for block in program.blocks() if op in block.ops]
    block.ops[block.ops.index(op) : block.ops.index(op)] = added


def first(program, kind):
    return next(op for op in program.walk() if op.kind == kind)


def optimizer_of(program, name):
    return next(op for op in program.walk() if op.input("param") and op.input("param").name == name)


def failure(name, format, folder, **options):
    result = verify_fixture(name, format, folder, **{"steps": 4} | options)
    assert not result.passed
    return " ".join(result.failures)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_adam_passes_at_batch_64_with_default_options(options, format, tmp_path):
    convert_fixture("adam", format, tmp_path, **options)
    for data in ({}, {"inputs": DATA, "init": INIT}):
        result = core.verify(training_programs("adam", format)[0], tmp_path, **data)
        assert (result.passed, result.report["steps"]) == (True, 20)
        assert result.error > 0


@pytest.mark.parametrize("name", ["ctr", "adam"])
def test_a_missing_unscale_fails(name, format, tmp_path):
    """Adam divides the scale out of its update, but not out of its moments."""
    convert_fixture(name, format, tmp_path, init_loss_scaling=8)
    with editing(tmp_path, "main", format) as main:
        multiply(main, first(main, "check_finite_and_unscale"), "scale", 1 / 8)
    assert "updated from the same gradients" in failure(name, format, tmp_path)


def test_a_wrong_scale_fails(format, tmp_path):
    convert_fixture("adam", format, tmp_path)
    with editing(tmp_path, "main", format) as main:
        op = next(op for op in analyse(main).backward if op.input("out_grad"))
        multiply(main, op, "out_grad", 0.5)
    assert "the gradients have an error of 0.5" in failure("adam", format, tmp_path)


def test_a_master_weight_that_the_update_leaves_behind_fails(format, tmp_path):
    convert_fixture("momentum", format, tmp_path, level="O2")
    with editing(tmp_path, "main", format) as main:
        op = optimizer_of(main, "fc2.weight")
        master, builder = op.input("master_param"), Builder(main)
        with builder.into([]) as saving:
            old = builder.scale(master)
        main.body.ops[:0] = saving
        builder.call("assign", master.again(), x=old)
    assert "fc2.weight" in failure("momentum", format, tmp_path)


def test_a_weight_that_does_not_follow_its_master_fails(format, tmp_path):
    convert_fixture("adamax", format, tmp_path, level="O2")
    with editing(tmp_path, "main", format) as main:
        weight = main.persistables()["fc3.bias"].cell
        copies = [op for op in main.walk() if op.output("out") and not op.blocks]
        remove_ops(main, [op for op in copies if op.output("out").cell is weight])
    assert "fc3.bias is stale" in failure("adamax", format, tmp_path)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_a_dropped_gradient_fails_however_small_its_share(options, format, tmp_path):
    convert_fixture("sgd_dense", format, tmp_path, **options)
    with editing(tmp_path, "trainer/main" if options else "main", format) as main:
        multiply(main, first(main, "embedding_grad"), "out_grad", 0.0)
    said = failure("sgd_dense", format, tmp_path, tolerance=0.9)
    assert "gradients of embedding.weight have an error of 1" in said


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.01}], ids=["saved", "given"])
def test_a_wrong_stored_rate_fails(options, format, tmp_path):
    convert_fixture("adam", format, tmp_path, **options)
    (rate,) = analyse(read_program(tmp_path / f"main{SUFFIX[format]}")).rates
    with editing(tmp_path, "startup", format) as startup:
        last_values(startup)[rate.name].producer.attrs["value"] *= 1.1
    assert "the weights have an error of 0.1" in failure("adam", format, tmp_path)

    (tmp_path / "ampify.toml").unlink()
    warnings = verify_fixture("adam", format, tmp_path, steps=1).report["warnings"]
    assert "taken to be a --learning-rate" in warnings[0]


def test_a_wrong_rate_for_one_parameter_fails(format, tmp_path):
    convert_fixture("adam", format, tmp_path)
    with editing(tmp_path, "main", format) as main:
        multiply(main, optimizer_of(main, "fc3.bias"), "learning_rate", 2.0)
    assert "weights of fc3.bias" in failure("adam", format, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_shard_updated_twice_fails(dtype, format, tmp_path):
    convert_fixture("ctr", format, tmp_path, dtype=dtype, **SPLIT)
    with editing(tmp_path, "server-1/main", format) as main:
        op, builder = optimizer_of(main, "fc2.weight"), Builder(main)
        (block,) = [block for block in main.blocks() if op in block.ops]
        updated = op.output("param_out")
        with builder.into(block.ops):
            operands = op.inputs | {"param": [updated]}
            builder.op("sgd", {"param_out": updated.again()}, **op.attrs | operands)
    assert "fc2.weight" in failure("ctr", format, tmp_path)


def test_a_skipped_step_that_moves_a_weight_fails(tmp_path):
    convert_fixture("ctr", "desc", tmp_path, init_loss_scaling=2**20)
    assert verify_fixture("ctr", "desc", tmp_path, steps=8).report["skipped_steps"] > 0
    with editing(tmp_path, "main", "desc") as main:
        builder, weight = Builder(main), main.persistables()["fc3.weight"]
        with builder.into([]) as shrinking:
            builder.scale(weight, 0.9, out=weight.again())
        builder.when(first(main, "check_finite_and_unscale").output("found_infinite"), shrinking)
    assert "fc3.weight" in failure("ctr", "desc", tmp_path, steps=8)


def test_gradients_too_small_for_float16_are_applied_at_o2(format, tmp_path):
    init = dict(np.load(training_file("adam", "init.npz")))
    np.savez(tmp_path / "init.npz", **init | {"fc3.weight": init["fc3.weight"] * 2.0**-14})
    convert_fixture("adam", format, tmp_path / "out", level="O2")
    verdict = verify_fixture("adam", format, tmp_path / "out", init=tmp_path / "init.npz", steps=1)
    assert verdict.passed, verdict.failures


@pytest.mark.parametrize("options", [{}, SPLIT, {"servers": 2, "runtime": "fleet"}])
def test_no_report_is_needed_to_judge_a_schedule(options, tmp_path):
    rates = {"learning_rate": 0.3, "lr_schedule": "exponential:gamma=0.5,decay_steps=2"}
    convert_fixture("ctr", "desc", tmp_path, **rates, **options)
    for name in ("report.json", "ampify.toml"):
        (tmp_path / name).unlink()
        assert verify_fixture("ctr", "desc", tmp_path, steps=5).passed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam_sparse", {}),
        ("data_loader", {}),
        ("moving_average", SPLIT),
        ("gradient_merge", {"lr_schedule": "exponential:gamma=0.5"}),
        ("gradient_merge", SPLIT),
    ],
)
def test_awkward_updates_pass(name, options, tmp_path):
    convert_fixture(name, "desc", tmp_path, **options)
    # That model has layers of its own, which the sample's weights lack.
    start = {"init": None} if name == "data_loader" else {}
    assert verify_fixture(name, "desc", tmp_path, steps=9, **start).failures == ()
