"""What holds for the plan of every mode."""

import json

import msgspec
import pytest

from ampify.core import InputError
from ampify.core.partition.split_folder import read_plan

from support.planning import planned

SERVERS = {"servers": 2, "trainers": 2}
MODES = {
    "sync": SERVERS,
    "geo": SERVERS | {"mode": "geo"},
    "cached": SERVERS | {"mode": "async", "cache_rows": 9},
    "federated": SERVERS | {"mode": "federated", "remote_tables": "emb*", "private": "fc3.*"},
    "stages": SERVERS | {"heter": True},
    "parties": {"party": {"a": "ids", "b": "dense,label"}},
    "fleet": SERVERS | {"runtime": "fleet"},
}


def read_back(plan, folder, edit=lambda document: None):
    document = json.loads(msgspec.json.encode(plan))
    edit(document)
    (folder / "cluster.json").write_text(json.dumps(document))
    return read_plan(folder)


@pytest.mark.parametrize("mode", MODES)
def test_a_plan_lists_its_programs_and_reads_back_as_itself(mode, tmp_path):
    split = planned("ctr", **MODES[mode]).split
    plan = split.plan
    assert {file for role in plan.roles for file in plan.files(role.name)} == split.programs.keys()
    assert list(split.mismatches()) == []
    assert read_back(plan, tmp_path) == plan


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_holds_the_originals_feeds(mode):
    feeds = planned("ctr", **MODES[mode]).split.feeds()
    shapes = {name: feed.shape for name, feed in feeds.items()}
    assert shapes == {"ids": (-1, 6), "dense": (-1, 8), "label": (-1, 1)}


@pytest.mark.parametrize("mode", MODES)
def test_channels_run_between_the_plans_own_roles(mode):
    plan = planned("ctr", **MODES[mode]).plan
    ends = {end for channel in plan.channels(0) for end in (channel.source, channel.target)}
    assert ends == {role.name for role in plan.roles}


def setting(path, value):
    def edit(document):
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
        for step in steps:
            document = document[step]
        document[last] = value

    return edit


@pytest.mark.parametrize(
    ("mode", "path", "value", "cause"),
    [
        ("sync", "schema_version", 2, "Upgrade ampify"),
        ("sync", "runtime", "mpi", "Upgrade ampify"),
        ("sync", "k_steps", 5, "k_steps must be given"),
        ("sync", "servers", 1, "do not hold each of its rows once"),
        ("sync", "tasks.0.lookups", [], "lookups are not those"),
        ("sync", "tasks.0.pulls.other", "float32", "no server holds"),
        ("geo", "mode", "federated", "needs its federation"),
        ("cached", "mode", "sync", "its cache does not fit"),
        ("cached", "cache.tables", ["fc1.weight"], "its cache does not fit"),
        ("federated", "k_steps", None, "has k_steps"),
        ("federated", "federation.private", [], "either private or on the servers"),
        ("federated", "federation.clients_per_round", 3, "some of its trainers"),
        ("federated", "federation.local.0.shape", [1], "not the one among its parameters"),
        ("stages", "cut.parts.1.name", "../stage", "a name that ampify does not give"),
        ("stages", "cut.parts.0.workers", 3, "a number of workers"),
        ("stages", "cut.parts.0.has_loss", True, "exactly one part"),
        ("stages", "cut.parts.0.task.pushes", {}, "do not exchange what the task does"),
        ("stages", "cut.crossings.0.target", "stage-7", "no tensor that crosses"),
        ("parties", "mode", "async", "and sync mode"),
        ("parties", "parameters.0.shards.0.server", 0, "a parameter that it does not hold"),
        ("fleet", "endpoints", ["a:1"], "2 servers, not 1"),
    ],
)
def test_a_plan_that_contradicts_itself_is_refused(mode, path, value, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_back(planned("ctr", **MODES[mode]).plan, tmp_path, setting(path, value))
