"""Coverage against tolerance at O2, for models that have an inputs.npz beside them.

python benchmarks/tolerance.py MODEL_FOLDER...
"""

import sys
import time
from pathlib import Path

from ampify.core import CheckError, convert

TOLERANCES = (2e-3, 1e-3, 5e-3, None)


def measure(model: Path, tolerance: float | None) -> str:
    start, inputs = time.perf_counter(), model / "inputs.npz"
    try:
        report = convert(model, dry_run=True, level="O2", inputs=inputs, tolerance=tolerance).report
    except CheckError as failure:
        return failure.cause
    return (
        f"coverage {report['coverage']:.1%}, error {report['data']['error']:.2e}, "
        f"{len(report['casts'])} casts, {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    for tolerance in TOLERANCES:
        for model in map(Path, sys.argv[1:]):
            print(f"{model.name} within {tolerance}: {measure(model, tolerance)}", flush=True)
