"""Says which ops must stay in fp32 for the ranges that their tensors were seen to have."""

from collections.abc import Iterator, Mapping

from ...ir.dataflow import Groups, readers
from ...ir.dtypes import LARGEST, SMALLEST_NORMAL
from ...ir.model import Op, Program, Value
from ...ir.ports import CARRIERS, role
from ...options.convert import Region
from .candidates import Conversion, fp32_region
from .probes import Range

# Inputs that were not measured may give values this many times larger, or smaller.
_HEADROOM = 4
# The ports at which a value that rounds to zero gives an infinity.
_POLES = {"divide": "y"} | dict.fromkeys(("log", "log2", "log10", "reciprocal", "rsqrt"), "x")


def range_regions(conversion: Conversion, ranges: Mapping[Value, Range]) -> list[Region]:
    """Keeps the lowered ops that make or read a tensor which would not survive."""
    numbers, regions = conversion.program.numbered(), list[Region]()
    pending = list(_endangered(conversion.program, ranges, conversion.options.dtype))
    # Keeping some ops can tip the planner into lowering others.
    while True:
        low, count = conversion.keeping(regions).plan.low_ops.copy(), len(regions)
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
