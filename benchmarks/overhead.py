"""`convert --level O2` against the least that any converter must do, and against a release."""

import argparse
import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

from growth import OPS_PER_LAYER, stack
from measure import AMPIFY, Command, alternate, compile_ampify, print_table, run

HERE = Path(__file__).resolve().parent

FLOOR = """
import sys, click, numpy, google.protobuf.message
with open(sys.argv[1], "rb") as weights, open(sys.argv[2], "wb") as output:
    while chunk := weights.read(int(sys.argv[3])):
        output.write(memoryview(chunk)[: len(chunk) // 2])
"""
RELEASE = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from ampify.cli.main import main; main()"
)


def unpacked(revision: str, folder: Path) -> Command:
    (package := folder / "ampify").mkdir(parents=True)
    (package / "__init__.py").touch()
    archive = subprocess.check_output(["git", "archive", revision, "cli", "core"], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
    compileall.compile_dir(package, quiet=1)
    # Without `site`, an editable install of this checkout cannot take the release's place.
    return [sys.executable, "-S", "-c", f"import sys; sys.path = {sys.path[1:]}; {RELEASE}", folder]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a Python with Paddle 2.6.2, to save BERT-base")
    parser.add_argument("--release", default="afd9de5", help="a revision of this repository")
    parser.add_argument("--rounds", type=int, default=9)
    given, rows = parser.parse_args(), []
    compile_ampify()
    with tempfile.TemporaryDirectory() as name:
        scratch, output = Path(name), Path(name, "output")
        run([given.peer, HERE / "models.py", scratch, "bert_base"])
        bert, long = (
            scratch / "bert_base",
            stack(scratch / "long", "desc", 30_000 // OPS_PER_LAYER, 8),
        )
        floor = [sys.executable, "-c", FLOOR, bert / "inference.pdiparams", output]
        release = unpacked(given.release, scratch / "release")
        options = ["--level", "O2", "-o", output]
        floors = {
            "the floor, read whole": [*floor, "-1"],
            "the floor, in chunks": [*floor, "1048576"],
        }
        for label, model, others in (("BERT-base", bert, floors), ("30,000 ops", long, {})):
            others[given.release] = [*release, "convert", model, *options]
            commands = [[AMPIFY, "convert", model, *options], *others.values()]
            ours, *times = (cost.seconds for cost in alternate(commands, given.rounds, output))
            for name, theirs in zip(others, times, strict=True):
                rows.append([label, name, f"{ours:.2f} s / {theirs:.2f} s", f"{ours / theirs:.2f}"])
    print_table(["Model", "Against", "Time", "Ratio"], rows)


if __name__ == "__main__":
    main()
