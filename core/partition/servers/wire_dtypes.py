"""`--target cpu` on a split: every op stays fp32, and only what travels is low."""

from collections.abc import Iterator, Sequence
from typing import cast

from msgspec import structs

from ...amp.policy import Setting, settings
from ...ir.dataflow import readers
from ...ir.dtypes import FP32, LARGEST, SMALLEST_NORMAL
from ...options.convert import CutOptions
from ...passes.counters import counter_readers
from ...passes.pipeline import TrainingProgram
from ..embeddings import lookups_of
from ..placement import Placement, Wire


def with_wires(
    parameters: Sequence[Placement], trainings: Sequence[TrainingProgram], cut: CutOptions
) -> tuple[Placement, ...]:
    first = trainings[0]
    if first.precision.target != "cpu" or not first.precision.lowers:
        return tuple(parameters)
    if cut.heter or cut.party:
        first.warnings.append("--target cpu: what crosses a cut travels in float32")
    if cut.party:  # a party's parameters never travel
        return tuple(parameters)
    exact = dict(found for training in trainings for found in _exact(training))
    read = {name for training in trainings for name in training.main.persistables()}
    low = {p.name for p in parameters if p.dtype == FP32 and p.name in read - exact.keys()}
    first.notes += [
        f"{p.name} travels in float32, since {why}"
        for p in parameters
        if (why := exact.get(p.name))
    ]
    dtype = cast(Wire, first.precision.dtype)
    return tuple(structs.replace(p, wire=dtype) if p.name in low else p for p in parameters)


def _exact(training: TrainingProgram) -> Iterator[tuple[str, str]]:
    """The stored tensors that must not be rounded, each with the reason."""
    program, dtype = training.main, training.precision.dtype
    asked, _ = settings(program, training.precision)
    read_by = readers(program)
    forward = set(program.walk()) - {*training.graph.backward, *training.graph.update}
    for value in (value for value in program.inputs if value.cell.persistable):
        ops = forward.intersection(read_by[value])
        peak = training.peaks.get(value.name, 1.0)
        if any(op.kind == "data_norm" for op in ops):
            yield value.name, "it is one of data_norm's sums"
        elif peak > LARGEST[dtype] or 0 < peak < SMALLEST_NORMAL[dtype]:
            yield value.name, f"its values, up to {peak:.3g}, are outside the range of {dtype}"
        elif any(_is_kept(asked[op]) for op in ops):
            yield value.name, "the options keep an op that reads it"
    for name in counter_readers(program, lookups_of(program)):
        yield name, "it holds counts of shows and clicks"


def _is_kept(setting: Setting) -> bool:
    is_listed = setting.listed == "black" or setting.black_var is not None
    return is_listed or setting.unguarded or setting.level == "O0"
