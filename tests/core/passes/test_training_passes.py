"""Mixed precision for training programs, judged by training them."""

import numpy as np
import pytest

from ampify import core
from ampify.core.analysis.graph import analyse
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.ir.build import BACKWARD, OPTIMIZE, Builder
from ampify.core.ir.ports import is_gradient, precision
from ampify.core.targets.check import type_faults
from ampify.core.training.model_files import load_model
from ampify.core.training.roles.standalone import StandaloneTrainer

from support.in_process import in_process  # noqa: F401
from support.paths import SUFFIX, corpus_program, training_programs
from support.running import run_program
from support.training import Run, convert_fixture, converted_run, original, share_apart, size
from support.verifying import verify_fixture

SCALE = "ampify.loss_scaling"
OPTIMIZERS = ["sgd_dense", "momentum", "adam", "adamw", "adagrad", "rmsprop", "lamb"]
OTHERS = [
    *("ctr", "cnn_train", "adam_lazy", "sgd_sparse_clip", "shared_table", "adamax", "merged"),
    *("irregular", "two_optimizers", "momentum_clip_decay"),
]


def written(folder, format, stem="main"):
    return read_program(folder / f"{stem}{SUFFIX[format]}")


def distance_from_fp32(name, format, folder, **options):
    convert_fixture(name, format, folder, **options)
    runs = [Run(model, name) for model in (folder, training_programs(name, format)[0])]
    for run in runs:
        assert not any(step.skipped for step in run.steps(20))
    return share_apart(*(run.moved() for run in runs))


def error_at_batch_64(name, format, folder, level):
    """Adam compounds any rounding, as the test below shows, so `verify` judges each step of it."""
    if not name.startswith("adam"):
        return distance_from_fp32(name, format, folder, level=level)
    convert_fixture(name, format, folder, level=level)
    result = verify_fixture(name, format, folder)
    assert (result.passed, result.report["steps"]) == (True, 20)
    return result.error


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_ends_near_fp32(name, level, format, tmp_path):
    assert 0 < error_at_batch_64(name, format, tmp_path, level) < 0.05


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_where_adam_misses_5_percent_rounding_the_start_alone_does_too(name, format, tmp_path):
    exact, nudged = (Run(training_programs(name, format)[0], name) for _ in range(2))
    nudged.trainer.load({n: a.astype("float16").astype("float32") for n, a in exact.start.items()})
    for run in (exact, nudged):
        run.steps(20)
    floor = share_apart(nudged.moved(), exact.moved())
    assert floor > 0.05
    assert distance_from_fp32(name, format, tmp_path, level="O2") < 1.25 * floor


@pytest.mark.parametrize("name", OTHERS)
def test_other_programs_end_near_fp32_at_o2(name, format, tmp_path):
    assert 0 < error_at_batch_64(name, format, tmp_path, "O2") < 0.05


@pytest.mark.parametrize("name", ["ctr", "momentum"])
def test_bfloat16_trains_without_loss_scaling(name, format, tmp_path):
    assert distance_from_fp32(name, format, tmp_path, level="O2", dtype="bfloat16") < 0.05
    assert analyse(written(tmp_path, format)).scaling is None


def test_a_loop_with_a_gradient_stays_fp32(tmp_path):
    assert distance_from_fp32("backward_while", "desc", tmp_path, level="O2") < 0.05
    loops = [op for op in written(tmp_path, "desc").walk() if op.type.startswith("while")]
    assert {precision(op) for loop in loops for op in loop.blocks[0].walk()} <= {"float32", None}


@pytest.mark.parametrize(
    ("name", "level"),
    [
        *((name, "O1") for name in ("ctr", "adamw", "momentum_clip_decay", "adamax")),
        *((name, "O2") for name in ("cnn_train", "lamb", "sgd_sparse_clip", "two_optimizers")),
    ],
)
def test_an_overflow_changes_nothing_but_the_scale(name, level, format, tmp_path):
    schedule = "inverse-time:gamma=0.1,decay_steps=1"
    run = converted_run(name, format, tmp_path, level=level, lr_schedule=schedule)
    run.steps(2)
    run.set(SCALE, 2.0**100)
    before = dict(run.trainer.state())

    (step,) = run.steps(1)

    changed = {n for n, array in run.trainer.state() if not np.array_equal(array, before[n])}
    assert step.skipped
    assert np.isfinite(step.loss)
    assert changed == {SCALE, "ampify.found_inf", "ampify.good_steps"}
    assert run.number(SCALE) == 2.0**99


