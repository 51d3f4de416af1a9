"""Samples a second and held-out AUC: ampify on Ray against fleet's `train_from_dataset`.

unshare -rn sh -c 'ip link set lo up && python benchmarks/against_fleet.py PYTHON_WITH_PADDLE_2_6_2'
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from click_data import BATCH, SLOT_ORDER, samples, write_multislot
from measure import AMPIFY, compile_ampify, print_table, run

from ampify.core.training.fleet.network import free_endpoints
from ampify.core.training.metrics.auc import Auc
from ampify.core.training.metrics.task_metrics import SampleScores

MODEL = Path(__file__).with_name("slots_model.py")
SERVERS = TRAINERS = 2
SAMPLES, HELD_OUT = 100_000, 50_000


class Outcome(NamedTuple):
    """The first epoch is start-up, and is not timed."""

    samples_a_second: float
    first_auc: float
    last_auc: float


def write_data(folder: Path) -> None:
    (folder / "train").mkdir()
    for rank in range(TRAINERS):
        write_multislot(folder / "train" / f"part-{rank}", samples(SAMPLES, rank))
    np.savez(folder / "held-out.npz", **(held_out := samples(HELD_OUT, TRAINERS)))
    write_multislot(folder / "held-out", held_out)


def split(folder: Path, python: str, hidden: str) -> None:
    run([python, MODEL, "save", folder, hidden])
    programs = [folder / "main.pdmodel", "--startup", folder / "startup.pdmodel"]
    roles = ["--servers", str(SERVERS), "--trainers", str(TRAINERS), "--mode", "async"]
    run([AMPIFY, "convert", *programs, *roles, "--level", "O0", "-o", folder / hidden])


def ray_job(folder: Path, hidden: str, epochs: int) -> tuple[float, float]:
    data = ["--data", folder / "train", "--eval-data", folder / "held-out", "--slots", SLOT_ORDER]
    length = ["--batch-size", str(BATCH), "--epochs", str(epochs)]
    command = [AMPIFY, "train", folder / hidden, *data, *length, "--json", "--quiet"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["samples"] == TRAINERS * SAMPLES * epochs
    return report["seconds"], report["eval"]["auc"]


def on_ray(folder: Path, hidden: str, epochs: int) -> Outcome:
    (began, first), (ended, last) = (ray_job(folder, hidden, n) for n in (1, epochs))
    return Outcome(TRAINERS * SAMPLES * (epochs - 1) / (ended - began), first, last)


def fleet_job(folder: Path, python: str, hidden: str, epochs: int) -> tuple[float, float]:
    """The seconds of all epochs but the first, and the AUC."""
    endpoints = free_endpoints(SERVERS)
    common = {
        "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(TRAINERS),
        "POD_IP": "127.0.0.1",
        "PADDLE_PORT": "0",
        "PADDLE_WITH_GLOO": "0",
        "CPU_NUM": "1",
    }
    roles = [{"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": e.split(":")[1]} for e in endpoints]
    roles += [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(n)} for n in range(TRAINERS)]
    command = [python, MODEL, "fleet", folder, hidden, str(epochs)]
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "fleet.log").open("w")), []
        for role in roles:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, env=os.environ | common | role, cwd=folder, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def meet() -> float:
            if not all(b"waiting\n" in trainer.stdout for trainer in processes[SERVERS:]):
                sys.exit(f"fleet failed:\n{(folder / 'fleet.log').read_text()[-2000:]}")
            for trainer in processes[SERVERS:]:
                os.write(trainer.stdin.fileno(), b"\n")
            return time.perf_counter()

        began, ended, _ = meet(), meet(), meet()
    auc, labels = Auc(), np.load(folder / "held-out.npz")["label"]
    auc.add(SampleScores.of(np.load(folder / "logits.npy"), labels, is_logit=True).by_label())
    return ended - began, auc.value()


def on_fleet(folder: Path, python: str, hidden: str, epochs: int) -> Outcome:
    (_, first), (seconds, last) = (fleet_job(folder, python, hidden, n) for n in (1, epochs))
    return Outcome(TRAINERS * SAMPLES * (epochs - 1) / seconds, first, last)


def compare(folder: Path, python: str, hidden: str, epochs: int, rounds: int) -> list[str]:
    split(folder, python, hidden)
    runs = [
        (*on_ray(folder, hidden, epochs), *on_fleet(folder, python, hidden, epochs))
        for _ in range(rounds)
    ]
    medians = list(map(statistics.median, zip(*runs, strict=True)))
    (ours, theirs), *aucs = zip(medians[:3], medians[3:], strict=True)
    ratios = [run[0] / run[3] for run in runs]
    faster = f"{ours / theirs:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [
        hidden,
        f"{ours:,.0f} / {theirs:,.0f}",
        faster,
        *(f"{a:.4f} / {b:.4f}" for a, b in aucs),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with Paddle 2.6.2 and protobuf 4.25")
    parser.add_argument("hidden", nargs="*", default=["32,16", "400,400,400"])
    parser.add_argument("--epochs", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Fleet opens ports on the host's address: run this under `unshare -rn`.")
    compile_ampify()
    with tempfile.TemporaryDirectory() as scratch:
        write_data(folder := Path(scratch))
        python = str(Path(given.python).absolute())
        rows = [compare(folder, python, own, given.epochs, given.rounds) for own in given.hidden]
    header = ["Hidden layers", "Samples a second, ampify / fleet", "Times faster"]
    print_table([*header, "Held-out AUC after one epoch", f"After {given.epochs}"], rows)


if __name__ == "__main__":
    main()
