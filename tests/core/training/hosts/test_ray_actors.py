"""The installed command on a real Ray. Each test's processes are known by their working folder."""

import json
import os
import re
import signal
import socket
import sys

import pytest

from support.command import installed_ampify
from support.cutting import PARTIES, STAGES, cut
from support.jobs import CHECKPOINTS, PAUSING, paused_job, processes, roles, wait_until
from support.splitting import DATA, INIT, equal, load, split, train_here

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]


def test_a_killed_server_ends_the_job_and_resuming_reaches_the_same_weights(tmp_path):
    split("adam_lazy", "desc", tmp_path / "split", level="O1")
    with paused_job(tmp_path, *CHECKPOINTS) as job:
        os.kill(roles(tmp_path)["server-1"], signal.SIGKILL)
        _, error = job.communicate(timeout=30)
    assert (job.returncode, "server-1 was lost" in error) == (3, True)
    assert wait_until(lambda: not processes(tmp_path), 5)

    (tmp_path / "resumed").touch()
    options = ["--data", PAUSING, "--steps", 20, "--save", "end.npz", "--json"]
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


def test_an_address_where_nothing_answers_is_told_at_once(tmp_path):
    split("ctr", "desc", tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        outcome = installed_ampify("train", tmp_path, "--data", DATA, "--address", address)
    assert (outcome.code, "no Ray cluster answers" in outcome.err) == (3, True)


@pytest.mark.parametrize(("how", "victim"), [(STAGES, "stage-1"), (PARTIES, "party-a")])
def test_a_killed_stage_or_party_is_named_and_the_job_resumes(how, victim, tmp_path):
    cut("adam_lazy", "desc", tmp_path / "split", micro_batches=2, **how)
    with paused_job(tmp_path, *CHECKPOINTS, "--max-restarts", 1) as job:
        os.kill(next(p for n, p in roles(tmp_path).items() if n.startswith(victim)), signal.SIGKILL)
        (tmp_path / "resumed").touch()
        output, error = job.communicate(timeout=120)
    assert (job.returncode, json.loads(output)["restarts"]) == (0, 1), error
    assert re.search(f"{victim}\\S* was lost", error)
    assert equal(load(tmp_path / "end.npz"), train_here(tmp_path / "split", init=INIT)[1])
    assert wait_until(lambda: not processes(tmp_path), 5)


def test_the_rounds_go_on_without_a_killed_client(tmp_path):
    split("adam", "pir", tmp_path / "split", mode="federated", k_steps=5, servers=1)
    with paused_job(tmp_path) as job:
        os.kill(roles(tmp_path)["trainer-0"], signal.SIGKILL)
        output, error = job.communicate(timeout=120)
    report = json.loads(output)
    assert (job.returncode, report["dropped"], report["rounds"]) == (0, [0], 4), error
    assert wait_until(lambda: not processes(tmp_path), 5)
