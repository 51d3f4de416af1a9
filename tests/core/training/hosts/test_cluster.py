"""The installed command on a Ray head and two more nodes, each in namespaces of its own."""

import json
import os
import signal

import pytest

from support.cluster import ADDRESS, cluster, has_namespaces
from support.command import INSTALLED
from support.jobs import CHECKPOINTS, paused_job, processes, roles, wait_until
from support.splitting import INIT, equal, load, split, train_here

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_namespaces(), reason="it needs root, or user namespaces"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    split("sgd_sparse_clip", "pir", folder / "split", servers=1)
    return folder


@pytest.fixture(scope="module")
def machines(folder):
    with cluster(folder, cpus=(1, 1, 1)) as machines:
        yield machines


def test_no_role_outlives_a_killed_command(folder, machines):
    with paused_job(folder, "--address", ADDRESS, prefix=machines[0].prefix):
        assert len(roles(folder)) == 3
        titles = processes(folder).items()
        (command,) = [pid for pid, title in titles if title.split("\0")[1:2] == [str(INSTALLED)]]
        os.kill(command, signal.SIGKILL)
        assert wait_until(lambda: not roles(folder), 30)
    (folder / "paused").unlink()


def test_a_job_trains_across_three_machines_and_survives_the_loss_of_one(folder, machines):
    options = ["--address", ADDRESS, *CHECKPOINTS, "--max-restarts", 1]
    with paused_job(folder, *options, prefix=machines[0].prefix) as job:
        pids = roles(folder).values()
        assert [sum(map(machine.runs, pids)) for machine in machines] == [1, 1, 1]
        machines[2].switch_off()
        (folder / "resumed").touch()
        output, error = job.communicate(timeout=300)
    assert (job.returncode, "was lost" in error, roles(folder)) == (0, True, {}), error
    report = json.loads(output)
    assert (report["trainer_steps"], report["restarts"]) == ([20, 20], 1)
    assert equal(load(folder / "end.npz"), train_here(folder / "split", init=INIT)[1])
