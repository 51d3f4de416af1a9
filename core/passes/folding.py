"""Folds each batch norm into the convolution before it, in fp32.

The batch norm's place is taken by the op that adds the new bias or, where the convolution had a
bias already, by an identity that runtimes remove. So every op keeps its number.
"""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from ..amp.hazards.statistics import saved_spread
from ..amp.planner import is_converted
from ..amp.policy import settings
from ..analysis.folds import STATISTICS, Fold, channel_shape, is_channels_last, stored_bias
from ..formats.tensors import Array, Record
from ..formats.weights import Weights
from ..formats.weights.streaming import peaks
from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dataflow import readers
from ..ir.dtypes import FP32, LARGEST
from ..ir.model import Cell, Op, Program, Value
from ..options.convert import PrecisionOptions
from ..targets import target_named


def wanted_folds(program: Program, folds: list[Fold], options: PrecisionOptions) -> list[Fold]:
    """Those that the target needs, but for batch norms that the user's lists keep as they are,
    and those whose statistics must stay to keep the layers before them in fp32."""
    is_needed = target_named(options.target).folds_batch_norm(program.format, options.dtype)
    if not (folds and is_needed and options.lowers) or options.no_params or is_converted(program):
        return []
    folds = [f for f in folds if not saved_spread(f.norm, f.peaks).strains(options.dtype)]
    chosen, _ = settings(program, options)
    return [f for f in folds if chosen[f.norm].listed != "black" and not chosen[f.norm].black_var]


def overflowing_peaks(
    folds: list[Fold], weights: Weights, known: Mapping[str, float], dtype: str
) -> dict[str, float]:
    """The filters that would leave `dtype`'s range when a runtime folds them on loading."""
    found: dict[str, float] = {}
    for fold in folds:
        name = fold.filter.name
        if known[name] * float(abs(fold.factors).max()) > LARGEST[dtype]:
            folded = replace(weights, records={name: fold.folded(weights.records[name])})
            if (peak := peaks(folded)[name]) > LARGEST[dtype]:
                found[name] = max(peak, found.get(name, 0.0))
    return found


def apply_folds(program: Program, weights: Weights, folds: list[Fold]) -> Weights:
    """Rewrites `program` in place, and returns its new weights. Nothing large is read."""
    if not folds:
        return weights
    folder = _Folder(program, weights)
    replacements = {fold.norm: folder.fold(fold) for fold in folds}
    # A batch norm that shares its statistics with a folded one may read that one's results.
    stored = {value.cell: value for value in program.inputs}
    gone = {
        value: stored[value.cell]
        for norm in replacements
        for value in norm.results()
        if value.cell in stored
    }
    for block in program.blocks():
        block.ops[:] = [replacements.get(op, op) for op in block.ops]
        for op in block.ops:
            op.replace_operands(lambda value: gone.get(value, value))
    spent = folder.released - {v.cell for op in program.walk() for v in op.operands()}
    program.inputs[:] = [value for value in program.inputs if value.cell not in spent]
    for cell in spent:
        del folder.records[cell.name]
    return replace(weights, records=dict(sorted(folder.records.items())))


class _Folder:
    def __init__(self, program: Program, weights: Weights) -> None:
        self.program, self.builder = program, Builder(program)
        self.originals, self.records = weights.records, dict(weights.records)
        self.readers = readers(program)
        # The stored tensors that have lost a reader.
        self.released: set[Cell] = set()
        # Layers that share a filter and its statistics go on sharing the folded tensors.
        self.made: dict[tuple[str, bytes], Value] = {}

    def fold(self, fold: Fold) -> Op:
        """Returns the op that takes the batch norm's place."""
        self._scale_filter(fold)
        norm, builder = fold.norm, self.builder
        x, out = norm.inputs["x"][0], norm.outputs["out"][0]
        self.released.update(v.cell for port in STATISTICS for v in norm.inputs.get(port, ()))
        builder.scope = norm.scope
        with builder.into([]) as made:
            if fold.biasing:
                add, reader = fold.biasing
                old = stored_bias(add, reader)
                self.released.add(old.cell)
                bias = self._bias(fold, old, old.shape or ())
                reader.replace_operands(lambda value: bias if value is old else value)
                builder.scale(x, out=out)
            else:
                shape, placing = channel_shape(fold.convolution, len(fold.shift)), {}
                if conventions(self.program).broadcasts_from_axis:
                    # Runtimes fuse a convolution with its bias only in this form.
                    axis = len(shape) - 1 if is_channels_last(norm) else 1
                    shape, placing = fold.shift.shape, {"axis": axis}
                bias = self._bias(fold, norm.input("bias") or norm.inputs["mean"][0], shape)
                builder.call("add", out, x=x, y=bias, **placing)
        return made[0]

    def _scale_filter(self, fold: Fold) -> None:
        old = fold.filter
        record = fold.folded(self.originals[old.name])
        if len(self.readers[old]) == 1:
            self.records[old.name] = record
        else:
            self.released.add(old.cell)
            fold.convolution.inputs["filter"] = [self._store(old, fold.factors, record)]

    def _bias(self, fold: Fold, old: Value, shape: tuple[int, ...]) -> Value:
        record = self.originals[old.name].holding(fold.shift.reshape(shape))
        return self._store(old, fold.shift, record)

    def _store(self, old: Value, numbers: Array, record: Record) -> Value:
        key = (old.name, repr(record.shape).encode() + numbers.tobytes())
        if key not in self.made:
            new = self.builder.input(f"{old.name}.folded", FP32, record.shape, persistable=True)
            new.cell.is_parameter = old.cell.is_parameter
            self.records[new.name], self.made[key] = structs.replace(record, name=new.name), new
        return self.made[key]