def test_an_overflow_in_the_forward_pass_spares_batch_norms_statistics(format, tmp_path):
    run = converted_run("cnn_train", format, tmp_path)
    batch = next(run.batches)
    assert run.trainer.step(batch | {"image": batch["image"] * 1e9}).skipped
    assert size(run.moved()) == 0


def test_an_overflow_in_a_sparse_gradient_alone_is_found(tmp_path):
    run = converted_run("ctr", "desc", tmp_path, level="O0", loss_scaling="dynamic")
    weight = run.start["fc1.weight"].copy()
    weight[:48] *= 1e38
    run.trainer.load({"embedding.weight": 0 * run.start["embedding.weight"], "fc1.weight": weight})
    assert run.steps(1)[0].skipped


def test_the_scale_follows_its_settings(format, tmp_path):
    settings = {"incr_every_n_steps": 3, "incr_ratio": 4, "decr_every_n_nan_or_inf": 2}
    run = converted_run("ctr", format, tmp_path, init_loss_scaling=8, decr_ratio=0.25, **settings)

    def scales(count):
        return [run.steps(1) and run.number(SCALE) for _ in range(count)]

    assert scales(6) == [8, 8, 32, 32, 32, 128]
    run.set(SCALE, 2.0**100)
    assert scales(2) == [2.0**100, 2.0**98]


def test_stop_update_freezes_the_scale_and_still_skips(format, tmp_path):
    run = converted_run("ctr", format, tmp_path, init_loss_scaling=2.0**100)
    run.set("ampify.stop_update", True)
    assert all(step.skipped for step in run.steps(2))
    assert (run.number(SCALE), run.number("ampify.bad_steps")) == (2.0**100, 0)
    run.set("ampify.stop_update", False)
    run.steps(1)
    assert run.number(SCALE) == 2.0**99


def test_a_static_scale_stays_and_still_skips(format, tmp_path):
    run = converted_run(
        "momentum", format, tmp_path, loss_scaling="static", init_loss_scaling=2**90
    )
    assert run.steps(1)[0].skipped
    assert (run.number(SCALE), size(run.moved())) == (2**90, 0)


@pytest.mark.parametrize("options", [{"level": "O1"}, {"level": "O2"}])
def test_gradients_that_vanish_in_fp16_are_learned_with_scaling(options, format, tmp_path):
    def first_bias_after_a_step(model):
        run = Run(model, "sgd_dense")
        run.trainer.load({"fc3.weight": np.full((16, 1), 2.0**-20, np.float32)})
        run.trainer.load({"fc1.bias": np.zeros(32, np.float32)})
        run.steps(1)
        return {"bias": run.trainer.get("fc1.bias")}

    for scaling in ("none", "dynamic"):
        convert_fixture("sgd_dense", format, tmp_path / scaling, loss_scaling=scaling, **options)
    expected = first_bias_after_a_step(training_programs("sgd_dense", format)[0])

    assert size(first_bias_after_a_step(tmp_path / "none")) == 0
    assert share_apart(first_bias_after_a_step(tmp_path / "dynamic"), expected) < 0.05


@pytest.mark.parametrize("name", ["sgd_dense", "sgd_clip_norm"])
def test_updates_too_small_for_fp16_add_up_in_the_master_weights(name, format, tmp_path):
    run = converted_run(name, format, tmp_path, level="O2", learning_rate=2e-4)
    run.trainer.load({"fc3.bias": np.array([4.0], np.float32)})
    batch, stored = next(run.batches), []
    for _ in range(150):
        run.trainer.step(batch)
        stored.append(run.trainer.session.get("fc3.bias").item())
    assert stored[:5] == [4.0] * 5
    assert stored[-1] < 4.0
    assert stored[-1] == np.float16(run.number("fc3.bias"))


