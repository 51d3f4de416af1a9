import numpy as np
import pytest

from support.command import ampify
from support.fleet import OneProcess, arrays, convert, distance, needs_servers, save_built
from support.paths import training_file

pytestmark = needs_servers

DATA, INIT = training_file("ctr", "data.npz"), training_file("ctr", "init.npz")
TWO_ROWS = ("--batch-size", 1, "--steps", 2, "--json")
HALVING = ("--lr-schedule", "exponential:gamma=0.5,decay_steps=4")


def halving(step):
    return 0.5 ** (step // 4)


def train(folder, data, steps, *flags):
    saved = folder.parent / "saved.npz"
    flags = ("--data", data, "--steps", steps, "--save", saved, "--json", *flags)
    outcome = ampify("train", folder, *flags)
    assert outcome.code == 0, outcome.err
    return outcome.json, arrays(saved)


def distance_from_one_process(
    model, tmp_path, *flags, data=DATA, init=None, steps=6, factor=None, trainers=2, servers=2
):
    reference = OneProcess(model, init)
    start = reference.parameters()
    np.savez_compressed(tmp_path / "init.npz", **start)
    losses = reference.train(arrays(data), 64 * trainers, steps, factor)
    folder = convert(model, tmp_path / "split", *flags, trainers=trainers, servers=servers)
    report, saved = train(folder, data, steps, "--init", tmp_path / "init.npz")
    assert report["losses"][0] == pytest.approx(losses[0], rel=1e-5)
    return distance(saved, reference.parameters(), start)


@pytest.mark.parametrize(("flags", "factor"), [((), None), (HALVING, halving)])
def test_sync_sgd_equals_one_process_on_the_joined_batch(tmp_path, flags, factor):
    settings = {"init": arrays(INIT), "steps": 20, "factor": factor}
    assert distance_from_one_process("ctr", tmp_path, *flags, **settings) < 1e-4


def test_geo_with_one_trainer_equals_one_process(tmp_path):
    flags = ("--mode", "geo", "--k-steps", 4, *HALVING)
    settings = {"steps": 10, "factor": halving, "trainers": 1}
    assert distance_from_one_process("shared_table", tmp_path, *flags, **settings) < 1e-4


def test_one_trainer_clips_and_decays_as_one_process_does(tmp_path):
    assert distance_from_one_process("sgd_sparse_clip", tmp_path, trainers=1) < 1e-4


def wide_and_deep(paddle):
    """Several tables and slots, with every shape of ids, padding, own rates and decay."""
    data, nn, attr = paddle.static.data, paddle.nn, paddle.ParamAttr
    shared = nn.Embedding(50, 4, padding_idx=0, sparse=True)
    wide = nn.Embedding(50, 1, sparse=True, weight_attr=attr(learning_rate=3.0))
    tiny = nn.Embedding(2, 3, sparse=True)
    frozen = nn.Embedding(50, 2, sparse=True, weight_attr=attr(trainable=False))
    decay = attr(regularizer=paddle.regularizer.L2Decay(0.1))
    decayed = nn.Embedding(50, 2, sparse=True, weight_attr=decay)
    first, second = data("first", [-1, 1], "int64"), data("second", [-1, 3], "int64")
    cube, flat = data("cube", [-1, 2, 2], "int32"), data("flat", [-1], "int64")
    looked_up = [shared(first), shared(second), shared(cube), wide(second), tiny(flat)]
    looked_up += [frozen(first), decayed(second)]
    features = paddle.concat([rows.flatten(1) for rows in looked_up], axis=1)
    hidden = paddle.tanh(nn.Linear(features.shape[1], 8, weight_attr=decay)(features))
    logit = nn.Linear(8, 1, bias_attr=attr(learning_rate=0.5))(hidden)
    loss = paddle.mean(paddle.square(logit - data("label", [-1, 1])))
    paddle.optimizer.SGD(0.2).minimize(loss)


@pytest.mark.parametrize(("mode", "trainers"), [("sync", 2), ("geo", 1)])
def test_several_tables_and_slots_equal_one_process(tmp_path, mode, trainers):
    random = np.random.default_rng(0)
    np.savez_compressed(
        data := tmp_path / "data.npz",
        first=random.integers(0, 50, (256, 1)),
        second=random.integers(0, 10, (256, 3)),
        cube=random.integers(0, 50, (256, 2, 2), np.int32),
        flat=random.integers(0, 2, 256),
        label=random.normal(1, 1, (256, 1)).astype(np.float32),
    )
    model = save_built(tmp_path / "model", wide_and_deep)
    settings = {"data": data, "servers": 3, "trainers": trainers}
    assert distance_from_one_process(model, tmp_path, "--mode", mode, **settings) < 1e-4


def test_sequences_of_ids_equal_one_process(tmp_path):
    def pooled(paddle):
        ids = paddle.static.data("ids", [-1, 1], "int64", lod_level=1)
        rows = paddle.static.nn.embedding(ids, [20, 3], is_sparse=True, padding_idx=0)
        summed = paddle.static.nn.sequence_lod.sequence_pool(rows, "sum")
        loss = paddle.mean(paddle.square(paddle.static.nn.fc(summed, 1) - 1))
        paddle.optimizer.SGD(0.1).minimize(loss)

    model = save_built(tmp_path / "model", pooled)
    ids, lengths = np.arange(9).reshape(-1, 1) % 7, [2, 1, 4, 2]
    np.savez(tmp_path / "data.npz", **{"ids": ids, "ids.lod": np.cumsum([0, *lengths])})
    reference = OneProcess(model)
    np.savez(tmp_path / "init.npz", **(start := reference.parameters()))
    for _ in range(3):
        fed = reference.paddle.base.create_lod_tensor(ids, [lengths], reference.place)
        reference.step({"ids": fed})
    flags = ("--init", tmp_path / "init.npz", "--batch-size", 2)
    _, saved = train(convert(model, tmp_path / "split"), tmp_path / "data.npz", 3, *flags)
    assert distance(saved, reference.parameters(), start) < 1e-4


def test_more_servers_than_values_and_no_sparse_table(tmp_path):
    def line(paddle):
        y = paddle.nn.Linear(1, 1)(paddle.static.data("label", [-1, 1]))
        paddle.optimizer.SGD(0.1).minimize(paddle.mean(paddle.square(y - 3)))

    np.savez(data := tmp_path / "data.npz", label=arrays(DATA)["label"])
    model = save_built(tmp_path / "model", line)
    assert distance_from_one_process(model, tmp_path, data=data, servers=4, trainers=3) < 1e-4


def test_a_message_may_be_larger_than_brpcs_own_limit(tmp_path):
    def broad(paddle):
        y = paddle.nn.Linear(8, 2_000_000)(paddle.static.data("dense", [-1, 8]))
        paddle.optimizer.SGD(1e5).minimize(paddle.mean(paddle.square(y - 1)))

    np.savez(tmp_path / "row.npz", dense=arrays(DATA)["dense"][:1] / 10)
    folder = convert(save_built(tmp_path / "model", broad), tmp_path / "split", servers=1)
    outcome = ampify("train", folder, "--data", tmp_path / "row.npz", *TWO_ROWS)
    first, second = outcome.json["losses"]
    assert second < 0.85 * first


def test_batch_norms_statistics_are_saved_as_the_trainers_mean(tmp_path):
    def normalised(paddle):
        x = paddle.nn.BatchNorm1D(8, name="norm")(paddle.static.data("dense", [-1, 8]))
        paddle.optimizer.SGD(0.1).minimize(paddle.mean(paddle.square(x - 1)))

    folder = convert(save_built(tmp_path / "model", normalised), tmp_path / "split")
    _, saved = train(folder, DATA, 1)
    own = arrays(DATA)["dense"][:128].reshape(2, 64, 8)
    mean, variance = (saved[name] for name in sorted(saved)[-2:])
    np.testing.assert_allclose(mean, 0.1 * own.mean(axis=(0, 1)), atol=1e-6)
    np.testing.assert_allclose(variance, 0.9 + 0.1 * own.var(axis=1).mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("flags", [("--mode", "async"), ("--mode", "geo", "--k-steps", 20)])
def test_async_and_geo_learn(tmp_path, flags):
    report, saved = train(convert("ctr", tmp_path / "split", *flags), DATA, 300, "--init", INIT)
    trained = OneProcess("ctr", saved).step(arrays(DATA))
    assert len(report["losses"]) == 300
    assert trained < 0.6 * report["losses"][0]


def test_async_trainers_follow_one_schedule(tmp_path):
    def drifting(paddle):
        bias = paddle.static.create_parameter([1], "float32", "bias", is_bias=True)
        loss = paddle.mean(paddle.static.data("label", [-1, 1]) - bias)
        paddle.optimizer.SGD(1.0).minimize(loss)

    flags = ("--mode", "async", "--lr-schedule", "exponential:gamma=0.5,decay_steps=100")
    folder = convert(save_built(tmp_path / "model", drifting), tmp_path / "split", *flags)
    _, saved = train(folder, DATA, 200)
    # 400 updates sum to 187.5, and a little more for stale counts. A counter each would give 300.
    assert 187 < saved["bias"][0] < 240


def test_adam_learns(tmp_path):
    report, _ = train(convert("adam_lazy", tmp_path / "split"), DATA, 20, "--init", INIT)
    expected = OneProcess("adam_lazy", arrays(INIT)).train(arrays(DATA), 128, 20)
    assert np.mean(report["losses"][-5:]) < 1.1 * np.mean(expected[-5:]) < expected[0]


def test_starting_values_follow_the_models_initialisers(tmp_path):
    def offset(paddle):
        normal = paddle.nn.initializer.Normal(3.0, 0.5)
        table = paddle.nn.Embedding(2000, 4, sparse=True, weight_attr=normal)
        loss = paddle.mean(table(paddle.static.data("ids", [-1, 6], "int64")))
        paddle.optimizer.SGD(0.1).minimize(loss)

    _, saved = train(convert(save_built(tmp_path / "model", offset), tmp_path / "split"), DATA, 0)
    (table,) = saved.values()
    assert (table.mean(), table.std()) == pytest.approx((3.0, 0.5), abs=0.03)
    assert len(np.unique(table, axis=0)) == 2000


def test_trainers_with_more_batches_go_on_alone(tmp_path):
    (tmp_path / "unequal.py").write_text(
        "import numpy as np\n"
        "def batches(rank, trainers):\n"
        f"    data = dict(np.load({str(DATA)!r}))\n"
        "    for first in [(0, 128, 192), (64,)][rank]:\n"
        "        yield {name: rows[first : first + 64] for name, rows in data.items()}\n"
    )
    generator = f"{tmp_path / 'unequal.py'}:batches"
    report, saved = train(convert("ctr", tmp_path / "split"), generator, 9, "--init", INIT)
    reference = OneProcess("ctr", arrays(INIT))
    for rows in (slice(0, 128), slice(128, 192), slice(192, 256)):
        reference.step({name: column[rows] for name, column in arrays(DATA).items()})
    assert distance(saved, reference.parameters(), arrays(INIT)) < 1e-4
    assert "trainer 1 ran out of batches" in report["notes"][0]


def test_an_id_outside_the_table_is_bad_input(tmp_path):
    data = arrays(DATA)
    data["ids"][70, 0] = 1000
    np.savez(tmp_path / "data.npz", **data)
    flags = ("--data", tmp_path / "data.npz", "--save", tmp_path / "saved.npz")
    outcome = ampify("train", convert("ctr", tmp_path / "split"), *flags)
    assert (outcome.code, "row 1000 of embedding.weight" in outcome.err) == (2, True)
    assert not (tmp_path / "saved.npz").exists()
