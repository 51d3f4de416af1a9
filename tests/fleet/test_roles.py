import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ampify.core.training.fleet.network import free_endpoints

from support.command import INSTALLED
from support.fleet import OneProcess, arrays, convert, distance, needs_servers
from support.paths import training_file

pytestmark = needs_servers

DATA, INIT = training_file("ctr", "data.npz"), training_file("ctr", "init.npz")
PATIENCE = 120

ENDLESS = f"""
import os, pathlib, numpy as np
def batches(rank, trainers):
    batch = {{name: rows[:8] for name, rows in np.load({str(DATA)!r}).items()}}
    yield from (batch, batch)
    pathlib.Path(f"trainer-{{rank}}.part").write_text(str(os.getpid()))
    os.rename(f"trainer-{{rank}}.part", f"trainer-{{rank}}.pid")
    while True:
        yield batch
"""


class Job:
    """Starts `ampify train` in a folder of its own, by which all its processes are found."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.endpoints = free_endpoints(2)
        convert("ctr", folder / "split")
        (folder / "endless.py").write_text(ENDLESS)

    def start(self, *flags, data="endless:batches", **variables):
        command = [INSTALLED, "train", "split", "--data", data, "--json", *map(str, flags)]
        environment = os.environ | {"FLEET_TEST": str(self.folder)} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=environment, **pipes))
        return self.started[-1]

    def role(self, role, index, *flags, **settings):
        host, port = self.endpoints[index].split(":")
        own = {"POD_IP": host, "PADDLE_PORT": port, "PADDLE_TRAINER_ID": str(index)}
        shared = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(self.endpoints), "TRAINING_ROLE": role}
        return self.start(*flags, **settings, **own, **shared, PADDLE_TRAINERS_NUM="2")

    def trainers(self):
        """Their process ids, once both are stepping."""
        files = [self.folder / f"trainer-{rank}.pid" for rank in range(2)]
        wait_until(lambda: all(map(Path.exists, files)))
        return [int(file.read_text()) for file in files]

    def processes(self):
        mark, found = f"FLEET_TEST={self.folder}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [int(path.parent.name)] * (mark in path.read_bytes().split(b"\0"))
        return found

    def listening(self):
        """Each of its processes that listens, with the addresses in the kernel's notation."""
        tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
        rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
        addresses = {f"socket:[{row[9]}]": row[1].split(":")[0] for row in rows if row[3] == "0A"}
        found = {}
        for process in self.processes():
            descriptors = []
            with suppress(OSError):  # It may have ended meanwhile.
                descriptors = list(Path(f"/proc/{process}/fd").iterdir())
            for descriptor in descriptors:
                with suppress(OSError, KeyError):
                    address = addresses[str(descriptor.readlink())]
                    found.setdefault(process, []).append(address)
        return found


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for process in job.started:
        process.kill()
        process.communicate()


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ending(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out + err if process.returncode else json.loads(out)


def test_only_servers_listen_on_loopback_and_ones_death_ends_the_job(job):
    launcher = job.start()
    trainers = job.trainers()
    listening = job.listening()
    assert list(listening.values()) == [["0100007F"]] * 2
    assert listening.keys().isdisjoint(trainers)
    os.kill(min(listening), signal.SIGKILL)
    code, said = ending(launcher)
    assert (code, "server 0" in said) == (3, True)
    assert job.processes() == []


def test_a_trainers_death_ends_the_job(job):
    launcher = job.start()
    os.kill(job.trainers()[1], signal.SIGKILL)
    code, said = ending(launcher)
    assert (code, "trainer 1 died" in said) == (3, True)
    assert job.processes() == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_launcher_leaves_no_process(job, stop):
    launcher = job.start()
    job.trainers()
    launcher.send_signal(stop)
    assert "Traceback" not in ending(launcher)[1]
    wait_until(lambda: not job.processes())


def test_the_launchers_variables_run_one_role_each(job):
    flags = ("--init", INIT, "--steps", 5, "--save", "saved.npz", "--timeout", PATIENCE)
    roles = [(role, index) for role in ("TRAINER", "PSERVER") for index in range(2)]
    ends = [ending(p) for p in [job.role(*role, *flags, data=DATA) for role in roles]]
    assert [code for code, _ in ends] == [0] * 4, ends
    assert [(report["role"], report["steps"]) for _, report in ends] == [
        *(("trainer 0", 5), ("trainer 1", 5), ("server 0", 0), ("server 1", 0))
    ]
    reference = OneProcess("ctr", arrays(INIT))
    reference.train(arrays(DATA), 128, 5)
    assert distance(arrays(job.folder / "saved.npz"), reference.parameters(), arrays(INIT)) < 1e-4


def test_no_role_waits_for_ever(job):
    impatient = job.role("TRAINER", 0, "--no-launch-barrier")
    bounded = job.role("TRAINER", 0, "--timeout", 1)
    assert "is not listening" in ending(impatient)[1]
    assert "has not started in 1 s" in ending(bounded)[1]

    servers = [job.role("PSERVER", n, "--timeout", 1, "--no-launch-barrier") for n in range(2)]
    wait_until(lambda: len(job.listening()) == 2)
    assert "trainer 1 has not started in 1 s" in ending(job.role("TRAINER", 0, "--timeout", 1))[1]
    assert all("has had no trainer for 1 s" in ending(server)[1] for server in servers)
    assert [process.returncode for process in job.started] == [3] * 5
