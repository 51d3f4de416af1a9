"""Parameter servers on Ray: the cost of a step as the table grows.

python benchmarks/servers.py PYTHON_WITH_PADDLE_2_6_2 [--steps N] [--rounds N]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from measure import AMPIFY, compile_ampify, print_table, run

MODEL = Path(__file__).with_name("click_model.py")
SERVERS, TRAINERS, BATCH = 2, 2, 1024
TABLE_ROWS = (100_000, 1_000_000, 10_000_000)
SAMPLES = 64 * BATCH


def prepare(folder: Path, python: str, rows: int) -> Path:
    """Writes the model, its data and its async split."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    run([python, MODEL, folder, str(rows)])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with Paddle 2.6.2 and protobuf 4.25")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compile_ampify()
    with tempfile.TemporaryDirectory() as scratch:
        growth(Path(scratch), arguments.python, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
