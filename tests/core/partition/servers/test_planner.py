import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ampify import core
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.partition.placement import Demand, place
from ampify.core.partition.split_folder import read_split
from ampify.core.passes.rates import last_values

from support.command import ampify
from support.cutting import PARTIES
from support.damage import damaged_json, fuzzing
from support.splitting import DATA, programs, split


def kinds(program):
    return {op.kind for op in program.walk()}


def placed(report):
    return {parameter["name"]: parameter for parameter in report["split"]["parameters"]}


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 9)), min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(1, 99),
)
def test_blocks_cover_each_row_once_are_large_enough_and_balance(shapes, servers, least):
    demands = [Demand(str(n), shape, shape[0] * shape[1]) for n, shape in enumerate(shapes)]
    loads, largest = [0] * servers, 0
    for (height, width), shards in zip(
        shapes, place(demands, servers, least).values(), strict=True
    ):
        assert [row for shard in shards for row in range(height)[shard.rows]] == [*range(height)]
        for shard in shards:
            assert len(shards) == 1 or shard.height * width >= least
            loads[shard.server] += shard.height * width
            largest = max(largest, shard.height * width)
    assert max(loads) - min(loads) <= largest


def test_each_role_has_only_its_own_ops_and_tensors(format, tmp_path):
    split("adam_lazy", format, tmp_path, level="O1")
    written = read_split(tmp_path)
    trainer = written.program("trainer", "main")
    assert "adam" not in kinds(trainer)
    assert trainer.persistables()["embedding.weight"].shape == (-1, 8)
    assert not written.on_trainers()
    assert set(written.plan.tasks[0].pushes.values()) == {"float16"}
    for role in ("server-0", "server-1"):
        assert {"adam", "matmul"} & kinds(written.program(role, "main")) == {"adam"}
        made = written.program(role, "startup")
        assert max(value.size for value in made.values()) == 500 * 8
        assert made.persistables()["fc1.weight_moment1_0"].shape == (28, 32)


def test_at_o2_parameters_travel_low_and_the_servers_keep_float32(format, tmp_path):
    split("adam", format, tmp_path, level="O2")
    written = read_split(tmp_path)
    assert written.plan.tasks[0].pulls["fc1.weight"] == "float16"
    assert written.program("server-0", "startup").persistables()["fc1.weight"].dtype == "float32"


@pytest.mark.parametrize("name", ["lamb", "sgd_clip_norm"])
def test_a_tensor_whose_own_norm_is_needed_stays_whole(name, format, tmp_path):
    weight = placed(split(name, format, tmp_path))["fc1.weight"]
    assert (len(weight["shards"]), weight["whole"].endswith("needs all of it")) == (1, True)


def test_a_table_that_cannot_be_spread_is_warned_of(format, tmp_path):
    assert (
        "every trainer holds all of words" in split("tied", format, tmp_path / "a")["warnings"][0]
    )
    assert (
        "one server holds all of words"
        in split("lamb_table", format, tmp_path / "b")["warnings"][-1]
    )


def test_a_frozen_table_is_sharded_and_a_frozen_matrix_stays(format, tmp_path):
    report = split("lookups", format, tmp_path)
    assert len(placed(report)["frozen"]["shards"]) == 2
    assert report["split"]["on_trainers"] == ["fixed"]


@pytest.mark.parametrize(
    ("name", "memory", "mode"),
    [("ctr", "8GiB", "geo"), ("ctr", "1MB", "async"), ("adam", "8GiB", "async")],
)
def test_auto_records_the_mode_that_it_chose(name, memory, mode, format, tmp_path):
    estimate = split(name, format, tmp_path, mode="auto", trainer_memory=memory)["split"][
        "estimate"
    ]
    assert estimate["needed_bytes"] == 5 * 4 * 10_369 + estimate["activation_bytes"]
    assert f'mode = "{mode}"' in (tmp_path / "ampify.toml").read_text()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("no_optimizer", {}, "has no optimizer"),
        ("already_amp", {}, "loss scaling already"),
        ("two_optimizers", {}, "cannot be split soundly"),
        ("adam", {"mode": "geo"}, "not SGD"),
        ("noam", {}, "learn nothing"),
    ],
)
def test_what_cannot_be_split_is_refused(name, options, cause, format, tmp_path):
    with pytest.raises(core.InputError, match=cause):
        split(name, format, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "ports", "cause"),
    [
        ("merge_selected_rows", "outputs", "lacks its out"),
        ("squared_l2_norm", "inputs", "lacks its x"),
        ("embedding_grad", "outputs", "cannot be split soundly"),
    ],
)
def test_an_update_with_a_port_missing_is_refused(kind, ports, cause, tmp_path):
    main, startup = programs("sgd_sparse_clip", "desc")
    program = read_program(main)
    getattr(next(op for op in program.walk() if op.kind == kind), ports).clear()
    (tmp_path / main.name).write_bytes(serialise_program(program))
    with pytest.raises(core.InputError, match=cause):
        core.convert(tmp_path / main.name, startup=startup, servers=2, dry_run=True)


def test_the_same_input_gives_the_same_bytes(format, tmp_path):
    split("lookups", format, tmp_path / "a", level="O2")
    core.convert(programs("lookups", format)[0], tmp_path / "b", config=tmp_path / "a/ampify.toml")
    for path in (path for path in (tmp_path / "a").rglob("*") if path.is_file()):
        assert path.read_bytes() == (tmp_path / "b" / path.relative_to(tmp_path / "a")).read_bytes()


