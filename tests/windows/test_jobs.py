import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

import numpy as np
import pytest

from support.certificates import free_address, write_certificate
from support.command import ampify, ended
from support.manual import commands
from support.paths import ROOT

ADS = "sample_models/ads"


def succeed(line):
    done = ampify(*shlex.split(line, comments=True))
    assert done.code == 0, f"{line}\n{done.out}\n{done.err}"
    return done


def convert_ads(format, flags):
    suffix = {"desc": "pdmodel", "pir": "json"}[format]
    main, startup = (f"{ADS}/{format}/{name}.{suffix}" for name in ("main", "startup"))
    succeed(f"convert {main} --startup {startup} --level O0 {flags}")


def test_the_jobs_of_the_readme_run():
    variables, names = {}, set()
    script = "\n".join(commands(ROOT / "README.md")).replace("\\\n", " ")
    for line in script.splitlines():
        line = Template(line).safe_substitute(variables)
        if assignment := re.fullmatch(r"(\w+)=(\S+)", line):
            variables[assignment[1]] = assignment[2]
        elif line.startswith("ampify "):
            succeed(line.removeprefix("ampify "))
            names.add(line.split()[1])
    assert names >= {"convert", "verify", "train", "export"}


@pytest.mark.slow
def test_a_plain_table_goes_on_as_a_hash_table_on_disk_and_is_served():
    convert_ads("pir", "-o plain")
    convert_ads("pir", "-o hashed --hash-tables 'user*,ad*'")
    succeed(f"train plain --data {ADS}/day1 --save day1.npz")
    succeed(f"train hashed --data {ADS}/day2 --init day*.npz --table-dir rows --save day2.npz")
    with np.load("day2.npz") as saved:
        keys = [saved[name] for name in saved.files if saved[name].dtype == np.uint64]
    assert keys and all(0 < own.max() < 2**32 for own in keys)
    succeed("export hashed --params day2.npz -o served")
    succeed(f"predict served --data {ADS}/held_out -o scores.csv")
    assert len(Path("scores.csv").read_text().splitlines()) == 1 + 500


@pytest.mark.slow
def test_a_split_is_verified_and_trains_on_ray():
    convert_ads("desc", "-o split --servers 1")
    succeed(f"verify {ADS}/desc split --inputs {ADS}/day1")
    done = succeed(f"train split --data {ADS}/day1 --steps 3 --checkpoint run --json")
    assert len(done.json["losses"]) == 3


def started(line):
    command = [sys.executable, "-c", "from ampify.cli.main import main; main()", *line.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_federation_trains_over_tls(checkout):
    convert_ads("desc", "-o federation --servers 1 --trainers 2 --mode federated --k-steps 2")
    address = free_address()
    own = {"server": f"--listen {address}"}
    for rank in range(2):
        own["server"] += f" --peer-cert client-{rank}=client-{rank}.pem"
        own[f"client-{rank}"] = (
            f"--client {rank} --data {ADS}/day1/part-{rank} "
            f"--peer server={address} --peer-cert server=server.pem"
        )
    for side in own:
        write_certificate(checkout, side)
    running = [
        started(
            f"train federation --steps 4 --cert {side}.pem --key {side}.key {flags} "
            f"--checkpoint {side}-run --save {side}.npz"
        )
        for side, flags in own.items()
    ]
    outcomes = list(map(ended, running))
    assert [done.code for done in outcomes] == [0, 0, 0], "\n".join(done.err for done in outcomes)
    with np.load("server.npz") as server, np.load("client-1.npz") as client:
        assert np.array_equal(server["fc2.weight"], client["fc2.weight"])