def test_master_weights_start_from_the_unrounded_initialiser(format, tmp_path):
    convert_fixture("adam", format, tmp_path, level="O2")
    trainers = [
        StandaloneTrainer(load_model(m)) for m in (tmp_path, training_programs("adam", format)[0])
    ]
    for trainer in trainers:
        trainer.start({})
    assert np.array_equal(*(trainer.get("fc1.weight") for trainer in trainers))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_o2_uses_the_optimizers_own_master_weights(name, format, tmp_path):
    convert_fixture(name, format, tmp_path, level="O2", loss_scaling="none")
    layers = [p for p in analyse(written(tmp_path, format)).parameters if p.name.startswith("fc")]
    assert len(layers) == 6
    for parameter in layers:
        op = parameter.optimizer
        assert op.attrs["multi_precision"]
        assert parameter.value.dtype == op.input("grad").dtype == "float16"
        kept = (op.input("master_param"), parameter.learning_rate, *parameter.state.values())
        assert {value.dtype for value in kept} == {"float32"}


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": 1e-6}, {"lr_schedule": "exponential:gamma=0.5"}, {"dtype": "bfloat16"}],
)
def test_sgd_updates_in_fp32_where_its_kernel_would_lose_the_rate(options, format, tmp_path):
    convert_fixture("sgd_dense", format, tmp_path, level="O2", loss_scaling="none", **options)
    optimizers = analyse(written(tmp_path, format)).optimizers
    assert "fc1.weight.master" in {op.input("param").name for op in optimizers}
    assert {value.dtype for op in optimizers for value in op.operands()} == {"float32"}


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "master_grad": True}])
def test_the_optimizers_are_handed_fp32_gradients(options, format, tmp_path):
    convert_fixture("adam", format, tmp_path, level="O2", **options)
    graph = analyse(written(tmp_path, format))
    assert {op.input("grad").dtype for op in graph.optimizers} == {"float32"}
    assert any(op.attrs["multi_precision"] for op in graph.optimizers)


def test_gradients_are_checked_in_groups_of_one_dtype(format, tmp_path):
    options = {"level": "O2", "dtype": "bfloat16", "loss_scaling": "static"}
    convert_fixture("encoder", format, tmp_path, **options)
    checks = analyse(written(tmp_path, format)).scaling.checks
    dtypes = sorted([*{value.dtype for value in op.inputs["x"]}] for op in checks)
    assert dtypes == [["bfloat16"], ["float32"]]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_gradient_op_runs_as_its_forward_op_does(level, format, tmp_path):
    convert_fixture("encoder", format, tmp_path, level=level)
    graph = analyse(written(tmp_path, format))
    gradient_ops = list(filter(is_gradient, graph.backward))
    assert {precision(op) for op in gradient_ops} == {"float16", "float32"}
    assert all(precision(op) == precision(graph.forward_of[op]) for op in gradient_ops)


@pytest.mark.parametrize("options", [{}, {"level": "O2"}, {"level": "O2", "loss_scaling": "none"}])
def test_roles_stay_true(options, tmp_path):
    convert_fixture("sgd_sparse_clip", "desc", tmp_path, **options)
    program = written(tmp_path, "desc")
    roles = [op.attrs["op_role"] & (BACKWARD | OPTIMIZE) for op in program.walk()]
    marked = [op for op in program.walk() if op.attrs.get("op_role_var")]
    assert roles == sorted(roles)
    for op in marked:
        gradients = set(op.attrs["op_role_var"][1::2])
        if op.attrs["op_role"] == BACKWARD:
            assert gradients <= {value.name for value in op.results()}
        elif op.kind == "sgd":
            assert op.attrs["op_role_var"] == (op.input("param").name, op.input("grad").name)
    assert sum(op.attrs["op_role"] == BACKWARD for op in marked) == 7


def test_gradients_come_out_unscaled_where_nothing_applies_them(format, tmp_path):
    (got,) = converted_run("no_optimizer", format, tmp_path, level="O2").steps(1)
    (expected,) = Run(training_programs("no_optimizer", format)[0], "no_optimizer").steps(1)
    assert len(got.gradients) == 7
    assert share_apart(got.gradients, expected.gradients) < 0.05


def test_a_feeds_gradient_keeps_its_name_and_is_unscaled(tmp_path):
    def gradient(model):
        run = Run(model, "irregular")
        program = run.trainer.model.main
        last = [value for value in program.values() if value.name == "dense@GRAD"][-1]
        weights = dict(run.trainer.state())
        return {"dense": run_program(program, next(run.batches), weights, [last])[0]}

    convert_fixture("irregular", "desc", tmp_path, level="O2")
    assert (
        share_apart(gradient(tmp_path), gradient(training_programs("irregular", "desc")[0])) < 0.01
    )


