"""The installed command, with each party in a folder and a network namespace of its own."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from ampify.core.checkpoint.run_folder import RunFolder

from support.certificates import write_certificate
from support.cluster import has_namespaces, machines
from support.command import INSTALLED, child_of, ended
from support.parties import ADS, ads_columns, as_flags, convert_apart, share_out
from support.splitting import equal, load, train_here

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_namespaces(), reason="needs network namespaces"),
]

ADDRESSES = {"bank": "10.99.0.1:7001", "shop": "10.99.0.2:7001"}
COLUMNS = ads_columns(2000) | {"id": np.arange(2000) * 977 + 2**60}
# Dials the bank as the shop, and sends the frames that its argument spells.
_FAULTY_SHOP = """
import sys, time
from pathlib import Path
from ampify.core.training.hosts.certificates import Credentials
from ampify.core.training.hosts.tls_connections import Listener, dial
own = Credentials.read(Path("shop.pem"), Path("shop.key"), {"bank": Path("bank.pem")})
listener = Listener("10.99.0.2:7001", own, 200)
connection = dial("bank", "10.99.0.1:7001", own, 200)
for frame in sys.argv[1:]:
    connection._outgoing.put(bytes.fromhex(frame))
while connection.is_open:
    time.sleep(0.1)
"""


class Site:
    def __init__(self, name, home, machine):
        self.name, self.home, self.machine = name, home, machine
        (self.other,) = ADS.keys() - {name}

    def start(self, **options):
        name, other = self.name, self.other
        own = {"data": "train.csv", "id_column": "id", "json": True, "timeout": 200}
        own |= {"listen": ADDRESSES[name], "cert": f"{name}.pem", "key": f"{name}.key"}
        own |= {"peer": f"{other}={ADDRESSES[other]}", "peer_cert": f"{other}={other}.pem"}
        command = [INSTALLED, "train", f"party-{name}", *as_flags(own | options)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.machine.prefix, *command], **pipes)


def wait_for_step(site, step, *processes):
    log = site.home / "log"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)


@pytest.fixture
def sites(tmp_path):
    convert_apart(tmp_path)
    share_out(tmp_path, COLUMNS)
    for name, other in (("bank", "shop"), ("shop", "bank")):
        shutil.copy(tmp_path / other / f"{other}.pem", tmp_path / name)
    with machines([tmp_path / name for name in ADS]) as both:
        yield [Site(name, tmp_path / name, own) for name, own in zip(ADS, both, strict=True)]


def test_a_stranger_gets_nothing_and_the_traffic_shows_nothing(sites, tmp_path):
    bank, shop = sites
    write_certificate(shop.home, "stranger", subject="shop")
    with bank.machine.capturing(tmp_path / "packets"):
        waiting = bank.start(save="own.npz", steps=1, label_privacy="off")
        wait_for_peer(shop)
        refused = ended(shop.start(cert="stranger.pem", key="stranger.key", timeout=2))
        assert refused.code == 3 and "does not accept this side's --cert" in refused.err
        results = ended(shop.start(save="own.npz", steps=1)), ended(waiting)
    assert [(done.code, done.json["matched_rows"]) for done in results] == [(0, 2000)] * 2
    packets = (tmp_path / "packets").read_bytes()
    assert len(packets) > 3 * 33 * 2000
    # The first activations are rows of the starting table.
    table = train_here(tmp_path / "joint", data=str(tmp_path / "train.csv"), steps=0)[1][
        "ad.weight"
    ]
    secrets = [row.tobytes() for row in table] + [b"ampify.cut", b"float32"]
    secrets += [form for own in COLUMNS["id"] for form in (own.tobytes(), str(own).encode())]
    assert [secret for secret in secrets if secret in packets] == []


def wait_for_peer(site):
    host, port = ADDRESSES[site.other].split(":")
    probe = f"until : < /dev/tcp/{host}/{port}; do sleep 0.2; done 2> /dev/null"
    subprocess.run([*site.machine.prefix, "bash", "-c", probe], check=True, timeout=200)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (["0000000000000004", b"\x80\x04K.".hex()], "shop sent a malformed or unexpected message"),
        (["0000010000000000"], "shop sent a message of 1,099,511,627,776 bytes"),
    ],
)
def test_a_malformed_or_oversized_message_is_exit_3(sites, frames, message):
    bank, shop = sites
    with subprocess.Popen([*shop.machine.prefix, sys.executable, "-c", _FAULTY_SHOP, *frames]):
        done = ended(bank.start())
    assert done.code == 3 and message in done.err


def test_a_job_that_is_killed_stopped_and_cut_off_ends_as_an_unbroken_one(sites, tmp_path):
    bank, shop = sites
    job = {"checkpoint": "run", "checkpoint_every": 7, "steps": 600, "shuffle": True}
    job |= {"label_privacy": "off", "log": "log", "save": "own.npz"}

    def reached():
        return min(RunFolder(site.home / "run").latest().step for site in sites)

    running = [site.start(**job) for site in sites]
    wait_for_step(bank, 20, *running)
    os.kill(child_of(child_of(running[1].pid)), signal.SIGKILL)
    lost, _ = map(ended, running)
    assert lost.code == 3 and "shop has stopped" in lost.err

    job, step = job | {"resume": True}, reached()
    running = [site.start(**job) for site in sites]
    wait_for_step(bank, step + 20, *running)
    os.kill(child_of(running[1].pid), signal.SIGTERM)
    followed, stopped = map(ended, running)
    assert (followed.code, stopped.code) == (3, 143) and "asked to stop" in followed.err
    assert reached() == stopped.json["first_step"] + stopped.json["steps"]

    step = reached()
    running = [site.start(**job, timeout=20) for site in sites]
    wait_for_step(bank, step + 20, *running)
    shop.machine.ip("link set eth0 down")
    for done in map(ended, running):
        assert done.code == 3 and "connection to it is lost" in done.err
    shop.machine.ip("link set eth0 up")

    results = [ended(process) for process in [site.start(**job) for site in sites]]
    assert [done.code for done in results] == [0, 0] and results[0].json["first_step"] > step
    whole = {"data": str(tmp_path / "train.csv"), "batch_size": 64, "steps": 600, "shuffle": True}
    saved = load(bank.home / "own.npz") | load(shop.home / "own.npz")
    assert equal(saved, train_here(tmp_path / "joint", **whole)[1])
