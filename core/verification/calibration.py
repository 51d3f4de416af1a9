"""Measures a model on the user's inputs, and says which ops must stay in fp32."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..amp.plan import Context
from ..data.feeds import read_feeds
from ..execution.executor import ExecutorRunner
from ..execution.runtime import Runtime
from ..formats.programs import read_program
from ..ir.dataflow import Groups, readers
from ..ir.dtypes import LARGEST, SMALLEST_NORMAL
from ..ir.model import Op, Program, Value
from ..ir.ports import CARRIERS, role
from ..options import ConvertOptions, Region
from ..progress import Progress
from .blame import Contrast
from .comparison import SavedModel, run_on_file
from .measures import TOLERANCES
from .probes import Observer, Range
from .search import search
from .trials import Conversion, Trials, fp32_region

# Inputs that were not measured may give values this many times larger, or smaller.
_HEADROOM = 4
# The ports at which a value that rounds to zero gives an infinity.
_POLES = {"divide": "y"} | dict.fromkeys(("log", "log2", "log10", "reciprocal", "rsqrt"), "x")


@dataclass(frozen=True)
class Calibration:
    regions: list[Region]
    warnings: list[str]
    # The "data" section of report.json.
    section: dict[str, Any]


def calibrate(
    model: SavedModel,
    options: ConvertOptions,
    context: Context,
    files: list[Path],
    tolerance: float | None,
    progress: Progress,
    runtime: Runtime | None = None,
) -> Calibration:
    """Runs in a child process. `options` are resolved."""
    program = read_program(model.path)
    conversion = Conversion(program, model.weights, options, context, runtime)
    original = ExecutorRunner(program, model.weights)
    observer = Observer(original)
    ranges: dict[Value, Range] = defaultdict(Range)
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(program, Path(folder))
        with progress.task("Measuring ranges", len(files)) as advance:
            for file in files:
                feeds, expected = run_on_file(original, file)
                trials.add(file, expected)
                for value, sight in observer.observe(feeds).items():
                    ranges[value] |= sight.range
                advance()
        regions = _range_regions(conversion, ranges)
        with progress.task("Measuring the error"):
            error = trials.error(conversion.keeping(regions).runner(), tolerance or math.inf)
        if tolerance is not None and error > tolerance:
            found, error = search(conversion.keeping(regions), trials, tolerance, progress)
            regions += found

    converted = ExecutorRunner(conversion.keeping(regions).converted(), model.weights)
    feeds = read_feeds(files[0], program.feeds())
    sights = observer.observe(feeds), Observer(converted).observe(feeds)
    contrast = Contrast(program, converted.program, *sights)
    ops = list(_op_entries(program, ranges, contrast))
    section = {"files": len(files), "tolerance": tolerance, "error": error, "ops": ops}
    limit = TOLERANCES[options.dtype] if tolerance is None else tolerance
    return Calibration(regions, list(_warnings(error, limit, contrast)), section)


def _warnings(error: float, limit: float, contrast: Contrast) -> Iterator[str]:
    if error > limit:
        effect = f"the error is {error:.2g}" if math.isfinite(error) else "an output is broken"
        yield f"on these inputs {effect}; add --tolerance {limit:g} to keep more ops in float32"
    if overflow := contrast.first_overflow():
        yield f"on these inputs {overflow.text}"


def _range_regions(conversion: Conversion, ranges: Mapping[Value, Range]) -> list[Region]:
    """Keeps the lowered ops that make or read a tensor which would not survive."""
    numbers, regions = conversion.program.numbered(), list[Region]()
    pending = list(_endangered(conversion.program, ranges, conversion.options.dtype))
    # Keeping some ops can tip the planner into lowering others.
    while True:
        low, count = conversion.keeping(regions).plan().low_ops, len(regions)
        for ops, reason in pending:
            if hit := ops & low:
                regions.append(fp32_region([numbers[op] for op in hit], reason))
                low -= hit
                ops -= hit
        if len(regions) == count:
            return regions


def _endangered(
    program: Program, ranges: Mapping[Value, Range], dtype: str
) -> Iterator[tuple[set[Op], str]]:
    read_by, groups = readers(program), Groups(program)
    for value, found in ranges.items():
        ops, copies = set[Op](), {value}
        pending = [value]
        while pending:
            for member in groups.members(pending.pop()):
                copies.add(member)
                for op in read_by[member]:
                    if op.kind == "assign" or op.kind in CARRIERS:
                        pending += [v for v in op.results() if v not in copies]
                        copies.update(op.results())
                    ports = (port for port, values in op.inputs.items() if member in values)
                    if any(role(op.kind, port) == "compute" for port in ports):
                        ops.add(op)
        poles = [op for op in ops if op.kind in _POLES and op.input(_POLES[op.kind]) in copies]
        if reason := _danger(value, found, dtype, poles):
            yield ops | ({value.producer} if value.producer else set()), reason


def _danger(value: Value, found: Range, dtype: str, poles: list[Op]) -> str | None:
    seen = f"on the inputs, {value.name}"
    if found.largest * _HEADROOM > LARGEST[dtype]:
        return f"{seen} reaches {found.largest:.3g}, and {dtype} ends at {LARGEST[dtype]:.5g}"
    if found.lowest_peak < SMALLEST_NORMAL[dtype]:
        return f"{seen} stays below {found.lowest_peak:.3g}, where {dtype} loses its digits"
    if poles and found.smallest < SMALLEST_NORMAL[dtype] / _HEADROOM:
        kind = min(op.type for op in poles)
        return f"{seen} falls to {found.smallest:.3g}, which {dtype} may lose before a {kind}"
    return None


def _op_entries(
    program: Program, ranges: Mapping[Value, Range], contrast: Contrast
) -> Iterator[dict[str, Any]]:
    for (op, number), twin in zip(
        program.numbered().items(), contrast.converted.numbered(), strict=True
    ):
        if seen := [ranges[value] for value in op.results() if value in ranges]:
            errors = [e for value in twin.results() if (e := contrast.error(value)) is not None]
            smallest = min(found.smallest for found in seen)
            yield {
                "number": number,
                "largest": _short(max(found.largest for found in seen)),
                "smallest": _short(smallest) if math.isfinite(smallest) else None,
                "error": _short(max(errors)) if errors else None,
            }


def _short(number: float) -> float:
    return float(f"{number:.4g}")
