"""A split against one process. The roles step in this process, as they do for `verify`."""

import numpy as np
import pytest

from ampify import core
from ampify.core.commands.verify import training as verify_training
from ampify.core.execution import segments
from ampify.core.options.train import TrainOptions
from ampify.core.progress import Progress
from ampify.core.training.launch import launch

from support.built_programs import save_training
from support.command import ampify
from support.paths import SAMPLES, training_file
from support.splitting import DATA, INIT, distance, equal, load, programs, split, train_here

SCHEDULES = [
    "exponential:gamma=0.5,decay_steps=4",
    "natural-exp:gamma=0.5,decay_steps=4",
    "inverse-time:gamma=0.5,decay_steps=4",
    "noam:d_model=4,warmup_steps=5",
]
OPTIMIZERS = ["momentum_clip_decay", "adamw", "adagrad", "lamb", "adam_lazy"]
OTHERS = ["sgd_sparse_clip", "sgd_clip_norm", "momentum_sparse", "adagrad_sparse", "merged"]
AWKWARD = ["shared_table", "lookups", "tied", "lamb_table", "scalar"]


@pytest.fixture(autouse=True)
def no_child(monkeypatch):
    monkeypatch.setattr(verify_training, "run_in_child", lambda call, *a, **k: call(*a, **k))


def error_against_one_process(name, format, folder, servers, level="O0", **options):
    """How far 2 trainers end from one process on the joined batch, as a share of its movement."""
    main, startup = programs(name, format)
    core.convert(main, folder / "whole", startup=startup, level="O0", **options)
    split(name, format, folder / "split", servers=servers, level=level, **options)
    init, end = INIT, folder / "end.npz"
    if name in (*AWKWARD, "doubles"):
        init = folder / "init.npz"
        train_here(folder / "split", steps=0)
        (folder / "split.npz").rename(init)
    whole = TrainOptions.of(data=str(DATA), batch_size=128, steps=20, init=init, save=end)
    launch(folder / "whole", whole, Progress())
    _, got = train_here(folder / "split", init=init, batch_size=64)
    assert got.keys() == load(end).keys()
    return distance(got, load(end)) / distance(load(init), load(end))


