"""The installed command on a real Ray. Each test's processes are known by their working folder."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.command import INSTALLED, installed_ampify
from support.paths import ROOT
from support.splitting import DATA, INIT, equal, load, split, train_here

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PAUSING = f"{ROOT / 'tests' / 'support' / 'batches.py'}:pausing"
CHECKPOINTS = ["--checkpoint", "run", "--checkpoint-every", 5]


def processes(folder):
    """The title of each process that works in `folder`, by id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cwd").readlink() == folder:
                found[int(path.name)] = (path / "cmdline").read_text()
    return found


def role(folder, name):
    (pid,) = [pid for pid, title in processes(folder).items() if title.startswith(f"ray::{name}")]
    return pid


def parent(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]


def wait_until(holds, seconds):
    end = time.monotonic() + seconds
    while not holds() and time.monotonic() < end:
        time.sleep(0.1)
    return holds()


@contextmanager
def paused_job(folder, *arguments):
    """A job whose first trainer waits before its 13th step."""
    options = ["--data", PAUSING, "--steps", 20, "--init", INIT, "--save", "end.npz", "--json"]
    command = map(str, [INSTALLED, "train", "split", *options, *arguments])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(command), cwd=folder, **pipes) as job:
        try:
            wait_until(lambda: (folder / "paused").exists() or job.poll() is not None, 300)
            assert job.poll() is None, job.stderr.read()
            yield job
        finally:
            job.kill()


def test_a_killed_server_ends_the_job_and_resuming_reaches_the_same_weights(tmp_path):
    split("adam_lazy", "desc", tmp_path / "split", level="O1")
    with paused_job(tmp_path, *CHECKPOINTS) as job:
        os.kill(role(tmp_path, "server-1"), signal.SIGKILL)
        _, error = job.communicate(timeout=30)
    assert (job.returncode, "server-1 was lost" in error) == (3, True)
    assert wait_until(lambda: not processes(tmp_path), 5)

    options = ["--data", DATA, "--batch-size", 32, "--steps", 20, "--save", "end.npz", "--json"]
    outcome = installed_ampify("train", "split", *options, *CHECKPOINTS, "--resume", cwd=tmp_path)
    assert outcome.json["first_step"] == 10
    assert equal(load(tmp_path / "end.npz"), train_here(tmp_path / "split", init=INIT)[1])


def test_ctrl_c_leaves_no_process(tmp_path):
    split("ctr", "pir", tmp_path / "split", mode="geo", k_steps=4, servers=1, trainers=1)
    with paused_job(tmp_path) as job:
        job.send_signal(signal.SIGINT)
        _, error = job.communicate(timeout=30)
    assert (job.returncode != 0, "Traceback" in error) == (True, False)
    assert wait_until(lambda: not processes(tmp_path), 5)


def test_address_joins_two_nodes_and_a_lost_trainer_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    split("sgd_sparse_clip", "pir", tmp_path / "split", mode="async")
    command = [sys.executable, "-m", "support.two_nodes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as cluster:
        address = ["--address", cluster.stdout.readline().strip()]
        assert address[1].startswith("127.0.0.1:")
        with paused_job(tmp_path, *address, *CHECKPOINTS, "--max-restarts", 1) as job:
            names = ("server-0", "server-1", "trainer-0", "trainer-1")
            nodes = {parent(role(tmp_path, name)) for name in names}
            os.kill(role(tmp_path, "trainer-0"), signal.SIGKILL)
            (tmp_path / "resumed").touch()
            output, error = job.communicate(timeout=300)
    report = json.loads(output)
    assert len(nodes) == 2
    assert (report["trainer_steps"], report["restarts"]) == ([20, 20], 1)
    assert "trainer-0 was lost" in error


def test_an_address_where_nothing_answers_is_told_at_once(tmp_path):
    split("ctr", "desc", tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        outcome = installed_ampify("train", tmp_path, "--data", DATA, "--address", address)
    assert (outcome.code, "no Ray cluster answers" in outcome.err) == (3, True)
