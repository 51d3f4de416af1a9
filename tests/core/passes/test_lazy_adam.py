import numpy as np
import pytest

from ampify import core

from support.built_programs import save_training
from support.hash_tables import assert_same, saved
from support.paths import FORMATS, training_file
from support.splitting import programs, train_here

LAYOUTS = {
    "one-process": {},
    "servers": {"servers": 2},
    "cached": {"servers": 1, "cache_rows": 500, "cache_staleness": 1},
}


def trained(name, format, folder, **options):
    main, _ = programs(name, format)
    core.convert(main.parent, folder, **{"level": "O0"} | options)
    return train_here(folder, init=training_file(name, "init.npz"), steps=5)[1]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("name", "options"), [("adam_lazy", {}), ("ctr", {"table_optimizer": "adam"})]
)
def test_pir_trains_as_program_desc_does(name, options, layout, tmp_path):
    desc, pir = (trained(name, f, tmp_path / f, **options, **layout) for f in FORMATS)
    assert_same(pir, desc, atol=1e-5)


def two_slots(clip=None, sparse=True):
    def build(paddle):
        nn = paddle.nn
        table = nn.Embedding(9, 4, padding_idx=0, sparse=sparse, weight_attr="table")
        rows = [table(paddle.static.data(name, [-1, 1], "int64")) for name in "ab"]
        head = nn.Linear(8, 1, weight_attr="head", bias_attr=False)
        logit = head(paddle.concat([each.reshape([-1, 4]) for each in rows], axis=1))
        loss = (logit - paddle.static.data("y", [-1, 1])).square().mean()
        grad_clip = clip and getattr(nn, clip)(0.01)
        # With a large epsilon, Adam does not hide the gradient's size.
        paddle.optimizer.Adam(0.1, epsilon=0.01, lazy_mode=True, grad_clip=grad_clip).minimize(loss)

    return build


def tables_after_each_step(model, folder, **options):
    random = np.random.default_rng(0)
    start = {"table": random.normal(size=(9, 4)), "head": random.normal(size=(8, 1))}
    init = saved(folder.with_name("init.npz"), **{n: a.astype("f") for n, a in start.items()})
    ids = {"a": [[1], [0], [3], [3]], "b": [[1], [2], [0], [4]]}
    data = saved(folder.with_name("data.npz"), **ids, y=np.ones((4, 1), "f"))
    core.convert(model, folder, **options)
    runs = (train_here(folder, data=data, init=init, batch_size=2, steps=n) for n in (0, 1, 2))
    return [parameters["table"] for _, parameters in runs]


def moved_rows(before, after):
    return np.flatnonzero((before != after).any(axis=1)).tolist()


@pytest.mark.parametrize("clip", [None, "ClipGradByGlobalNorm", "ClipGradByNorm"])
def test_a_step_moves_only_its_own_rows_and_never_the_padding(clip, tmp_path):
    model = save_training(two_slots(clip), tmp_path / "model")
    ends = []
    layouts = [
        {"level": "O0"},
        {"level": "O2", "init_loss_scaling": 8},
        {"level": "O0", "servers": 2},
    ]
    for number, options in enumerate(layouts):
        start, first, second = tables_after_each_step(model, tmp_path / f"out{number}", **options)
        assert (moved_rows(start, first), moved_rows(first, second)) == ([1, 2], [3, 4])
        ends.append(second)
    np.testing.assert_allclose(ends[1], ends[0], atol=1e-3)
    np.testing.assert_allclose(ends[2], ends[0], atol=1e-6)


def test_a_table_that_is_not_sparse_keeps_its_dense_update(tmp_path):
    model = save_training(two_slots(sparse=False), tmp_path / "model")
    _, first, second = tables_after_each_step(model, tmp_path / "out", level="O0")
    assert moved_rows(first, second) == [1, 2, 3, 4]


def test_adam_that_is_not_lazy_is_the_dense_one_in_both_formats(tmp_path):
    desc, pir = (trained("adam_sparse", format, tmp_path / format) for format in FORMATS)
    assert_same(desc, pir, atol=1e-5)


def test_the_report_describes_the_program_as_it_is_saved(tmp_path):
    model = save_training(two_slots("ClipGradByGlobalNorm"), tmp_path / "model")
    assert core.inspect(core.convert(model, tmp_path / "out").output).report["warnings"] == []


def test_the_report_names_the_ops_as_the_written_program_does(tmp_path):
    core.convert(save_training(two_slots(None), tmp_path / "model"), tmp_path / "out")
    assert core.inspect(tmp_path / "out").report["warnings"] == []
