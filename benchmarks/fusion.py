"""Coverage, and what is left after Paddle Inference's default GPU passes. No GPU is needed.

    python benchmarks/fusion.py MODEL [MODEL ...]

Use Paddle 3.3.1 for PIR, and paddlepaddle-gpu 2.6.2 for ProgramDesc.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from ampify import core
from ampify.core.execution.gpu_passes import apply_gpu_passes
from ampify.core.formats.folders import load_program
from ampify.core.formats.programs import parse_program
from ampify.core.formats.weights import require_weights
from ampify.core.targets.check import type_faults


def after_passes(model: Path) -> str:
    path, program = load_program(model)
    result = apply_gpu_passes(path, require_weights(program, path))
    if result.program is None:
        return str(result.failure)
    optimised = parse_program(result.program)
    kinds = [op.kind for op in optimised.walk()]
    attentions, faults = kinds.count("multihead_matmul"), len(type_faults(optimised))
    return f"{len(kinds)} ops, {attentions} fused attentions, {faults} type faults"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    for model in parser.parse_args().models:
        print(f"{model}: {after_passes(model)}", flush=True)
        for dtype, level in product(("float16", "bfloat16"), ("O1", "O2")):
            with tempfile.TemporaryDirectory() as folder:
                coverage = core.convert(model, folder, dtype=dtype, level=level).report["coverage"]
                outcome = after_passes(Path(folder))
            print(f"  {dtype} {level}: coverage {coverage:.1%}, {outcome}", flush=True)


if __name__ == "__main__":
    main()
