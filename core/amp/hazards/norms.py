"""Finds the ops whose result has a known length: norms, be they one op or written out."""

import math
from typing import NamedTuple

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..magnitudes import exact, scalar
from .forward_pass import ForwardPass, kinds
from .layers import reduced_length

_NORMS = kinds(
    """fused_bias_dropout_residual_layer_norm fused_bias_residual_layernorm
    fused_embedding_eltwise_layernorm fused_fc_elementwise_layernorm fused_rms_norm_ext
    fused_rms_norm_quant layer_norm rms_norm skip_layernorm"""
)
_GAINS = ("scale", "norm_weight", "ln_scale")
_SHIFTS = ("norm_bias", "ln_bias", "bias1", "bias")
# The power of a vector's length that each gives, and whether it divides by the number of elements.
_REDUCTIONS = {
    "mean": (2, True),
    "var": (2, True),
    "std": (1, True),
    "sum": (2, False),
    "p_norm": (1, False),
    "frobenius_norm": (1, False),
}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
# These keep a length from zero, or leave it as it is.
_GUARDS = kinds("add cast clip fmax maximum")
# A wider norm is over a whole image, and not over the inputs of a layer.
_WIDEST = 2**17
_HUGE = 1e30


class Normalised(NamedTuple):
    """`result` is `gain * x + shift`, where `x` has `width` elements and at most this length."""

    result: Value
    width: int
    length: float
    gain: Value | None = None
    shift: Value | None = None


def norm_of(op: Op) -> Normalised | None:
    """For a norm that is one op."""
    result = op.output("out") or op.output("y") if op.kind in _NORMS else None
    if result is None:
        return None
    gain, shift = (next(filter(None, map(op.input, ports)), None) for ports in (_GAINS, _SHIFTS))
    width = (gain and gain.size) or (result.shape or (0,))[-1]
    return (
        Normalised(result, width, math.sqrt(width), gain, shift) if 0 < width <= _WIDEST else None
    )


class _Length(NamedTuple):
    """`factor` times this power of the length of a vector with `width` elements."""

    factor: float
    power: float
    width: int

    def raised(self, power: float) -> "_Length":
        return _Length(self.factor**power, self.power * power, self.width)

    def times(self, factor: float | None) -> "_Length | None":
        return self._replace(factor=self.factor * abs(factor)) if factor else None


class Lengths:
    """Follows sums and means to their roots, and so finds the tensors that are divided by one."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward
        self._lengths: dict[Value, _Length] = {}

    @staticmethod
    def may_normalise(op: Op) -> bool:
        return op.kind in _NORMS or op.kind in _REDUCTIONS

    def normalised_by(self, op: Op) -> Normalised | None:
        """Must be asked of every op, in order."""
        x, y, result = op.input("x"), op.input("y"), op.output("out")
        if x is None or result is None:
            return None
        if op.kind in _REDUCTIONS and x not in self._lengths:
            power, is_mean = _REDUCTIONS[op.kind]
            if 0 < (width := reduced_length(op) or 0) <= _WIDEST and op.attrs.get("porder", 2) == 2:
                factor = width ** (-power / 2) if is_mean else 1.0
                self._lengths[result] = _Length(factor, power, width)
            return None
        if x not in self._lengths and y not in self._lengths:
            return None
        if y is not None and op.kind in ("multiply", "divide"):
            if op.kind == "multiply" and x in self._lengths:
                x, y = y, x
            if y in self._lengths and x not in self._lengths and not self._is_constant(x):
                length = self._lengths[y].raised(-1 if op.kind == "divide" else 1)
                if length.power != -1:
                    return None
                return Normalised(result, length.width, length.factor, self._gain_in(x))
        if (following := self._after(op, x, y)) and 1 / _HUGE < following.factor < _HUGE:
            self._lengths[result] = following
        return None

    def _after(self, op: Op, x: Value, y: Value | None) -> _Length | None:
        length = self._lengths[x if x in self._lengths or y is None else y]
        if op.kind in _GUARDS or has_trait(op, "moves"):
            return length
        if op.kind in _POWERS or op.kind in ("pow", "elementwise_pow"):
            power = _POWERS.get(op.kind) or scalar(op, "y")
            return length.raised(power) if power and abs(power) <= 2 else None
        if op.kind == "scale":
            return length.times(self._forward.factor(op, x))
        if op.kind == "multiply":
            return length.times(exact(x))
        if op.kind == "divide" and y is not None:
            if x not in self._lengths:
                return length.raised(-1).times(exact(x))
            # Paddle saves a variance as a sum over a count that it computes from the shapes.
            return length.times(1 / (exact(y) or length.width))
        return None

    def _gain_in(self, x: Value) -> Value | None:
        """Some write `gain * x / length`, which multiplies first."""
        maker = x.producer
        if maker is None or maker.kind != "multiply":
            return None
        return next(filter(self._is_constant, maker.operands()), None)

    def _is_constant(self, value: Value) -> bool:
        return self._forward.is_constant(self._forward.flow.groups.leader(value))
