"""Parameter servers on Ray: cost as the table grows, and async speed against Paddle's fleet.

python benchmarks/servers.py PYTHON_WITH_PADDLE_2_6_2 [growth] [fleet] [--steps N] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from measure import AMPIFY, compile_ampify, print_table, run

from ampify.core.training.fleet.network import free_endpoints

MODEL = Path(__file__).with_name("click_model.py")
SERVERS, TRAINERS, BATCH = 2, 2, 1024
TABLE_ROWS = (100_000, 1_000_000, 10_000_000)
SAMPLES = 64 * BATCH


def prepare(folder: Path, python: str, rows: int) -> Path:
    """Writes the model, its data and its async split."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    run([python, MODEL, "save", folder, str(rows)])
    random = np.random.default_rng(0)
    dense = random.standard_normal((SAMPLES, 8), np.float32)
    label = (dense[:, :1] > 0).astype(np.float32)
    ids = random.integers(0, rows, (SAMPLES, 6))
    np.savez(folder / "data.npz", ids=ids, dense=dense, label=label)
    programs = [folder / "main.pdmodel", "--startup", folder / "startup.pdmodel"]
    split = ["--servers", str(SERVERS), "--trainers", str(TRAINERS), "--mode", "async"]
    run([AMPIFY, "convert", *programs, *split, "--level", "O0", "-o", folder / "split"])
    return folder


def on_ray(folder: Path, steps: int) -> dict:
    data = ["--data", folder / "data.npz", "--batch-size", str(BATCH), "--steps", str(steps)]
    command = [AMPIFY, "train", folder / "split", *data, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def on_fleet(folder: Path, python: str, rows: int, steps: int) -> float:
    """The seconds from the first trainer's first step to the last one's last."""
    endpoints = free_endpoints(SERVERS)
    common = {
        "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(TRAINERS),
        "POD_IP": "127.0.0.1",
        "PADDLE_PORT": "0",
        "PADDLE_WITH_GLOO": "0",
    }
    roles = [{"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": e.split(":")[1]} for e in endpoints]
    roles += [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(n)} for n in range(TRAINERS)]
    command = [python, MODEL, "fleet", folder / "data.npz", str(rows), str(BATCH), str(steps)]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "fleet.log").open("w"))
        processes = []
        for role in roles:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, env=os.environ | common | role, cwd=folder, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        trainers = processes[SERVERS:]

        def all_say(word: bytes) -> float:
            if not all(word in trainer.stdout for trainer in trainers):
                sys.exit(f"fleet failed:\n{(folder / 'fleet.log').read_text()[-2000:]}")
            return time.perf_counter()

        began = all_say(b"ready\n")
        for trainer in trainers:
            trainer.stdin.write(b"go\n")
            trainer.stdin.flush()
        return all_say(b"done\n") - began


def growth(scratch: Path, python: str, steps: int, rounds: int) -> None:
    folders = [prepare(scratch, python, rows) for rows in TABLE_ROWS]
    runs = zip(*([on_ray(folder, steps) for folder in folders] for _ in range(rounds)), strict=True)
    figures = [
        (
            statistics.median(report["seconds"] for report in reports) / steps * 1e3,
            sum(reports[0]["traffic"].values()) / 1e3,
            max(report["trainer_peak_bytes"] for report in reports) / 1e6,
        )
        for reports in runs
    ]
    rows = [
        [f"{rows:,}", *(f"{n:.1f} ({n / b:.2f}x)" for n, b in zip(own, figures[0], strict=True))]
        for rows, own in zip(TABLE_ROWS, figures, strict=True)
    ]
    print_table(["Table rows", "Step, ms", "Traffic of a step, kB", "Trainer's memory, MB"], rows)


def against_fleet(scratch: Path, python: str, steps: int, rounds: int) -> None:
    rows = TABLE_ROWS[0]
    folder = prepare(scratch, python, rows)
    times = [
        (on_ray(folder, steps)["seconds"], on_fleet(folder, python, rows, steps))
        for _ in range(rounds)
    ]
    ours, theirs = (
        TRAINERS * steps * BATCH / statistics.median(t) for t in zip(*times, strict=True)
    )
    header = ["ampify on Ray, samples/s", "Paddle 2.6.2's fleet, samples/s", "Ratio"]
    print_table(header, [[f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]])


def main() -> None:
    benchmarks = {"growth": growth, "fleet": against_fleet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with Paddle 2.6.2 and protobuf 4.25")
    parser.add_argument("names", nargs="*", help="growth, fleet, or by default both")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compile_ampify()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or benchmarks:
            benchmarks[name](Path(scratch), arguments.python, arguments.steps, arguments.rounds)
            print()


if __name__ == "__main__":
    main()
