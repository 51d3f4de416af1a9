"""Finds the op at which a converted program first goes wrong, and says what happens there."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np

from ...formats.programs import source_line
from ...ir.conventions import conventions
from ...ir.dataflow import links, upstream
from ...ir.dtypes import LARGEST, LOW, SMALLEST_NORMAL
from ...ir.model import Op, Program, Value
from ...ir.ports import has_trait
from ...report.verdict import CulpritEntry
from .measures import error
from .probes import Range, Sight

# An error has died out where it falls to this share of the limit.
_FADED = 0.1


def pair_ops(original: Program, converted: Program) -> dict[Op, Op]:
    """Each converted op's original. Other converters add unmarked casts, and reorder ops."""
    old, new = list(original.numbered()), list(converted.numbered())
    if len(old) == len(new) and all(
        a.kind == b.kind or _is_folded(a, b) for a, b in zip(old, new, strict=True)
    ):
        return dict(zip(new, old, strict=True))

    def key(op: Op) -> tuple[str, ...]:
        return (op.kind, *sorted(value.name for value in op.results()))

    counts = Counter(map(key, old) if conventions(original).declares_variables else ())
    named = {key(op): op for op in old if counts[key(op)] == 1}
    pairs = {op: named[key(op)] for op in new if key(op) in named}
    taken = {*pairs, *pairs.values()}
    old, new = ([op for op in ops if op not in taken and op.kind != "cast"] for ops in (old, new))
    matcher = SequenceMatcher(None, [op.kind for op in new], [op.kind for op in old])
    for first, second, size in matcher.get_matching_blocks():
        pairs.update(zip(new[first : first + size], old[second : second + size], strict=True))
    return pairs


def _is_folded(original: Op, converted: Op) -> bool:
    return original.kind == "batch_norm" and converted.kind in ("add", "scale")


def _is_scaled_early(value: Value) -> bool:
    return value.producer is not None and value.producer.added and value.producer.kind == "scale"


def _rescaled(pairs: Mapping[Op, Op]) -> set[Value]:
    """What lies between a convolution and the place of the batch norm that was folded into it."""
    starts = [v for op, old in pairs.items() if _is_folded(old, op) for v in op.operands()]
    between = upstream(starts, lambda op: not has_trait(op, "convolution"))
    # So is what lies between an attention's queries and the place of the factor that moved there.
    starts += [v for op in pairs if any(map(_is_scaled_early, op.operands())) for v in op.results()]
    return {*starts, *(value for op in between for value in op.operands())}


