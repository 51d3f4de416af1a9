"""Squares, however they are spelt: float16 holds those of numbers from 0.008 to 256 only."""

from collections.abc import Hashable, Iterator

from ...ir.dtypes import BF16
from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..magnitudes import scalar
from ..plan import Reason
from .forward_pass import LONG, Findings, ForwardPass, kinds
from .layers import einsum_terms, fan_in, is_layer

_SQUARES = kinds("dot frobenius_norm p_norm square squared_l2_norm std var")
# A tensor that is divided by what these make is normalised.
_LENGTHS = kinds("frobenius_norm p_norm rsqrt sqrt std")
# Their result is their operand again, as far as its size goes.
_ALIASES = kinds(
    """abs assign cast dropout expand expand_as flatten leaky_relu relu reshape scale share_data
    squeeze tile transpose unsqueeze view_shape"""
)
# A square's range lasts through these, and through whatever moves or rescales it.
_KEEPS_RANGE = kinds(
    """abs add add_n amax cast clip cumsum fmax max maximum mean mean_all minimum pool2d pool3d
    relu scale subtract sum elementwise_pow pow reciprocal rsqrt sqrt"""
)
_POWERS = ("pow", "elementwise_pow")
_PRODUCTS = ("multiply", "divide")
# Attributes that differ between two ops which compute the same.
_BOOKKEEPING = ("op_", "struct_name", "stop_gradient")
_MOST_FACTORS = 4


def squares(forward: ForwardPass) -> Findings:
    flow, factors = forward.flow, _Factors(forward)
    if not any(map(factors.may_repeat, forward.of_kind(_multiplies))):
        return
    repeating = {op for op in flow.ops if factors.repeats(op)}
    summing, wide = _before_roots(forward, repeating), dict[Value, Op]()
    for op in forward.passes:
        source = next((wide[node] for node in flow.sources[op] if node in wide), None)
        if op in repeating and (not is_layer(op) or op in summing or _sums_squares(op)):
            text = f"it squares a tensor, which takes more range than {forward.dtype} may have"
            if forward.dtype == BF16:
                text = f"it squares a tensor, which doubles the error of {forward.dtype}"
            yield op, Reason("square", text)
            wide.update(dict.fromkeys(flow.results[op], op))
        elif source is not None and (not is_layer(op) or op in summing):
            text = f"it reads the squares that {source.type} makes, before they are scaled back"
            yield op, Reason("square", text, source)
            if op in summing or _keeps_range(op, forward):
                wide.update(dict.fromkeys(flow.results[op], source))


def _sums_squares(op: Op) -> bool:
    """A short product of a matrix with itself is no worse than one with any other."""
    terms, _ = einsum_terms(op)
    is_one_number = any((value.shape or ())[-2:] == (1, 1) for value in op.results())
    return is_one_number or len(set(terms)) < len(terms) or (fan_in(op) or 0) >= LONG


def _keeps_range(op: Op, forward: ForwardPass) -> bool:
    if op.kind in _PRODUCTS:
        return len(forward.data(op)) == 1
    return op.kind in _KEEPS_RANGE or has_trait(op, "moves")


def _before_roots(forward: ForwardPass, repeating: set[Op]) -> set[Op]:
    """The layers and products on the way from a square to a root, a logarithm or a divisor."""
    flow, under, found = forward.flow, set[Value](), set[Op]()
    for op in reversed(forward.passes):
        if has_trait(op, "guarded") and op not in repeating:
            under.update(forward.nodes(op, "y" if op.kind == "divide" else "x"))
        if under.isdisjoint(flow.results[op]):
            continue
        if is_layer(op) or op.kind in _PRODUCTS:
            found.add(op)
        if op not in repeating and (op.kind in _PRODUCTS or _keeps_range(op, forward)):
            under.update(flow.sources[op])
    return found


def _multiplies(op: Op) -> bool:
    return op.kind in _SQUARES or op.kind in _POWERS or op.kind == "multiply" or is_layer(op)


def _is_power(op: Op) -> bool:
    return op.kind in _POWERS and (scalar(op, "y") or 0) > 1


class _Factors:
    """The tensors of which each node is a product. Those that are computed alike are one."""

    def __init__(self, forward: ForwardPass) -> None:
        self.forward = forward
        self._numbers: dict[Hashable, int] = {}
        self._identities: dict[Value, int] = {}
        self._factors: dict[Value, frozenset[int]] = {}
        self._lengths: set[Value] = set()

    def may_repeat(self, op: Op) -> bool:
        """A quick test, which spares most convolutional networks the search."""
        varying = [value for value in self._multiplied(op) if not value.cell.persistable]
        return len(varying) > 1 or op.kind in _SQUARES or _is_power(op)

    def repeats(self, op: Op) -> bool:
        """Takes note of the op's results, and says whether it squares."""
        self._identify(op)
        multiplied = [self._of(value) for value in self._multiplied(op)]
        union = frozenset[int]().union(*multiplied)
        repeats = sum(map(len, multiplied)) > len(union)
        if is_layer(op):
            # Two projections may share a mask, so here nothing less than equality will do.
            repeats = repeats and len(set(multiplied)) < len(multiplied)
        elif self._is_bounded(op) and not repeats:
            self._factors.update(dict.fromkeys(op.results(), frozenset()))
        elif op.kind in _ALIASES or (op.kind in _PRODUCTS and len(union) <= _MOST_FACTORS):
            self._factors.update(dict.fromkeys(op.results(), union))
        follows = _keeps_range(op, self.forward) and not self._lengths.isdisjoint(op.operands())
        if follows or op.kind in _LENGTHS:
            self._lengths.update(op.results())
        is_data = bool(self.forward.data(op))
        return is_data and (repeats or op.kind in _SQUARES or _is_power(op))

    def _is_bounded(self, op: Op) -> bool:
        by_length = len(self.forward.data(op)) > 1 and not self._lengths.isdisjoint(op.operands())
        is_normalised = op.kind in _PRODUCTS and by_length
        return is_normalised or op.kind == "norm" or has_trait(op, "saturates")

    def _multiplied(self, op: Op) -> Iterator[Value]:
        if op.kind == "divide" or op.kind in _ALIASES:
            yield from op.inputs.get("x", ())
        elif op.kind == "multiply" or is_layer(op):
            yield from (v for port in ("x", "y", "vec") for v in op.inputs.get(port, ()))

    def _of(self, value: Value) -> frozenset[int]:
        if not value.is_float or self.forward.is_constant(self.forward.flow.groups.leader(value)):
            return frozenset()
        known = self._factors.get(value)
        return frozenset({self._identity(value)}) if known is None else known

    def _identity(self, value: Value) -> int:
        if value not in self._identities:
            maker = value.producer
            # PIR spells each number out as an op of its own.
            is_literal = maker is not None and maker.kind in ("full", "full_int_array")
            key = _attributes(maker) if maker and is_literal and not maker.inputs else value
            self._identities[value] = self._number(key)
        return self._identities[value]

    def _identify(self, op: Op) -> None:
        if op.inputs and not has_trait(op, "random"):
            operands = tuple((p, *map(self._identity, values)) for p, values in op.inputs.items())
            call = self._number((op.kind, operands, _attributes(op)))
            for position, value in enumerate(op.results()):
                self._identities[value] = self._number((call, position))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _attributes(op: Op) -> str:
    return repr([item for item in op.attrs.items() if not item[0].startswith(_BOOKKEEPING)])
