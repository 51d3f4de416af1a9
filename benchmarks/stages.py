"""What `--micro-batches` gains: two stages on Ray, whose work then overlaps."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from click_data import SLOT_ORDER, samples, write_multislot
from measure import AMPIFY, compile_ampify, print_table, run

MODEL = Path(__file__).with_name("slots_model.py")
HIDDEN, BATCH, STEPS, PARTS = "512,512,512,512", 4096, 40, (1, 2, 4, 8)
CUTS = {
    "after the second layer": '[[region]]\nvars = ["linear_2.w_0"]\nstage = 1\n',
    "after the lookups": "region = []\n",
}


def step_seconds(folder: Path, config: str, parts: int) -> float:
    (folder / "cut.toml").write_text(config)
    programs = [folder / "main.pdmodel", "--startup", folder / "startup.pdmodel"]
    cut = ["--servers", "1", "--heter", "--micro-batches", str(parts), "--level", "O0"]
    output = ["--config", folder / "cut.toml", "-o", folder / "cut", "--force"]
    run([AMPIFY, "convert", *programs, *cut, *output])
    data = ["--data", folder / "data", "--slots", SLOT_ORDER, "--batch-size", str(BATCH)]
    command = [AMPIFY, "train", folder / "cut", *data, "--json", "--quiet"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return report["seconds"] / report["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with Paddle 2.6.2")
    parser.add_argument("--rounds", type=int, default=3)
    given, rows = parser.parse_args(), []
    compile_ampify()
    with tempfile.TemporaryDirectory() as scratch:
        run([given.python, MODEL, "save", folder := Path(scratch), HIDDEN])
        write_multislot(folder / "data", samples(BATCH * STEPS, 0))
        for name, config in CUTS.items():
            runs = [[step_seconds(folder, config, n) for n in PARTS] for _ in range(given.rounds)]
            whole, *others = map(statistics.median, zip(*runs, strict=True))
            rows.append([name, f"{whole * 1e3:.0f} ms", *(f"{whole / own:.2f}" for own in others)])
    print_table(["Cut", "A whole step", *(f"Times faster in {n}" for n in PARTS[1:])], rows)


if __name__ == "__main__":
    main()