class Contrast:
    """One run of both programs. Its methods take values of the converted one."""

    def __init__(
        self,
        original: Program,
        converted: Program,
        expected: Mapping[Value, Sight],
        got: Mapping[Value, Sight],
    ) -> None:
        self.converted, self.got = converted, got
        self._pairs, self._numbers = pair_ops(original, converted), original.numbered()
        self._twins = dict(zip(converted.feeds(), original.feeds(), strict=False))
        for op in converted.walk():
            if op in self._pairs:
                for port, values in op.outputs.items():
                    twins = self._pairs[op].outputs.get(port, ())
                    self._twins.update(zip(values, twins, strict=False))
            elif op.kind == "cast" and (source := op.input("x")) in self._twins:
                self._twins.update(dict.fromkeys(op.results(), self._twins[source]))
        self.expected = {v: expected[t] for v, t in self._twins.items() if t in expected}
        for value in _rescaled(self._pairs):
            self.expected.pop(value, None)

    def error(self, value: Value, turns: slice = slice(None)) -> float | None:
        """Estimated from a sample of the elements."""
        if value not in self.got or value not in self.expected:
            return None
        got, expected = self.got[value].samples, self.expected[value].samples
        both = min(len(got), len(expected))
        return error(got[:both][turns], expected[:both][turns])

    def culprit(self, errors: Sequence[float], tolerance: float) -> CulpritEntry | None:
        """What makes the outputs with these errors miss the tolerance."""
        outputs = zip(self.converted.fetches(), errors, strict=True)
        failed = {value: found for (_, value), found in outputs if found > tolerance}
        broken = [value for value, found in failed.items() if math.isinf(found)]
        overflow = self.first_overflow(broken) if broken else None
        return overflow or self._first_divergence(failed, tolerance)

    def first_overflow(self, outputs: Iterable[Value] | None = None) -> CulpritEntry | None:
        """Where the new NaN or infinity in `outputs` arose, or else the first in the program."""
        turns = {v: turn for v in self.got if (turn := self._overflow_turn(v)) is not None}

        def carries(op: Op) -> bool:
            seen = [value for value in op.results() if value in self.got]
            return not seen or any(value in turns for value in seen)

        if outputs is not None:
            reaching = self._reaching(outputs, carries) | {None}
            turns = {value: turn for value, turn in turns.items() if value.producer in reaching}
        value = self._earliest(turns)
        return self._culprit(value, self._overflow_text(value)) if value else None

    def _first_divergence(self, outputs: Iterable[Value], tolerance: float) -> CulpritEntry | None:
        """The first op, of those that `outputs` come from, whose error passes the tolerance."""
        reaching = self._reaching(outputs, lambda op: True) & self._pairs.keys()
        errors = {v: e for v in self.got if v.producer in reaching and (e := self.error(v))}
        # An overflow that leaves no trace in the results of its readers is harmless.
        errors = {v: e for v, e in errors.items() if self._overflow_turn(v) is None}
        if max(errors.values(), default=0) <= tolerance and (choice := self._choice(outputs)):
            return self._culprit(choice, "turns errors within the tolerance into other integers")
        if not errors:
            return None
        limit = min(tolerance, max(errors.values()) / 2)
        # An error that dies out on its way, as that of an unused channel does, is not the cause.
        carrying = self._reaching(outputs, lambda op: self._carries(op, limit * _FADED))
        turns = {
            value: self._turn_past(value, limit)
            for value, found in errors.items()
            if found > limit and value.producer in carrying
        }
        value = self._earliest(turns) or max(errors, key=errors.__getitem__)
        operands = value.producer.operands() if value.producer else []
        if overflow := self.first_overflow(operands):
            return overflow
        is_sized_alike = math.isfinite(errors[value])
        how = f"with an error of {errors[value]:.2g}" if is_sized_alike else "entirely"
        return self._culprit(value, f"is where the programs part ways, {how}")

    def _carries(self, op: Op, least: float) -> bool:
        """Whether a result of the op has that much error, or none could be measured."""
        errors = [found for value in op.results() if (found := self.error(value)) is not None]
        return not errors or max(errors) > least

    def _choice(self, outputs: Iterable[Value]) -> Value | None:
        """Where an integer output comes from floats, as from an argmax."""
        pending = [value for value in outputs if not value.is_float]
        seen = set(pending)
        while pending:
            op = (value := pending.pop()).producer
            operands = op.operands() if op and not op.kind.startswith("shape") else []
            if any(operand in self.got and self.error(operand) for operand in operands):
                return value
            pending += [v for v in operands if not (v.is_float or v in seen)]
            seen.update(operands)
        return None

    def _reaching(self, outputs: Iterable[Value], through: Callable[[Op], bool]) -> set[Op | None]:
        """The ops that `outputs` come from, by way of loops, branches and tensor arrays too."""
        linked: dict[Value, list[list[Value]]] = {}
        for _, values in links(self.converted):
            for value in values:
                linked.setdefault(value, []).append(values)
        pending, found = list(outputs), set[Op | None]()
        while pending:
            op = (value := pending.pop()).producer
            pending += [other for values in linked.pop(value, ()) for other in values]
            if op is not None and op not in found and through(op):
                found.add(op)
                pending += op.operands()
        return found

    def _turn_past(self, value: Value, limit: float) -> int:
        turns = range(len(self.got[value].samples))
        return next((n for n in turns if (self.error(value, slice(n, n + 1)) or 0) > limit), 0)

    def _overflow_turn(self, value: Value) -> int | None:
        got, expected = self.got[value], self.expected.get(value)
        is_new = np.zeros_like(got.has_nan)
        if expected is None or not expected.has_nan.any():
            is_new |= got.has_nan
        if expected is None or not expected.has_infinity.any():
            is_new |= got.has_infinity
        return int(is_new.argmax()) if is_new.any() else None

    def _earliest(self, turns: Mapping[Value, int]) -> Value | None:
        """A loop's first turn comes whole before its second."""
        places: dict[Op | None, tuple[int, int]] = {None: (-1, 0)}
        for outer, op in enumerate(self.converted.body.ops):
            inside = [inner for block in op.blocks for inner in block.walk()]
            places.update({each: (outer, n) for n, each in enumerate([*inside, op])})

        def moment(value: Value) -> tuple[int, int, int]:
            outer, inner = places[value.producer]
            return outer, turns[value], inner

        return min(turns, key=moment, default=None)

    def _overflow_text(self, value: Value) -> str:
        expected = self.expected.get(value)
        if expected and expected.range.largest > (limit := LARGEST.get(str(value.dtype), math.inf)):
            return f"overflows {value.dtype}, which ends at {limit:.5g}"
        text = f"gives the first {'NaN' if self.got[value].has_nan.any() else 'infinity'}"
        for operand in value.producer.operands() if value.producer else ():
            smallest = self.expected[operand].range.smallest if operand in self.expected else 1
            if operand.dtype in LOW and smallest < SMALLEST_NORMAL[operand.dtype] / 2**10:
                twin = self._twins[operand]
                maker = f" from {self._mention(twin.producer)}" if twin.producer else ""
                return f"{text}: {smallest:.3g}{maker} vanishes in {operand.dtype}"
        return text

    def _mention(self, op: Op) -> str:
        return f"op {self._numbers[op]} ({op.type})" if op in self._numbers else f"a {op.type}"

    def _culprit(self, value: Value, what: str) -> CulpritEntry:
        twin = self._twins.get(value, value)
        op = twin.producer
        subject = self._mention(op) if op and op.kind != "feed" else f"the feed {twin.name}"
        if value.producer and value.producer not in self._pairs and twin is not value:
            ops = (op for op in self.converted.walk() if op in self._pairs)
            reader = next((self._pairs[op] for op in ops if value in op.operands()), None)
            subject += f", when cast for {self._mention(reader)}," if reader else ", when cast,"
            op = op if op and op.kind != "feed" else reader
        found = self.expected[value].range if value in self.expected else None
        line = source_line(op) if op else None
        text = f"{subject} {what}{_range_text(twin, found)}" + (f". From {line}" if line else "")
        return {
            "number": self._numbers.get(op) if op else None,
            "type": op.type if op else "feed",
            "tensor": twin.name,
            "largest": found.largest if found else None,
            "smallest": found.smallest if found and found.largest else None,
            "source": line,
            "text": text,
        }


def _range_text(value: Value, found: Range | None) -> str:
    if found is None:
        return ""
    sizes = f"magnitudes from {found.smallest:.3g} to {found.largest:.3g}"
    return f". In the original, {value.name} has {sizes if found.largest else 'only zeros'}"
