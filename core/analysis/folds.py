"""Finds the batch norms that amount to a scale and a bias on the convolution before them."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from ..formats.tensors import Array, Record
from ..formats.weights import Weights
from ..ir.dataflow import Groups, readers
from ..ir.dtypes import FP32
from ..ir.model import Op, Program, Value
from ..ir.ports import has_trait

STATISTICS = ("scale", "bias", "mean", "variance")
_PLAIN_PORTS = frozenset({"input", "x", "filter", "output_size"})
# An activation inside the op, or a filter whose quantisation scales the op records.
_BARRING = ("fuse_with_relu", "fuse_relu", "fuse_activation", "enable_int8", "quantization_type")


class Fold(Struct, frozen=True, eq=False):
    """`norm` of `convolution`'s result equals its product with `factors`, plus `shift`."""

    convolution: Op
    # The add between the two, and the op that reads its stored bias: the add, or a reshape.
    biasing: tuple[Op, Op] | None
    norm: Op
    factors: Array
    shift: Array
    # The largest magnitude in the saved mean and in the saved variance, by name.
    peaks: Mapping[str, float]

    @property
    def filter(self) -> Value:
        return self.convolution.inputs["filter"][0]

    def folded(self, record: Record) -> Record:
        """The filter's record, scaled as it is read."""
        factors = self.factors
        if self.convolution.kind.endswith("_transpose"):
            # Its filter is laid out [inputs, outputs of one group, ...].
            groups = factors.reshape(-1, 1, record.shape[1])
            factors = np.repeat(groups, record.shape[0] // len(groups), axis=1)
        return record.scaled(factors.ravel())


def find_folds(program: Program, weights: Weights) -> list[Fold]:
    norms = [op for op in program.walk() if _is_frozen_norm(op)]
    if not norms:
        return []
    finder = _Finder(program, weights)
    return [fold for norm in norms if (fold := finder.fold(norm))]


def _is_frozen_norm(op: Op) -> bool:
    if op.kind != "batch_norm":
        return False
    is_test = op.attrs.get("is_test") and not op.attrs.get("trainable_statistics")
    return bool(is_test or op.attrs.get("use_global_stats"))


def is_channels_last(op: Op) -> bool:
    return op.attrs.get("data_format") in ("NHWC", "NDHWC")


def channel_shape(convolution: Op, channels: int) -> tuple[int, ...]:
    ones = (1,) * (len(convolution.inputs["filter"][0].shape or ()) - 2)
    return (1, *ones, channels) if is_channels_last(convolution) else (1, channels, *ones)


class _Finder:
    def __init__(self, program: Program, weights: Weights) -> None:
        self.records = weights.records
        self.readers, self.groups = readers(program), Groups(program)
        self.blocks = {op: block for block in program.blocks() for op in block.ops}
        writers = (op for op in program.walk() if not (_is_frozen_norm(op) or op.blocks))
        self.written = {value.cell for op in writers for value in op.results()}

    def fold(self, norm: Op) -> Fold | None:
        add = self._source(norm, "x")
        convolution = self._source(add, "x") if add and add.kind == "add" else add
        if not (add and convolution and self._is_foldable(convolution, norm)):
            return None
        shape = self.records[convolution.inputs["filter"][0].name].shape
        channels = shape[0]
        if convolution.kind.endswith("_transpose"):
            channels = shape[1] * (convolution.attrs.get("groups") or 1)
        given = {port: values[0] for port in STATISTICS if (values := norm.inputs.get(port))}
        biasing = None
        if add is not convolution:
            if (reader := self._bias_reader(add, channel_shape(convolution, channels))) is None:
                return None
            biasing, given["before"] = (add, reader), stored_bias(add, reader)
        if not all(self._is_constant(v) and v.size == channels for v in given.values()):
            return None
        held = {port: self.records[v.name].read().ravel() for port, v in given.items()}
        with np.errstate(all="ignore"):
            spread = np.sqrt(held["variance"].astype(np.float64) + norm.attrs.get("epsilon", 1e-5))
            factors = held.get("scale", 1.0) / spread
            shift = held.get("bias", 0.0) + (held.get("before", 0.0) - held["mean"]) * factors
            both = np.array([factors, shift], np.float32)
        if not np.isfinite(both).all():
            return None
        peaks = {given[port].name: float(abs(held[port]).max()) for port in ("mean", "variance")}
        return Fold(convolution, biasing, norm, both[0], both[1], peaks)

    def _source(self, op: Op, port: str) -> Op | None:
        """The op beside this one that makes the operand for it alone."""
        value = op.input(port)
        if value is None or self.groups.is_shared(value) or self.readers[value] != [op]:
            return None
        maker = value.producer
        return maker if maker and self.blocks[maker] is self.blocks[op] else None

    def _is_constant(self, value: Value | None) -> bool:
        record = self.records.get(value.name) if value and value.cell.persistable else None
        return bool(value and record and record.dtype == FP32 and value.cell not in self.written)

    def _is_foldable(self, convolution: Op, norm: Op) -> bool:
        ports = {port for port, values in convolution.inputs.items() if values}
        out, filter = norm.output("out"), convolution.input("filter")
        side_readers = (op for v in norm.results() if v is not out for op in self.readers[v])
        return (
            has_trait(convolution, "convolution")
            and ports <= _PLAIN_PORTS
            and filter is not None
            and self._is_constant(filter)
            and filter.shape == self.records[filter.name].shape
            and len(filter.shape) > 2
            and bool(filter.size)
            and bool(out and norm.input("mean") and norm.input("variance"))
            and is_channels_last(convolution) == is_channels_last(norm)
            and not any(op.attrs.get(a) for op in (convolution, norm) for a in _BARRING)
            and all(map(_is_frozen_norm, side_readers))
        )

    def _bias_reader(self, add: Op, wanted: tuple[int, ...]) -> Op | None:
        """None unless the add's second operand has one number for each channel."""
        bias, axis = add.input("y"), add.attrs.get("axis", -1)
        if bias is None or bias.shape is None:
            return None
        before = len(wanted) - len(bias.shape) if axis < 0 else axis
        if (
            *(1,) * before,
            *bias.shape,
            *(1,) * (len(wanted) - before - len(bias.shape)),
        ) != wanted:
            return None
        if bias.cell.persistable:
            return add
        reshape = self._source(add, "y")
        is_reshape = reshape and reshape.kind in ("reshape", "unsqueeze") and reshape.input("x")
        return reshape if is_reshape else None


def stored_bias(add: Op, reader: Op) -> Value:
    return reader.inputs["y" if reader is add else "x"][0]
