"""Finds the huge constants that do nothing but mask a softmax.

Each tensor is followed as the few numbers that it can hold, now and with every huge constant
clamped. A constant is a mask if all that comes of it ends in a softmax, where each number is either
unchanged or so far below the others that its share is zero both ways.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import Struct

from ..formats.tensors import Record
from ..ir.dataflow import Groups, readers
from ..ir.dtypes import FP32, LARGEST
from ..ir.model import Op, Program, Value
from ..ir.ports import FILLS, has_trait, listed_numbers, role
from .mask_contents import MASKED, SCORES, SWITCH, ZERO, Content, Site, combined, union

# The port on which each op adds a mask to its scores. A softmax takes the two already added.
_MASK_PORTS = {
    "flash_attn": "attn_mask",
    "fused_attention": "src_mask",
    "fused_multi_transformer": "src_mask",
    "fused_softmax_mask": "mask",
    "memory_efficient_attention": "bias",
    "multihead_matmul": "bias_qk",
    "softmax": "x",
}
_SWITCHES = frozenset({"eye", "one_hot", "sequence_mask"})
_MOVED_PORTS = ("x", "input", "inputs", "value", "values")
_OTHER_MOVED_PORTS: dict[str, tuple[str, ...]] = {"embedding": ("weight",), "where": ("x", "y")}
_ADDS_ZEROS = frozenset({"diag", "diag_embed", "embedding", "tril", "tril_triu", "triu", "unfold"})
_MOST_NUMBERS = 64


class Clamp(Struct, frozen=True):
    """Finite numbers beyond `limit` become `size`, with their sign."""

    dtype: str
    limit: float
    size: float

    def __call__(self, number: float) -> float:
        return math.copysign(self.size, number) if self.limit < abs(number) < math.inf else number


def find_masks(
    program: Program, records: Mapping[str, Record], peaks: Mapping[str, float], clamp: Clamp
) -> list[Site]:
    """In program order. A stored tensor that is not among `records` counts as arbitrary data."""
    masks = _proved(program, records, peaks, clamp).masks
    return [site for site in (*program.inputs, *program.walk()) if site in masks]


def masked_ops(
    program: Program, records: Mapping[str, Record], peaks: Mapping[str, float], clamp: Clamp
) -> set[Op]:
    """The softmaxes and fused attentions that those masks reach."""
    return _proved(program, records, peaks, clamp).masked


def _proved(
    program: Program, records: Mapping[str, Record], peaks: Mapping[str, float], clamp: Clamp
) -> "_Proof":
    refused: set[Site] = set()
    while True:
        proof = _Proof(program, records, peaks, clamp, frozenset(refused))
        if not proof.refuted:
            return proof
        # With these left as they are, what they meet must be proved again.
        refused |= proof.refuted


class _Proof:
    def __init__(
        self,
        program: Program,
        records: Mapping[str, Record],
        peaks: Mapping[str, float],
        clamp: Clamp,
        refused: frozenset[Site],
    ) -> None:
        self.records, self.peaks, self.clamp, self.refused = records, peaks, clamp, refused
        self.readers, self.groups = readers(program), Groups(program)
        self.blocks = {op: block for block in program.blocks() for op in block.ops}
        self.feeds = set(program.feeds())
        self.contents: dict[Value, Content] = {}
        self.masks: set[Site] = set()
        self.masked: set[Op] = set()
        self.refuted: set[Site] = set()
        for op in program.walk():
            if not op.blocks and op.kind != "feed":
                self._visit(op)

    def _visit(self, op: Op) -> None:
        read = [
            (port, content)
            for port, values in op.inputs.items()
            if op.kind == "cast" or role(op.kind, port) != "any" or op.kind == "yield"
            for content in map(self._content, values)
        ]
        for port, content in read if op.kind in _MASK_PORTS else ():
            is_mask = port == _MASK_PORTS[op.kind] and _masks(content, op)
            (self.masks if is_mask else self.refuted).update(content.sites)
            if content.sites:
                self.masked.add(op)
        found = None if op.kind in _MASK_PORTS else self._result(op)
        if found is not None and not self._is_held(found):
            self.refuted |= found.sites
            found = None
        if op.kind not in _MASK_PORTS:
            met = {site for _, content in read for site in content.sites}
            self.refuted |= met - (found.sites if found else set())
        for port, values in op.outputs.items():
            for value in values if found and port != "xshape" else ():
                self._hold(value, found or SCORES)

    def _hold(self, value: Value, content: Content) -> None:
        if (
            self._is_plain(value)
            and self.readers[value]
            and not (content.sites and not value.is_float)
        ):
            self.contents[value] = content
        else:
            self.refuted |= content.sites

    def _is_plain(self, value: Value) -> bool:
        """Whether its readers see this value, and not one from another turn, branch or write."""
        members = self.groups.members(value)
        if len(members) == 1:
            return value.form == "dense" and not (value.producer and value.cell.persistable)
        makers = [v.producer for v in members if v.producer and not v.producer.blocks]
        in_one_block = len(makers) == len(members) and len({self.blocks[op] for op in makers}) == 1
        overwriting = [op for op in self.readers[value] if op in makers]
        return (
            in_one_block
            and all(v.cell is value.cell for v in members)
            and (not overwriting or self.readers[value][-1] is overwriting[0])
        )

    def _is_held(self, content: Content) -> bool:
        changed = (new for old, new in content.pairs if old != new)
        in_range = all(abs(new) <= LARGEST[self.clamp.dtype] / 2 for new in changed)
        return in_range and len(content.pairs) <= _MOST_NUMBERS

    def _content(self, value: Value) -> Content:
        if value.dtype == "bool":
            return SWITCH
        if value not in self.contents:
            self.contents[value] = self._given(value) if self._is_plain(value) else SCORES
        return self.contents[value]

    def _given(self, value: Value) -> Content:
        if value in self.feeds:
            # Nothing proves that a feed holds 0 and 1. One that no layer takes is taken to.
            layers = (op for op in self.readers[value] if has_trait(op, "contraction"))
            is_data = any(v is not value for op in layers for v in op.operands())
            return SCORES if is_data else SWITCH
        record, peak = self.records.get(value.name), self.peaks.get(value.name, 0.0)
        if record is None or not value.cell.persistable or value.producer is not None:
            return SCORES
        is_huge = self.clamp(peak) != peak
        if not (is_huge or peak == 1 or record.size == 1 or record.dtype != FP32):
            return SCORES
        numbers = np.unique(record.read()).astype(np.float64)
        huge = numbers[abs(numbers) > self.clamp.limit]
        if len(numbers) <= _MOST_NUMBERS // 4 or len(huge) == len(numbers):
            return self._literal(value, numbers[: _MOST_NUMBERS + 1].tolist())
        # A learned bias, with the mask written into it.
        return (
            union([SCORES, self._literal(value, [huge.min(), huge.max()])]) if len(huge) else SCORES
        )

    def _literal(self, site: Site, numbers: Iterable[float]) -> Content:
        clamp = float if site in self.refused else self.clamp
        pairs = frozenset((float(number), clamp(number)) for number in numbers)
        return Content(pairs, sites=frozenset(site for old, new in pairs if abs(old) > abs(new)))

    def _number(self, op: Op, name: str, default: float) -> Content:
        """An attribute, or the operand that stands for it."""
        if operand := op.input(name):
            return self._content(operand)
        given = op.attrs.get(name, default)
        return self._literal(op, [given]) if isinstance(given, int | float) else SCORES

    def _result(self, op: Op) -> Content | None:
        x, y = (self._content(v) if (v := op.input(port)) else None for port in ("x", "y"))
        if op.kind in FILLS:
            return self._number(op, "value", 0.0)
        if op.kind == "assign_value":
            return self._literal(op, listed_numbers(op)) if listed_numbers(op) else None
        if op.kind in _SWITCHES:
            return SWITCH
        if has_trait(op, "moves"):
            return self._moved(op)
        if x is None:
            return None
        if op.kind in ("cast", "share_data"):
            return x
        if op.kind == "scale":
            factor, bias = self._number(op, "scale", 1.0), self._number(op, "bias", 0.0)
            if op.attrs.get("bias_after_scale", True):
                return combined("add", combined("multiply", x, factor), bias)
            return combined("multiply", combined("add", x, bias), factor)
        if op.kind == "clip":
            return self._clipped(op, x)
        return combined("multiply" if _is_outer_product(op) else op.kind, x, y)

    def _moved(self, op: Op) -> Content:
        ports = _OTHER_MOVED_PORTS.get(op.kind, _MOVED_PORTS)
        parts = [self._content(value) for port in ports for value in op.inputs.get(port, ())]
        if op.kind in _ADDS_ZEROS:
            parts.append(ZERO)
        elif op.kind.startswith("pad"):
            parts.append(self._number(op, "pad_value", 0.0))
        elif op.kind == "set_value" and not op.input("values"):
            parts.append(self._literal(op, listed_numbers(op)) if listed_numbers(op) else SCORES)
        return union(parts)

    def _clipped(self, op: Op, x: Content) -> Content | None:
        """Only where it keeps a sum of switches within 0 and 1."""
        bounds = [self._number(op, "min", -math.inf), self._number(op, "max", math.inf)]
        low, high = (
            Content(frozenset((old, old) for old, _ in b.pairs), b.has_scores) for b in bounds
        )
        return None if x.sites else combined("minimum", combined("maximum", x, low), high)


def _is_outer_product(op: Op) -> bool:
    """As when `matmul(mask, mask, transpose_y=True)` makes a square mask of a column."""
    x = op.input("x")
    is_plain = op.attrs.get("alpha", 1) == 1 and not op.attrs.get("transpose_x")
    return (
        op.kind in ("matmul", "legacy_matmul", "bmm")
        and is_plain
        and bool(x and (x.shape or ())[-1:] == (1,))
    )


def _masks(content: Content, softmax: Op) -> bool:
    is_masked = all(old == new or max(old, new) <= MASKED for old, new in content.pairs)
    has_open = any(old == new > MASKED for old, new in content.pairs)
    return is_masked and has_open and (content.has_scores or softmax.kind != "softmax")
