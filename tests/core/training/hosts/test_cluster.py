"""The installed command on a Ray head and its nodes, each in namespaces of its own."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.cluster import ADDRESS, cluster, has_namespaces
from support.command import INSTALLED
from support.jobs import CHECKPOINTS, paused_job, processes, roles, wait_until
from support.splitting import DATA, INIT, equal, load, split, train_here

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_namespaces(), reason="it needs root, or user namespaces"),
]

TABLE = "embedding.weight"
PENDING_ACTORS = """
import ray, time
ray.init("auto", log_to_driver=False)
while not ray._private.state.actors():
    time.sleep(0.2)
time.sleep(2)
print({actor["State"] for actor in ray._private.state.actors().values()})
"""


def in_clear(capture):
    """Which of the table's name and its starting rows the packets show."""
    packets, rows = capture.read_bytes(), load(INIT)[TABLE]
    found = {"name"} if TABLE.encode() in packets else set()
    return found | ({"rows"} if any(row.tobytes() in packets for row in rows[:50]) else set())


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
    capturing = machines[1].capturing(folder / "packets")
    with capturing, paused_job(folder, "--address", ADDRESS, prefix=machines[0].prefix):
        assert len(roles(folder)) == 3
        # Without TLS, a capture does show what the next tests look for.
        assert len(in_clear(folder / "packets")) == 2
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


def test_roles_wait_for_a_worker_node_and_with_tls_nothing_travels_in_clear(tmp_path):
    split("sgd_sparse_clip", "pir", tmp_path / "split", servers=1, trainers=1)
    key, certificate = tmp_path / "ray.key", tmp_path / "ray.pem"
    names = "subjectAltName=IP:10.99.0.1,IP:10.99.0.2,IP:127.0.0.1,DNS:localhost"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ray -addext".split()  # noqa: SIM905
    subprocess.run([*request, names, "-keyout", key, "-out", certificate], check=True)
    tls = ["RAY_USE_TLS=1", f"RAY_TLS_SERVER_KEY={key}"]
    tls += [f"RAY_TLS_SERVER_CERT={certificate}", f"RAY_TLS_CA_CERT={certificate}"]
    options = ["--data", DATA, "--steps", 8, "--batch-size", 32, "--init", INIT]
    command = [INSTALLED, "train", "split", *options, "--save", "end.npz", "--address", ADDRESS]
    with (
        cluster(tmp_path, cpus=(0, None), settings=tls) as (head, worker),
        worker.capturing(tmp_path / "packets"),
        subprocess.Popen([*head.prefix, *map(str, command)]) as job,
    ):
        try:
            asking = [*head.prefix, sys.executable, "-c", PENDING_ACTORS]
            states = subprocess.run(asking, capture_output=True, text=True, timeout=120).stdout
            assert (states.strip(), roles(tmp_path)) == ("{'PENDING_CREATION'}", {})
            worker.start_ray(2, f"--address={ADDRESS}", "--num-cpus=1")
            assert job.wait(timeout=300) == 0
        finally:
            job.kill()
    expected = train_here(tmp_path / "split", init=INIT, steps=8)[1]
    assert equal(load(tmp_path / "end.npz"), expected)
    assert (tmp_path / "packets").stat().st_size > load(INIT)[TABLE].nbytes
    assert in_clear(tmp_path / "packets") == set()
