"""What the cpu and openvino targets gain, in their runtimes, on one thread.

    python benchmarks/runtimes.py DETECTOR

DETECTOR is the folder of a ProgramDesc model with an inputs.npz, such as PaddleOCR's v3 detector.
ResNet-50 is built in both formats, with seeded weights and a seeded image.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table

from ampify.core import convert
from ampify.core.data.feeds import Feeds
from ampify.core.execution.deployed.openvino_cpu import OpenVinoCpu
from ampify.core.execution.deployed.predictor import Predictor
from ampify.core.execution.runtime import Runner, Runtime
from ampify.core.formats.arrays import read_arrays
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import require_weights
from ampify.core.verification.inference.latency import time_in_turns
from ampify.core.verification.inference.measures import error

TOLERANCES = (2e-2, 1e-2)
SECONDS = 4


def resnet50(folder: Path, is_pir: bool) -> Path:
    script = Path(__file__).with_name("models.py")
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(is_pir))}
    command = [sys.executable, script, folder, "resnet50"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return folder / "resnet50"


def load(runtime: Runtime, model: Path) -> Runner:
    path, program = load_program(model)
    return runtime.load(program, require_weights(program, path))


def compared(runners: list[Runner], feeds: Feeds) -> list[list[str]]:
    """Each one's time, its speed against the first, and its error."""
    outputs = [runner.run(feeds)[0] for runner in runners]
    times = [t.milliseconds for t in time_in_turns([(r, [feeds]) for r in runners], SECONDS)]
    return [
        [f"{time:.1f} ms", f"{times[0] / time:.2f}", f"{error(output, outputs[0]):.1e}"]
        for time, output in zip(times, outputs, strict=True)
    ]


def openvino_rows(name: str, model: Path, feeds: Feeds, scratch: Path) -> list[list[str]]:
    runners = {
        "float32": load(OpenVinoCpu(), model),
        "OpenVINO's own bfloat16 switch": load(OpenVinoCpu("bf16"), model),
    }
    inputs = model / "inputs.npz"
    goals = {"ampify": {}}
    for tolerance in TOLERANCES if inputs.exists() else ():
        goals[f"ampify, `--tolerance {tolerance:g}`"] = {"inputs": inputs, "tolerance": tolerance}
    for title, goal in goals.items():
        with tempfile.TemporaryDirectory(dir=scratch) as output:
            report = convert(model, output, target="openvino", dtype="bfloat16", **goal).report
            runners[f"{title}: {report['coverage']:.0%} low"] = load(OpenVinoCpu(), Path(output))
    figures = compared(list(runners.values()), feeds)
    return [[name, title, *row] for title, row in zip(runners, figures, strict=True)]


def cpu_rows(name: str, model: Path, feeds: Feeds, scratch: Path) -> list[list[str]]:
    output = Path(tempfile.mkdtemp(dir=scratch))
    report = convert(model, output, target="cpu").report
    size = report["totals"]["weight_bytes_after"] / report["totals"]["weight_bytes_before"]
    rows = []
    for runtime in [Predictor(), *([OpenVinoCpu()] if report["format"] == "desc" else [])]:
        before, after = compared([load(runtime, model), load(runtime, output)], feeds)
        rows.append([name, runtime.describe(), f"{size:.2f}", before[0], *after])
    return rows


def main(detector: Path) -> None:
    image = {"image": np.random.default_rng(0).normal(size=(1, 3, 224, 224))}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        models = [
            ("ResNet-50", resnet50(scratch / "desc", is_pir=False), image),
            (detector.name, detector, dict(read_arrays(detector / "inputs.npz"))),
        ]
        rows = [row for model in models for row in openvino_rows(*model, scratch)]
        print_table(["Model", "In OpenVINO", "Time", "Speed", "Error"], rows)
        print()
        models.append(("ResNet-50, PIR", resnet50(scratch / "pir", is_pir=True), image))
        rows = [row for model in models for row in cpu_rows(*model, scratch)]
        header = ["Model", "Runtime", "Size", "Original", "`--target cpu`", "Speed", "Error"]
        print_table(header, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
