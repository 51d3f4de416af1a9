"""The installed command, with each side in a folder and a network namespace of its own."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from ampify.core.checkpoint.run_folder import RunFolder

from support.cluster import has_namespaces, machines
from support.command import INSTALLED, child_of, ended
from support.federations import SIDES, federation
from support.parties import as_flags
from support.splitting import INIT, equal, latest_checkpoint, load

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_namespaces(), reason="needs network namespaces"),
]

ADDRESS = "10.99.0.1:7001"
JOB = {"steps": 10**6, "checkpoint": "run", "checkpoint_every": 8, "log": "log", "json": True}


class Site:
    """It has its own files, and the certificates of those to whom it talks."""

    def __init__(self, root, rank, machine):
        self.name, self.machine = SIDES[rank + 1], machine
        self.home, peers = root / self.name, SIDES[1:] if rank < 0 else SIDES[:1]
        self.options = JOB | {"cert": f"{self.name}.pem", "key": f"{self.name}.key"}
        self.options["peer_cert"] = [f"{peer}={peer}.pem" for peer in peers]
        for peer in peers:
            shutil.copy(root / peer / f"{peer}.pem", self.home)
        if rank < 0:
            self.options |= {"listen": ADDRESS, "init": INIT, "timeout": 30}
        else:
            self.options |= {"client": rank, "data": "own.npz", "peer": f"server={ADDRESS}"}
            self.options["timeout"] = 200

    def start(self, **options):
        command = [INSTALLED, "train", "federation", *as_flags(self.options | options)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*self.machine.prefix, *command], **pipes)

    def trains(self, steps):
        """Returns once it has logged that many more."""
        log = self.home / "log"
        before = len(log.read_text().splitlines()) if log.exists() else 0
        while not log.exists() or len(log.read_text().splitlines()) < before + steps:
            assert self.process.poll() is None, ended(self.process)
            time.sleep(0.05)


def test_clients_are_killed_come_back_and_are_cut_off_while_the_job_goes_on(tmp_path):
    root = federation(tmp_path, private="fc3.*")
    with machines([root / name for name in SIDES]) as found:
        server, first, killed, cut = (Site(root, n - 1, own) for n, own in enumerate(found))
        with server.machine.capturing(root / "packets"):
            for site in (first, killed, server, cut):
                site.start()
            for site in (cut, killed):
                site.trains(20)
        os.kill(child_of(child_of(killed.process.pid)), signal.SIGKILL)
        assert ended(killed.process).code == 3
        first.trains(20)
        killed.start(resume=True)
        killed.trains(20)
        cut.machine.ip("link set eth0 down")
        first.trains(20)
        os.kill(child_of(server.process.pid), signal.SIGTERM)
        stopped, *followed = (ended(site.process) for site in (server, first, killed))
        os.kill(child_of(child_of(cut.process.pid)), signal.SIGKILL)
        ended(cut.process)

    assert (stopped.code, stopped.json["dropped"]) == (143, [1, 2])
    came_back, gone = stopped.json["warnings"]
    assert "client-1" in came_back and "until it came back" in came_back and "client-2" in gone
    assert [(done.code, "asked to stop" in done.err) for done in followed] == [(3, True)] * 2
    steps = {RunFolder(site.home / "run").latest().step for site in (server, first, killed)}
    assert steps == {stopped.json["steps"]}

    shared, *own = (latest_checkpoint(site.home / "run") for site in (server, first, killed))
    assert not [name for name in shared.names() if "fc3" in name]
    model = {name: shared.whole(name) for name in shared.names()}
    assert all(equal({name: each.whole(name) for name in model}, model) for each in own)
    assert (own[0].whole("fc3.weight", 0) != own[1].whole("fc3.weight", 1)).any()

    packets, start = (root / "packets").read_bytes(), load(INIT)
    assert len(packets) > 5 * sum(array.nbytes for array in start.values())
    secrets = [row.tobytes() for row in start["embedding.weight"]]
    secrets += [b"embedding.weight", b"float32", b"Masked"]
    assert [secret for secret in secrets if secret in packets] == []
