"""A norm's result has a known length, so the weights after it bound what follows, for any data.

A norm over `d` values gives `g * x + b`, where the length of `x` is at most `sqrt(d)`. A column `w`
of the next layer then gives at most `sqrt(d) * |g * w| + |w . b|`, and the layer after that at most
the sum of its weights' magnitudes times those bounds. T5's feed-forward layers exceed float16's
range by this bound, and do overflow; BERT's and GPT-2's stay within it.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...formats.tensors import Array
from ...ir.dtypes import FP16, LARGEST
from ...ir.model import Op, Value
from ...ir.ports import category, has_trait
from ..magnitudes import exact, scalar
from ..plan import Reason
from .forward_pass import SUMS, Findings, ForwardPass, kinds
from .layers import Linear, is_layer, linear_of
from .norms import Lengths, Normalised, norm_of

_LIMIT = LARGEST[FP16]
# Each layer makes the bound looser. Past this many it exceeds the limit in any model.
_MOST_LAYERS = 2
_ATTENTIONS = {"flash_attn": "v", "flash_attn_unpadded": "v", "memory_efficient_attention": "value"}
_UNCHANGED = kinds("cast dropout share_data")
# These are no larger than their operand, or rescale it by what is not known here.
_RESETS = kinds("affine_channel batch_norm divide log log10 log1p log2 sync_batch_norm")
_ZERO, _ONE = np.zeros(1), np.ones(1)


class _Bound(NamedTuple):
    """The tensor is `centre + radius * u`. Both have one number, or one for each channel."""

    centre: Array
    radius: Array
    # How many layers lie between the norm and the tensor.
    layers: int
    # Whether the length of `u` over all channels is at most 1, and not just each of its elements.
    is_joint: bool = False

    @property
    def sizes(self) -> Array:
        return np.asarray(abs(self.centre) + abs(self.radius))

    @property
    def peak(self) -> float:
        return float(self.sizes.max())

    def fitted(self, width: int) -> "_Bound":
        """For `width` channels. If reshaping has mixed them up, each is a typical one."""
        if {self.centre.size, self.radius.size} <= {1, width}:
            return self
        typical = self.peak if self.peak > _LIMIT else math.sqrt(np.mean(self.sizes**2))
        return _each(np.array([typical]), self.layers)


def _each(sizes: Array, layers: int) -> _Bound:
    return _Bound(_ZERO, sizes, layers)


class NormBounds:
    """The layers that may overflow by the bound, and the tensors that may be too large."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward
        self._layers: dict[Op, float] = {}
        self._large: set[Value] = set()
        # Most models pass with every weight taken at its peak, and then none is read again.
        if forward.may_overflow and forward.weights and _Walk(forward, is_exact=False).layers:
            walk = _Walk(forward, is_exact=True)
            self._layers, self._large = walk.layers, walk.large

    def findings(self, is_heeded: Callable[[Op], bool]) -> Findings:
        """The heeded layers, and the ops that make or read their large tensors."""
        forward, flow = self._forward, self._forward.flow
        layers = {op: size for op, size in self._layers.items() if is_heeded(op)}
        origins: dict[Value, Op] = {}
        for op in forward.passes if layers else ():
            origin = next((origins[node] for node in flow.sources[op] if node in origins), None)
            if op in layers:
                text = f"the norm and the weights before it allow {layers[op]:.2g}"
                yield op, Reason("norm-bound", f"{text}, too large for {FP16}")
                origin = origin or op
            elif origin:
                yield op, self._follower(origin, "reads what comes of")
            if origin:
                origins.update((node, origin) for node in flow.results[op] if node in self._large)
        operands = ((node, op) for op in layers for node in flow.sources[op])
        for op, layer in forward.back_from(operands, self._large):
            if not is_layer(op):
                yield op, self._follower(layer, "makes the input of")

    def _follower(self, layer: Op, relation: str) -> Reason:
        text = f"it {relation} a {layer.type} whose weights allow {self._layers[layer]:.2g}"
        return Reason("norm-bound", f"{text}, too large for {FP16}", layer)


