"""Samples a second and held-out AUC: one ampify process from text, against PyTorch from memory.

python benchmarks/against_pytorch.py PYTHON_WITH_PADDLE_2_6_2 PYTHON_WITH_TORCH
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from click_data import BATCH, DENSE, SLOT_ORDER, SLOTS, samples, write_multislot
from measure import AMPIFY, compile_ampify, print_table, run

from ampify.core.training.metrics.auc import Auc
from ampify.core.training.metrics.task_metrics import SampleScores

MODEL, PEER = (Path(__file__).with_name(name) for name in ("slots_model.py", "torch_model.py"))
SAMPLES, HELD_OUT, EPOCHS = 200_000, 50_000, 2
RAW_COLUMNS = f"label,s1..s{SLOTS},d1..d{DENSE}=dense"


def write_data(folder: Path) -> None:
    """As arrays, as MultiSlot text, and as a raw log whose ids are words of eight hex digits."""
    header = ",".join(["label", *(f"s{n + 1}" for n in range(SLOTS))])
    header += "".join(f",d{n + 1}" for n in range(DENSE))
    line = ",".join(["%d"] + ["%08x"] * SLOTS + ["%.4f"] * DENSE)
    for name, feeds in (("train", samples(SAMPLES, 0)), ("held-out", samples(HELD_OUT, 1))):
        np.savez(folder / f"{name}.npz", **feeds)
        write_multislot(folder / f"{name}.txt", feeds)
        cells = np.hstack([array.astype(object) for array in feeds.values()])
        np.savetxt(folder / f"{name}.csv", cells, line, header=header, comments="")


def with_ampify(folder: Path, model: str, suffix: str, slots: str) -> tuple[float, float]:
    data = ["--data", folder / f"train{suffix}", "--eval-data", folder / f"held-out{suffix}"]
    length = ["--batch-size", str(BATCH), "--epochs", str(EPOCHS)]
    command = [AMPIFY, "train", folder / model, *data, "--slots", slots, *length, "--json", "-q"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return report["samples"] / report["seconds"], report["eval"]["auc"]


def with_pytorch(folder: Path, python: str, hidden: str) -> tuple[float, float]:
    command = [python, PEER, folder, hidden, str(EPOCHS)]
    rate = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    auc, labels = Auc(), np.load(folder / "held-out.npz")["label"]
    auc.add(SampleScores.of(np.load(folder / "logits.npy"), labels, is_logit=True).by_label())
    return rate, auc.value()


def compare(folder: Path, pythons: argparse.Namespace, hidden: str, rounds: int) -> list[str]:
    (saved := folder / f"saved-{hidden}").mkdir()
    run([pythons.paddle, MODEL, "save", saved, hidden])
    convert = [AMPIFY, "convert", saved, "--level", "O0", "--force", "-o"]
    run([*convert, folder / "plain"])
    run([*convert, folder / "hashing", "--feature", f"s1..s{SLOTS}=hash"])
    runs = [
        (
            *with_ampify(folder, "plain", ".txt", SLOT_ORDER),
            *with_pytorch(folder, pythons.torch, hidden),
            *with_ampify(folder, "hashing", ".csv", RAW_COLUMNS),
        )
        for _ in range(rounds)
    ]
    ours, our_auc, theirs, their_auc, hashed, _ = map(statistics.median, zip(*runs, strict=True))
    ratios = [run[0] / run[2] for run in runs]
    faster = f"{ours / theirs:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    rates, aucs = f"{ours:,.0f} / {theirs:,.0f}", f"{our_auc:.4f} / {their_auc:.4f}"
    return [hidden, rates, faster, aucs, f"{hashed:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paddle", help="an interpreter with Paddle 2.6.2, which saves the model")
    parser.add_argument("torch", help="an interpreter with PyTorch and NumPy")
    parser.add_argument("hidden", nargs="*", default=["32,16", "400,400,400"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    compile_ampify()
    with tempfile.TemporaryDirectory() as scratch:
        write_data(folder := Path(scratch))
        rows = [compare(folder, given, hidden, given.rounds) for hidden in given.hidden]
    header = ["Hidden layers", "Samples a second, ampify / PyTorch", "Times faster"]
    print_table([*header, "Held-out AUC", "ampify, hashing words from CSV"], rows)


if __name__ == "__main__":
    main()