LOAD_ALL = """
import glob, sys, paddle
paddle.enable_static()
for path in glob.glob(sys.argv[1] + "/*/*/*"):
    program = paddle.load(path)
    if "startup" in path:
        paddle.static.Executor().run(program, scope=paddle.static.Scope())
    print(path)
"""


def test_stock_paddle_loads_every_program(format, tmp_path):
    split("lookups", format, tmp_path / "sync", level="O1")
    split("sgd_sparse_clip", format, tmp_path / "geo", level="O2", mode="geo")
    split("recurrent", format, tmp_path / "fused")
    environment = os.environ | {"FLAGS_enable_pir_api": str(int(format == "pir"))}
    command = [sys.executable, "-c", LOAD_ALL, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 24), done.stderr[-2000:]


def test_inspect_shows_placement_bytes_and_traffic(format, tmp_path):
    report = split("ctr", format, tmp_path, level="O1")
    assert ampify("inspect", tmp_path, "--json").json["split"] == report["split"]
    assert sum(server["bytes"] for server in report["split"]["servers"]) >= 4 * 10_369
    shown = ampify("inspect", tmp_path).out
    assert all(word in shown for word in ("server-1", "row i on", "0:28 on", "pulls at most"))


def edit_cluster(**changes):
    def edit(folder):
        path = folder / "cluster.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def link_outside(folder):
    (folder / "server-1").rename(folder.parent / "outside")
    (folder / "server-1").symlink_to(folder.parent / "outside")


@pytest.mark.parametrize(
    "damage",
    [
        edit_cluster(servers=1),
        edit_cluster(servers=3),
        edit_cluster(schema_version=2),
        edit_cluster(mode="geo", k_steps=5),
        edit_cluster(loss_scale="scale"),
        edit_cluster(format="../pir"),
        lambda folder: (folder / "cluster.json").write_text("{"),
        lambda folder: shutil.copytree(
            folder / "server-0", folder / "server-1", dirs_exist_ok=True
        ),
        lambda folder: shutil.copy(programs("ctr", "desc")[0], folder / "trainer"),
        link_outside,
    ],
)
def test_a_cluster_file_that_does_not_match_its_programs_is_refused(damage, tmp_path):
    split("ctr", "desc", tmp_path / "split")
    damage(tmp_path / "split")
    outcome = ampify("train", tmp_path / "split", "--data", DATA)
    assert (outcome.code, "cluster.json" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("ctr", lambda cluster: cluster["parameters"][0].update(dtype="float16")),
        ("adamw", lambda cluster: cluster["parameters"][1]["state"].pop()),
        ("shared_table", lambda cluster: cluster["tasks"][0]["lookups"].pop()),
        ("ctr", lambda cluster: cluster["tasks"][0]["lookups"][0].update(padding=0)),
    ],
)
def test_an_edit_that_would_change_the_training_is_refused(name, edit, format, tmp_path):
    split(name, format, tmp_path)
    cluster = json.loads((tmp_path / "cluster.json").read_text())
    edit(cluster)
    edit_cluster(**cluster)(tmp_path)
    outcome = ampify("inspect", tmp_path)
    assert (outcome.code, "does not match its programs" in outcome.err) == (2, True)


PLANS = {
    "plain": ("lookups", {}),
    "cached": ("ctr", {"hash_tables": "*", "cache_rows": 9, "mode": "async", "target": "cpu"}),
    "stages": ("ctr", {"heter": True, "micro_batches": 2}),
    "parties": ("ctr", {"servers": None, "trainers": 1, **PARTIES}),
    "federated": ("adam", {"mode": "federated", "private": "fc3.*"}),
}


@pytest.fixture(scope="module", params=PLANS)
def written(request, tmp_path_factory):
    folder, (name, options) = tmp_path_factory.mktemp("split"), PLANS[request.param]
    split(name, "pir", folder, level="O1", **options)
    return folder, (folder / "cluster.json").read_bytes()


@fuzzing
@given(st.data())
def test_a_damaged_cluster_file_is_read_or_refused(written, data):
    folder, document = written
    (folder / "cluster.json").write_bytes(data.draw(damaged_json(document)))
    outcome = ampify("inspect", folder)
    assert outcome.code == 0 or (outcome.code == 2 and "cluster.json" in outcome.err)


@pytest.mark.parametrize("source", ["startup", "checkpoint"])
def test_a_weight_that_overflows_is_found_as_it_is_without_a_split(source, format, tmp_path):
    main, startup = (Path(shutil.copy(path, tmp_path)) for path in programs("ctr", format))
    if source == "startup":
        program = read_program(startup)
        last_values(program)["fc1.bias"].producer.attrs["value"] = 1e5
        startup.write_bytes(serialise_program(program))
    else:
        weights = {"fc2.weight": np.full((32, 16), 1e5, np.float32)}
        main.with_suffix(".pdparams").write_bytes(pickle.dumps(weights, protocol=4))

    def in_float32(**options):
        report = core.convert(main, startup=startup, level="O2", dry_run=True, **options).report
        kept = [op for op in report["ops"] if op["precision"] == "float32" and op["reason"]]
        return [op["reason"]["text"] for op in kept if "fc" in op["reason"]["text"]][:1]

    assert in_float32(servers=2) == in_float32() != []
