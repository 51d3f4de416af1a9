"""What `--target auto` gains on one thread, beside the best that can be reached by hand.

    python benchmarks/auto.py NAME MODEL FEEDS [NAME MODEL FEEDS ...]

FEEDS is an .npz file, of which the first sample is used. By hand means the float32 model in ONNX
Runtime, exported by ampify and by paddle2onnx, and in OpenVINO, with and without a fixed shape.
With ONEDNN_MAX_CPU_ISA=AVX512_CORE, a CPU with bfloat16 stands in for one without.
"""

import os
import platform
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table

from ampify.core import convert
from ampify.core.execution.deployed import FILE_RUNTIMES, OnnxRuntime, OpenVinoCpu, Predictor
from ampify.core.execution.deployed.exporting import run_paddle2onnx
from ampify.core.execution.deployed.openvino_cpu import load_openvino
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import require_weights
from ampify.core.verification.inference.latency import time_in_turns

SECONDS = 5
FIXED_SHAPE = "OpenVINO, a fixed shape"
BFLOAT16_TARGET = "`--target openvino`"


def cpu_name():
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.processor()


def loaded(model):
    path, program = load_program(model)
    return program, require_weights(program, path)


def by_hand(program, weights, feeds, scratch):
    runners = {
        "ONNX Runtime": OnnxRuntime().load(program, weights),
        "OpenVINO": OpenVinoCpu().load(program, weights),
    }
    if run_paddle2onnx(program, weights, scratch / "theirs.onnx") is None:
        runners["ONNX Runtime, by paddle2onnx"] = OnnxRuntime().open(
            scratch / "theirs.onnx", program
        )
    OpenVinoCpu().export(program, weights, scratch / "any.xml", {})
    model = load_openvino().Core().read_model(scratch / "any.xml")
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    load_openvino().save_model(model, scratch / "fixed.xml", compress_to_fp16=False)
    runners[FIXED_SHAPE] = OpenVinoCpu().open(scratch / "fixed.xml", program)
    return runners


def row(name, model, feeds, scratch):
    program, weights = loaded(model)
    inputs = scratch / "feeds.npz"
    np.savez(inputs, **feeds)
    chosen = convert(model, scratch / "auto", target="auto", inputs=inputs).report["chosen"]
    file = scratch / "auto" / chosen["file"]
    hand = by_hand(program, weights, feeds, scratch)
    predictor = Predictor()
    runners = {"Paddle": predictor.load(program, weights), **hand}
    if file.suffix in FILE_RUNTIMES:
        runners["auto"] = FILE_RUNTIMES[file.suffix]().open(file, program)
    else:
        runners["auto"] = predictor.load(*loaded(file))
    if OpenVinoCpu().has_bfloat16() and "ONEDNN_MAX_CPU_ISA" not in os.environ:
        convert(model, scratch / "low", target="openvino", dtype="bfloat16", inputs=inputs)
        runners[BFLOAT16_TARGET] = OpenVinoCpu().load(*loaded(scratch / "low"))
    timings = time_in_turns([(runner, [feeds]) for runner in runners.values()], SECONDS)
    ms = {title: timing.milliseconds for title, timing in zip(runners, timings, strict=True)}
    print(name, predictor.describe(), ms, file=sys.stderr)
    best = min(hand.keys() - {FIXED_SHAPE}, key=ms.get)
    others = ("Paddle", best, FIXED_SHAPE, BFLOAT16_TARGET)
    speeds = [f"{ms[other] / ms['auto']:.2f}" if other in ms else "-" for other in others]
    return [name, chosen["title"], f"{ms['auto']:.3g} ms", *speeds]


def main(arguments):
    rows = []
    for name, model, file in zip(*[iter(arguments)] * 3, strict=True):
        feeds = {feed: array[:1] for feed, array in np.load(file).items()}
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(row(name, Path(model), feeds, Path(scratch)))
    print(f"{cpu_name()}; the speed of auto's choice against each:")
    print_table(
        [
            "Model",
            "Choice",
            "Time",
            "Paddle Inference",
            "The best by hand",
            FIXED_SHAPE,
            BFLOAT16_TARGET,
        ],
        rows,
    )


if __name__ == "__main__":
    main(sys.argv[1:])
