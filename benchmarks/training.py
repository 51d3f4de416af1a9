"""Casts and rewrite time of `ampify convert`, beside paddle.static.amp.decorate.

    python benchmarks/training.py PEER_PYTHON [--ops N]

PEER_PYTHON has paddlepaddle-gpu 2.6.2, which needs no GPU for this. The CPU wheel lowers nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import AMPIFY, compile_ampify, print_table, run

MODELS = ("resnet50_train", "bert_train")
LEVELS = ("O1", "O2")
ROUNDS = 3


def peer(folder: Path, ops: int) -> None:
    """Runs in the peer's interpreter: saves the fp32 programs, and builds them again with AMP."""
    import models
    import paddle

    def built(loss, optimizer, level=None):
        def decorate(plain):
            return paddle.static.amp.decorate(plain, level=level) if level else plain

        start = time.perf_counter()
        main, _ = models.training_programs(loss, optimizer, decorate)
        seconds = time.perf_counter() - start
        return sum(op.type == "cast" for block in main.blocks for op in block.ops), seconds

    found = {}
    for name in MODELS:
        models.save(folder / name, name)
        found |= {f"{name} {level}": built(*models.TRAINING[name], level)[0] for level in LEVELS}
    loss, optimizer = models.TRAINING["mlp_train"]
    for size in (ops // 4, ops):
        models.save(folder / str(size), "mlp_train", size)
        plain, mixed = (built(partial(loss, size), optimizer, level)[1] for level in (None, "O1"))
        found[str(size)] = mixed - plain
    (folder / "peer.json").write_text(json.dumps(found))


def convert(model: Path, level: str) -> list[str | Path]:
    files = [model / "main.pdmodel", "--startup", model / "startup.pdmodel"]
    return [AMPIFY, "convert", *files, "--level", level, "-o", model / "out", "--force"]


def casts(model: Path, level: str) -> int:
    run(convert(model, level))
    return json.loads((model / "out" / "report.json").read_text())["totals"]["casts_after"]


def rewrite_seconds(model: Path) -> float:
    """From programs in memory to programs in memory, which is all that the peer is timed on."""
    from ampify.core.commands.convert.training import UNSPLIT
    from ampify.core.formats.programs import read_program
    from ampify.core.options.convert import ConvertOptions
    from ampify.core.passes.pipeline import TrainingProgram

    main, startup = (read_program(model / f"{stem}.pdmodel") for stem in ("main", "startup"))
    start = time.perf_counter()
    TrainingProgram.of(model, main, startup, ConvertOptions().resolved()).run(*UNSPLIT)
    return time.perf_counter() - start


def compare(python: str, ops: int, folder: Path) -> None:
    command = [python, __file__, python, "--ops", str(ops), "--as-peer", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the peer failed:\n{done.stderr[-2000:]}")
    theirs = json.loads((folder / "peer.json").read_text())
    rows = [(m, lv, theirs[f"{m} {lv}"], casts(folder / m, lv)) for m in MODELS for lv in LEVELS]
    print_table(("Model", "Level", "Paddle's casts", "ampify's casts"), rows)
    print()
    times = []
    for size in (ops // 4, ops):
        model, peers = folder / str(size), theirs[str(size)]
        rewrite = sorted(rewrite_seconds(model) for _ in range(ROUNDS))[ROUNDS // 2]
        whole = sorted(run(convert(model, "O1")).seconds for _ in range(ROUNDS))[ROUNDS // 2]
        ours = [f"{seconds:.2f} s (1/{peers / seconds:.0f})" for seconds in (rewrite, whole)]
        times.append((f"{size:,}", f"{peers:.1f} s", *ours))
    print_table(("Ops", "Paddle's rewrite", "ampify's rewrite", "Whole command"), times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", metavar="PEER_PYTHON")
    parser.add_argument("--ops", type=int, default=10_000, help="ops in the timed program")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        peer(arguments.as_peer, arguments.ops)
        return
    compile_ampify()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.python, arguments.ops, Path(folder))


if __name__ == "__main__":
    main()