class _Walk:
    """Bounds each tensor that comes of a norm. Any other is taken to be of order 1."""

    def __init__(self, forward: ForwardPass, is_exact: bool) -> None:
        assert forward.weights is not None
        self.forward, self.weights, self.is_exact = forward, forward.weights, is_exact
        self.bounds: dict[Value, _Bound] = {}
        self.layers: dict[Op, float] = {}
        self.large: set[Value] = set()
        # The results of a softmax, by which a matmul takes a weighted mean.
        self._shares: set[Value] = set()
        self._lengths = Lengths(forward)
        if forward.of_kind(Lengths.may_normalise):
            with np.errstate(all="ignore"):
                for op in forward.passes:
                    self._visit(op)

    def _visit(self, op: Op) -> None:
        flow = self.forward.flow
        sources, results = flow.sources[op], flow.results[op]
        if op.kind == "softmax" or (not is_layer(op) and not self._shares.isdisjoint(sources)):
            self._shares.update(results)
        found: _Bound | None
        if norm := norm_of(op) or self._lengths.normalised_by(op):
            found = self._normalised(norm)
            results = [flow.groups.leader(norm.result)]
        elif self.bounds.keys().isdisjoint(sources) or not (found := self._bound(op)):
            return
        for node, bound in self._parts(op, results, found):
            peak = bound.peak
            if node not in self.bounds or not self.bounds[node].peak > peak:
                self.bounds[node] = bound
            if peak > _LIMIT:
                self.large.add(node)

    def _normalised(self, norm: Normalised) -> _Bound:
        gain = _ONE if norm.gain is None else self._vector(norm.gain)
        shift = _ZERO if norm.shift is None else self._vector(norm.shift)
        radius = np.full(norm.width, norm.length) * (gain if gain.size == norm.width else gain[0])
        return _Bound(shift if shift.size == norm.width else _ZERO, radius, 0, is_joint=True)

    def _parts(self, op: Op, results: list[Value], bound: _Bound) -> Iterator[tuple[Value, _Bound]]:
        """A split of the channels gives each result its own."""
        widths = [(node.shape or (0,))[-1] for node in results]
        if op.kind.startswith("split") and sum(widths) == bound.sizes.size and min(widths) > 0:
            for node, sizes in zip(results, np.split(bound.sizes, np.cumsum(widths)), strict=False):
                yield node, _each(sizes, bound.layers)
        else:
            yield from ((node, bound) for node in results)

    def _bound(self, op: Op) -> _Bound | None:
        forward = self.forward
        data = forward.data(op)
        known = [self.bounds[node] for node in data if node in self.bounds]
        if not known:
            return None
        largest = known[0] if len(known) == 1 else max(known, key=lambda bound: bound.peak)
        layers = max(bound.layers for bound in known)
        if has_trait(op, "saturates"):
            return _each(_ONE * (6 if op.kind == "relu6" else 1), layers)
        if linear := linear_of(op, forward):
            return self._layer(op, linear, largest)
        if values := self._averaged(op):
            bound = self.bounds.get(values[0])
            return _each(bound.sizes, bound.layers) if bound else None
        if len(data) == 1 and (affine := self._affine(op, data[0], largest)):
            return affine
        if op.kind in ("multiply", "swiglu", "square") or scalar(op, "y") == 2:
            return _each(self._product(op, data, largest), max(layers, 1))
        if op.kind in _RESETS:
            return None
        if category(op) == "neutral":
            width = largest.sizes.size
            sizes = np.broadcast_arrays(*(bound.fitted(width).sizes for bound in known))
            # The bounds of a residual stream's terms are too loose to be worth adding up.
            return _each(np.maximum.reduce(sizes), layers)
        return _each(np.array([largest.peak]), layers) if largest.peak > _LIMIT else None

    def _averaged(self, op: Op) -> list[Value]:
        """The values of an attention, of which its result is a weighted mean."""
        if op.kind in _ATTENTIONS:
            return self.forward.nodes(op, _ATTENTIONS[op.kind])
        sources = self.forward.flow.sources[op]
        others = [node for node in sources if node not in self._shares]
        return others if is_layer(op) and len(others) < len(sources) else []

    def _affine(self, op: Op, x: Value, bound: _Bound) -> _Bound | None:
        """For an op that moves `x`, or multiplies it by constants and adds others."""
        if op.kind in _UNCHANGED or has_trait(op, "moves"):
            return bound
        other = next((node for node in self.forward.nodes(op, "x", "y") if node is not x), None)
        factor, shift = _ONE, _ZERO
        if op.kind == "scale":
            factor, shift = _ONE * self.forward.factor(op, x), _ONE * (scalar(op, "bias") or 0)
        elif other is None:
            return None
        elif op.kind in SUMS:
            shift = self._vector(other)
        elif op.kind == "multiply":
            factor = self._vector(other)
        elif op.kind == "divide" and self.forward.nodes(op, "x") == [x]:
            factor = 1 / self._vector(other)
        else:
            return None
        if (width := max(factor.size, shift.size)) > 1:
            bound = bound.fitted(width)
        return bound._replace(centre=bound.centre * factor + shift, radius=bound.radius * factor)

    def _product(self, op: Op, data: list[Value], largest: _Bound) -> Array:
        sizes = largest.sizes
        if len(data) > 1:
            factors = (self.bounds[n].fitted(sizes.size).sizes for n in data if n in self.bounds)
            return np.asarray(math.prod(factors, start=_ONE))
        if op.kind == "swiglu" and sizes.size % 2 == 0:  # its operand holds both halves
            return np.asarray(sizes.reshape(2, -1).prod(axis=0))
        return sizes**2

    def _layer(self, op: Op, linear: Linear, given: _Bound) -> _Bound | None:
        matrix = linear.matrix
        is_mixed_up = given.is_joint and given.radius.size != matrix.inputs
        if given.peak <= _LIMIT and (given.layers >= _MOST_LAYERS or is_mixed_up):
            return None
        bound = given.fitted(matrix.inputs)
        if bound.is_joint:
            squares = self._weighted(linear, bound.radius**2, np.square)
            sizes = np.sqrt(squares * matrix.taps)
            sizes += abs(self._weighted(linear, bound.centre, np.positive))
        else:
            sizes = self._weighted(linear, bound.sizes, np.abs)
        if linear.bias is not None and (bias := self._vector(linear.bias)).size == matrix.outputs:
            sizes = sizes + abs(bias)
        if (peak := max(float(sizes.max()), given.peak)) > _LIMIT:
            self.layers[op] = peak
        return _each(sizes, given.layers + 1)

    def _weighted(self, linear: Linear, by: Array, function: np.ufunc) -> Array:
        matrix = linear.matrix
        if not by.any():
            return _ZERO
        by = np.broadcast_to(by, matrix.inputs)
        if self.is_exact:
            return self.weights.weighted(matrix, by, function)
        peak = self.forward.peaks[matrix.name]
        return np.array([abs(by).sum() * matrix.taps * function(peak)])

    def _vector(self, constant: Value) -> Array:
        """Its value for each channel where that is stored, and else one number for all."""
        if (number := exact(constant)) is not None:
            return _ONE * number
        maker = constant.producer
        if constant.cell.persistable:
            is_vector = constant.size is not None and constant.size in (constant.shape or (1,))
            if constant.name in self.weights and constant.size and is_vector:
                if self.is_exact:
                    return self.weights.vector(constant.name).astype(float)
                return _ONE * self.forward.peaks[constant.name]
        elif maker and (x := maker.input("x")) and x.is_float:
            if maker.kind in ("assign", "cast", "reshape", "unsqueeze"):
                return self._vector(x)
            if maker.kind == "scale":
                factor = self.forward.factor(maker, x)
                return self._vector(x) * factor + (scalar(maker, "bias") or 0)
        return _ONE * self.forward.sizes[constant]