@pytest.mark.parametrize("servers", [2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sync_equals_one_process(name, servers, format, tmp_path):
    assert error_against_one_process(name, format, tmp_path, servers) < 1e-4


@pytest.mark.parametrize("servers", [2, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_sync_sgd_follows_its_schedule(schedule, servers, format, tmp_path):
    assert error_against_one_process("ctr", format, tmp_path, servers, lr_schedule=schedule) < 1e-4


@pytest.mark.parametrize("name", OTHERS + AWKWARD)
def test_clipping_and_awkward_tables_equal_one_process(name, format, tmp_path):
    assert error_against_one_process(name, format, tmp_path, 3) < 1e-4


@pytest.mark.parametrize(("name", "level"), [*((n, "O1") for n in OPTIMIZERS), ("ctr", "O2")])
def test_with_mixed_precision_sync_stays_near_one_process(name, level, format, tmp_path):
    assert 0 < error_against_one_process(name, format, tmp_path, 2, level) < 0.05


def test_more_servers_than_parameters(tmp_path):
    report = split("lamb", "desc", tmp_path / "many", servers=9)
    assert [server["shards"] for server in report["split"]["servers"]].count(0) == 2
    split("lamb", "desc", tmp_path / "one", servers=1)
    assert equal(*(train_here(tmp_path / name, init=INIT)[1] for name in ("many", "one")))


def test_async_and_geo_learn_as_sync_does(format, tmp_path):
    losses = {}
    for mode in ("sync", "async", "geo"):
        split("ctr", format, tmp_path / mode, mode=mode, k_steps=10)
        result, _ = train_here(tmp_path / mode, init=INIT, steps=200, batch_size=64)
        losses[mode] = np.mean(result.losses[-20:])
    assert losses["sync"] < 0.5
    assert max(losses["async"], losses["geo"]) < 1.1 * losses["sync"]


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_one_trainer_clips_and_counts_alike_in_every_mode(mode, format, tmp_path):
    ends = []
    for own in ("sync", mode):
        options = {"trainers": 1, "mode": own, "k_steps": 7, "lr_schedule": SCHEDULES[0]}
        split("sgd_sparse_clip", format, tmp_path / own, **options)
        ends.append(train_here(tmp_path / own, init=INIT)[1])
    assert distance(*ends) < 1e-4 * distance(load(INIT), ends[0])


def test_an_overflow_on_one_trainer_skips_the_step_on_every_server(format, tmp_path):
    folder, data = tmp_path / "split", "support.batches:one_overflows"
    split("momentum_clip_decay", format, folder, level="O1", lr_schedule=SCHEDULES[0])
    states = []
    for steps in (2, 3):
        run = tmp_path / f"run-{steps}"
        result, _ = train_here(folder, data=data, steps=steps, init=INIT, checkpoint=run)
        servers = [load(path) for path in sorted(run.glob("*/server-*.npz"))]
        states.append(
            [
                {n: a for n, a in s.items() if n == "ampify.step" or "ampify" not in n}
                for s in servers
            ]
        )
    assert (result.skipped_steps, result.loss_scale) == (1, 32768)
    assert len(states[0]) == 2
    assert all(equal(before, after) for before, after in zip(*states, strict=True))


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_trainers_may_have_unequal_numbers_of_batches(mode, tmp_path):
    split("ctr", "desc", tmp_path / "split", mode=mode)
    result, _ = train_here(tmp_path / "split", data="support.batches:unequal", steps=None)
    assert (len(result.losses), result.details["trainer_steps"]) == (8, [8, 3])
    assert "trainer-1 ran out of batches after 3 steps" in result.notes[0]


def test_ids_outside_the_table_are_refused(tmp_path):
    split("ctr", "desc", tmp_path / "split")
    with pytest.raises(core.InputError, match="1,000 rows"):
        train_here(tmp_path / "split", data="support.batches:wrong_ids")


def test_sequences_of_ids_keep_their_offsets(tmp_path):
    split("sequences", "desc", tmp_path / "split")
    random, data = np.random.default_rng(0), tmp_path / "data.npz"
    offsets = np.cumsum([0, *random.integers(1, 5, 256)])
    ids, label = random.integers(0, 1000, (offsets[-1], 1)), random.random((256, 1), np.float32)
    np.savez(data, **{"ids": ids, "ids.lod": offsets, "label": label})
    main = programs("sequences", "desc")[0]
    assert core.verify(main, tmp_path / "split", inputs=data).error < 1e-4
    assert core.verify(main, tmp_path / "split", shape="ids=200,1").error < 1e-4


def test_a_table_declared_for_paddles_own_servers_trains(tmp_path):
    split("distributed", "desc", tmp_path / "split")
    assert core.verify(programs("distributed", "desc")[0], tmp_path / "split").error < 1e-4


def test_a_label_out_of_range_is_named_with_its_row(tmp_path):
    split("cnn_train", "desc", tmp_path / "split")
    data = load(SAMPLES / "cnn_train" / "data.npz")
    np.savez(tmp_path / "data.npz", **data | {"label": data["label"] + 100})
    with pytest.raises(core.InputError, match="row 1: label has 103"):
        train_here(tmp_path / "split", data=str(tmp_path / "data.npz"))


def test_a_batch_that_an_op_refuses_is_bad_input(tmp_path):
    def in_threes(paddle):
        x = paddle.static.data("x", [-1, 1]) * paddle.static.create_parameter([1], "float32", "w")
        paddle.optimizer.SGD(0.1).minimize(x.reshape([-1, 3]).mean())

    save_training(in_threes, tmp_path / "saved")
    core.convert(tmp_path / "saved", tmp_path / "split", servers=1, trainers=1, level="O0")
    np.savez(tmp_path / "data.npz", x=np.ones((32, 1), np.float32))
    with pytest.raises(core.InputError, match="trainer 0 cannot run on this data"):
        train_here(tmp_path / "split", data=str(tmp_path / "data.npz"))


def test_shards_start_from_the_distribution_of_the_whole(format, tmp_path):
    split("initialisers", format, tmp_path / "split", min_block_size=1)
    _, start = train_here(tmp_path / "split", steps=0)
    for name, deviation in (("seeded", 3**-0.5), ("normal", 2)):
        even, odd = start[name][::2], start[name][1::2]
        assert (even.std(), odd.std()) == pytest.approx((deviation, deviation), rel=0.1)
        assert abs(np.corrcoef(even.ravel(), odd.ravel())[0, 1]) < 0.1
    assert start["listed"].ravel() * 48 == pytest.approx(np.arange(48))
    assert start["hidden"] @ start["hidden"].T == pytest.approx(np.eye(2), abs=1e-5)


def test_a_parameter_that_no_op_reads_is_saved_too(format, tmp_path):
    split("recurrent", format, tmp_path / "split")
    _, saved = train_here(tmp_path / "split", steps=2)
    assert saved["lstm_0.w_0"].shape == (160,)
    if format == "desc":
        parts = [saved[f"lstm_cell_0.{name}"].ravel() for name in ("w_0", "w_1", "b_0", "b_1")]
        assert np.array_equal(saved["lstm_0.w_0"], np.concatenate(parts))


def test_verify_gives_the_original_no_stale_fused_weight(format, tmp_path):
    split("recurrent", format, tmp_path / "split")
    assert core.verify(programs("recurrent", format)[0], tmp_path / "split", steps=3).error < 1e-4


def test_a_long_program_keeps_a_loop_with_its_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_MOST_OPS", 2)
    split("backward_while", "desc", tmp_path / "split")
    assert core.verify(programs("backward_while", "desc")[0], tmp_path / "split").error < 1e-4


def test_float64_gradients_are_unscaled_too(format, tmp_path):
    assert 0 < error_against_one_process("doubles", format, tmp_path, 2, "O1") < 0.05


def test_running_statistics_stay_on_the_trainers_and_are_averaged(format, tmp_path):
    report = split("cnn_train", format, tmp_path / "split")
    data, run = str(SAMPLES / "cnn_train" / "data.npz"), tmp_path / "run"
    _, saved = train_here(tmp_path / "split", data=data, steps=2, checkpoint=run)
    first, second = map(load, run.glob("*/trainer-*.npz"))
    assert "conv1_norm.mean" in report["split"]["on_trainers"]
    assert not equal(first, second)
    for name in first:
        assert saved[name] == pytest.approx((first[name] + second[name]) / 2)


def test_two_programs_share_one_set_of_servers(format, tmp_path):
    (first, startup), (second, _) = (programs(f"two_losses_{n}", format) for n in "ab")
    core.convert([first, second], tmp_path / "split", startup=startup, servers=2, level="O0")
    init = training_file("two_losses_a", "init.npz")
    _, got = train_here(tmp_path / "split", init=init, steps=1)
    expected = load(init)
    for main in (first, second):
        np.savez(tmp_path / "state.npz", **expected)
        paths = {"init": tmp_path / "state.npz", "save": tmp_path / "state.npz"}
        options = TrainOptions.of(data=str(DATA), batch_size=32, steps=1, **paths)
        launch(main, options, Progress())
        expected |= load(tmp_path / "state.npz")
        assert core.verify(main, tmp_path / "split", inputs=DATA, steps=3).error < 1e-4
    assert distance(got, expected) < 1e-4 * distance(load(init), expected)


@pytest.mark.parametrize(("name", "mode"), [("encoder", "sync"), ("sgd_sparse_clip", "geo")])
def test_verify_passes_a_split_with_dropout_off(name, mode, format, tmp_path):
    split(name, format, tmp_path / "split", mode=mode, lr_schedule=SCHEDULES[0])
    inputs = ["--inputs", training_file(name, "data.npz"), "--steps", 5]
    outcome = ampify("verify", programs(name, format)[0], tmp_path / "split", *inputs, "--json")
    assert (outcome.code, outcome.json["steps"]) == (0, 5)
    assert outcome.json["error"] < 1e-4


def test_verify_fails_a_split_of_another_update(format, tmp_path):
    split("sgd_sparse_clip", format, tmp_path / "split")
    assert ampify("verify", programs("ctr", format)[0], tmp_path / "split").code == 1
    assert ampify("verify", programs("cnn_train", format)[0], tmp_path / "split").code == 2
