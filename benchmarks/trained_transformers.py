"""Converts three trained transformers, and counts the answers that change on held-out sentences.

python benchmarks/trained_transformers.py [plain] [flan_t5] [distilgpt2]

Needs the `benchmarks` extra. The first run downloads 730 MB of weights, and saves the programs in
AMPIFY_MODELS, else in ~/.cache/ampify. Exits 1 if a check misses its figure.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measure import AMPIFY, print_table

CACHE = Path(os.environ.get("AMPIFY_MODELS", Path.home() / ".cache" / "ampify"))
SAVE = Path(__file__).with_name("trained") / "save.py"
HEADER = ("Model", "Flags", "Coverage", "Casts", "Converting", "Error", "Agreement", "`verify`")


@dataclass(frozen=True)
class Outcome:
    model: str
    flags: str
    coverage: float
    casts: int
    seconds: float
    error: float
    agreement: float
    passed: bool

    def row(self) -> list[object]:
        return [
            *(self.model, f"`{self.flags}`", f"{self.coverage:.1%}", self.casts),
            *(f"{self.seconds:.0f} s", f"{self.error:.1e}", f"{self.agreement:.1%}"),
            "passes" if self.passed else "fails",
        ]


def saved(model: str) -> Path:
    if not (CACHE / model / "model").exists():
        subprocess.run([sys.executable, SAVE, CACHE, model], check=True)
    return CACHE / model


def ampify(*arguments: str | Path, folder: Path, may_fail: bool = False) -> tuple[dict, bool]:
    done = subprocess.run(
        [AMPIFY, *arguments, "--json"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode > may_fail:
        sys.exit(f"ampify {arguments[0]} failed:\n{done.stderr[-2000:]}{done.stdout[:2000]}")
    return json.loads(done.stdout), not done.returncode


def measure(model: str, flags: str, gate: str = "") -> Outcome:
    """`flags` are convert's, and `gate` verify's."""
    folder = saved(model)
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        report, _ = ampify("convert", "model", "-o", output, *flags.split(), folder=folder)
        seconds = time.perf_counter() - start
        comparing = ("verify", "model", output, "--inputs", "held_out", *gate.split())
        verdict, passed = ampify(*comparing, folder=folder, may_fail=True)
    error = float("inf" if verdict["error"] is None else verdict["error"])
    costs = (report["coverage"], len(report["casts"]), seconds)
    outcome = Outcome(model, flags, *costs, error, verdict["agreement"], passed)
    print(*outcome.row(), file=sys.stderr, flush=True)
    return outcome


Results = tuple[list[Outcome], dict[str, bool]]


def plain() -> Results:
    rows = [
        measure(model, flags)
        for model in ("minilm", "distilgpt2", "flan_t5")
        for flags in ("--level O1", "--level O2 --clamp-masks")
    ]
    least = {"minilm": 0.95, "distilgpt2": 0.9, "flan_t5": 0.6}
    return rows, {
        f"Without data, {row.model} at {row.flags} passes at {least[row.model]:.0%} coverage": (
            row.passed and row.coverage >= least[row.model]
        )
        for row in rows
    }


def flan_t5() -> Results:
    found = measure("flan_t5", "--inputs calibration")
    check = "Flan-T5 in float16 is within 1e-2 at 90% coverage"
    return [found], {check: found.error <= 1e-2 and found.coverage >= 0.9}


def distilgpt2() -> Results:
    unaided = measure("distilgpt2", "--dtype bfloat16 --level O2")
    goal = "--min-agreement 0.97"
    found = measure("distilgpt2", f"--dtype bfloat16 --inputs calibration {goal}", goal)
    return [unaided, found], {
        "A plain bfloat16 DistilGPT2 fails at 99%": not unaided.passed and unaided.agreement < 0.99,
        "The search reaches 97% at 50% coverage": found.passed and found.coverage >= 0.5,
        "It takes at most five minutes": found.seconds <= 300,
    }


PARTS = {part.__name__: part for part in (plain, flan_t5, distilgpt2)}

if __name__ == "__main__":
    results = [PARTS[name]() for name in sys.argv[1:] or PARTS]
    print_table(HEADER, [outcome.row() for rows, _ in results for outcome in rows])
    checks = {text: holds for _, found in results for text, holds in found.items()}
    for text, holds in checks.items():
        print(f"{text}: {'yes' if holds else 'NO'}")
    sys.exit(not all(checks.values()))
