"""`ampify convert` beside Paddle's convert_to_mixed_precision: time, memory and casts."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from measure import AMPIFY, Command, alternate, compile_ampify, print_table, run

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("AMPIFY_CORPUS", HERE.parents[1] / "shared" / "corpus"))
BUILT = ("bert_base", "resnet50")
FROM_CORPUS = ("ocr_v3_det", "ocr_v2_cls", "ocr_v2_rec_en_crnn")

PEER = """
import sys
from paddle.inference import PlaceType, PrecisionType, convert_to_mixed_precision
folders, suffixes = sys.argv[1:], ("pdmodel", "pdiparams")
files = [f"{folder}/inference.{suffix}" for folder in folders for suffix in suffixes]
convert_to_mixed_precision(*files, PrecisionType.Half, PlaceType.GPU, True)
"""


def casts_left(command: Command, output: Path) -> int:
    subprocess.run(["rm", "-rf", output], check=True)
    run(command)
    inspected = subprocess.run([AMPIFY, "inspect", output, "--json"], capture_output=True)
    return len(json.loads(inspected.stdout)["casts"])


def compare(model: Path, peer: Path, output: Path, rounds: int) -> list[object]:
    commands = [
        [AMPIFY, "convert", model, "--level", "O2", "-o", output],
        [peer, "-c", PEER, model, output],
    ]
    ours, theirs = alternate(commands, rounds, output)
    return [
        model.name,
        f"{ours.seconds:.2f} s / {theirs.seconds:.2f} s",
        f"{theirs.seconds / ours.seconds:.1f}",
        f"{ours.megabytes:.0f} MB / {theirs.megabytes:.0f} MB",
        " / ".join(str(casts_left(command, output)) for command in commands),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a Python with paddlepaddle-gpu 2.6.2")
    parser.add_argument("--models", type=Path, help="a folder that models.py has already filled")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    compile_ampify()
    # So that the warm-up leaves the peer's bytecode, which the Makefile installs it without.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        built = arguments.models or Path(scratch)
        if not arguments.models:
            run([arguments.peer, HERE / "models.py", built, *BUILT])
        models = [built / name for name in BUILT]
        models += [CORPUS / name for name in FROM_CORPUS if (CORPUS / name).exists()]
        output = Path(scratch, "output")
        rows = [compare(model, arguments.peer, output, arguments.rounds) for model in models]
    print_table(["Model", "Time, ampify / Paddle", "Times faster", "Peak memory", "Casts"], rows)


if __name__ == "__main__":
    main()