def test_a_frozen_parameter_is_stored_low_without_a_master(format, tmp_path):
    run = converted_run("irregular", format, tmp_path, level="O2")
    run.steps(2)
    assert run.trainer.stored["fc1.weight"].dtype == "float16"
    assert "fc1.weight" not in run.trainer.masters
    assert not run.moved()["fc1.weight"].any()


def test_an_unknown_optimizer_keeps_fp32_parameters_and_is_guarded(tmp_path):
    program = original("sgd_dense", "desc")
    path = tmp_path / "main.pdmodel"
    path.write_bytes(serialise_program(program).replace(b"\x1a\x03sgd", b"\x1a\x03xyz"))
    report = core.convert(path, tmp_path / "out", level="O2").report
    converted = written(tmp_path / "out", "desc")
    assert report["coverage"] == 1
    assert {v.dtype for v in converted.inputs if v.cell.is_parameter} == {"float32"}
    assert [op.type for op in converted.body.ops[-1].blocks[0].ops] == ["xyz"] * 7


def test_a_backward_pass_that_clips_is_not_scaled(tmp_path):
    program = original("sgd_dense", "desc")
    op = next(op for op in program.walk() if op.kind == "relu_grad")
    builder, position = Builder(program, BACKWARD, scope="/"), program.body.ops.index(op)
    with builder.into([]) as clipping:
        op.inputs["out_grad"] = [builder.call("clip", x=op.input("out_grad"), min=-1.0, max=1.0)]
    program.body.ops[position:position] = clipping
    path = tmp_path / "main.pdmodel"
    path.write_bytes(serialise_program(program))
    with pytest.raises(core.InputError, match="applies clip to a gradient"):
        core.convert(path, dry_run=True)
    assert core.convert(path, dry_run=True, dtype="bfloat16").report["coverage"] == 1


@pytest.mark.parametrize("fetched", ["loss", "gradient", "norm"])
def test_fetch_ops_give_unscaled_values_even_in_a_skipped_step(fetched, format, tmp_path):
    program = original("momentum_clip_decay", format)
    graph = analyse(program)
    norm = next(op for op in graph.clipping if op.kind == "sqrt").output("out")
    last = graph.optimizers[0].input("grad")
    Builder(program, scope="/").fetch({"loss": graph.loss, "gradient": last, "norm": norm}[fetched])
    path = tmp_path / f"main{SUFFIX[format]}"
    path.write_bytes(serialise_program(program))
    startup = training_programs("momentum_clip_decay", format)[1]
    core.convert(path, tmp_path / "out", level="O2", startup=startup)

    run = Run(tmp_path / "out", "momentum_clip_decay")
    batch, state = next(run.batches), dict(run.trainer.state())
    (expected,) = run_program(program, batch, state)
    (got,) = run_program(run.trainer.model.main, batch, state)
    (skipped,) = run_program(run.trainer.model.main, batch, state | {SCALE: np.float32([1e30])})
    assert share_apart({0: got}, {0: expected}) < 0.05
    assert skipped.shape == expected.shape


@pytest.mark.parametrize("options", [{}, {"level": "O2"}, {"dtype": "bfloat16"}])
def test_a_second_conversion_changes_nothing(options, format, tmp_path):
    first, second, suffix = tmp_path / "first", tmp_path / "second", SUFFIX[format]
    schedule = "noam:d_model=4,warmup_steps=2"
    convert_fixture("checkpoint", format, first, lr_schedule=schedule, **options)
    core.convert(first, second, startup=first / f"startup{suffix}", lr_schedule=schedule)
    for name in (f"main{suffix}", f"startup{suffix}", "main.pdparams", "main.pdopt"):
        assert (second / name).read_bytes() == (first / name).read_bytes()


def test_paddles_own_loss_scaling_is_not_doubled(format, tmp_path):
    run = converted_run("already_amp", format, tmp_path, level="O2")
    kinds = [op.kind for op in run.trainer.model.main.walk()]
    assert kinds.count("check_finite_and_unscale") == kinds.count("update_loss_scaling") == 1
    assert SCALE not in run.trainer.stored
    assert run.steps(1)[0].loss < 1


def test_the_corpus_training_program_converts(tmp_path):
    main = corpus_program("train_ctr_update")
    result = core.convert(main, tmp_path, startup=main.with_name("startup_program"))
    assert result.report["coverage"] == 1
    assert not type_faults(read_program(tmp_path / main.name))
