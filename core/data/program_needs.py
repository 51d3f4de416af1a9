"""What a program asks of its data, beyond the shapes of its feeds."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.scoring import find_scorings, forward_ops, label_feeds
from ..formats.tensors import Array
from ..ir.dataflow import readers
from ..ir.model import Op, Program, Value
from ..partition.split import Split

# Ops whose result holds the values of their operand `x`, all or some.
_KEEP_VALUES = ("cast", "reshape", "squeeze", "unsqueeze", "flatten", "assign", "concat", "stack")
_KEEP_SOME_VALUES = ("slice", "strided_slice", "split", "split_with_num", "unbind", "unstack")
_TAKE_PROBABILITIES = ("log_loss", "bce_loss", "sigmoid_cross_entropy_with_logits", "hinge_loss")
_TAKE_CLASSES = ("cross_entropy_with_softmax", "cross_entropy", "cross_entropy2", "nll_loss")
_BATCH_NORMS = ("batch_norm", "sync_batch_norm")


@dataclass(frozen=True)
class Label:
    """The values that a label's loss can take."""

    least: float = -math.inf
    most: float = math.inf
    # The loss leaves out a sample that has this label.
    ignored: int | None = None

    def takes(self, values: Array) -> Array:
        valid: Array = (self.least <= values) & (values <= self.most)
        return valid if self.ignored is None else valid | (values == self.ignored)

    def problem(self) -> str:
        end = f"to {self.most:,.0f}" if self.most < math.inf else "up"
        return f"and its loss takes labels from {self.least:g} {end}"


# By the op that makes the probabilities. Those of a softmax may be weighted by counts.
_WRITTEN_OUT = {"sigmoid": Label(0, 1), "softmax": Label(0)}


def needed_feeds(program: Program) -> list[Value]:
    """The feeds that some op reads."""
    read = {value for op in program.walk() for value in op.operands()}
    return [value for value in program.feeds() if value in read]


def id_limits(program: Program, hashed: Container[str] = ()) -> dict[str, int]:
    """The height of the smallest table in which each feed is looked up. Hash tables have none."""
    limits: dict[str, int] = {}
    for op in program.walk():
        ids, table = op.input("x"), op.input("weight")
        if op.kind != "embedding" or not (ids and table) or table.name in hashed:
            continue
        if table.shape and table.shape[0] > 0:
            limits[ids.name] = min(table.shape[0], limits.get(ids.name, table.shape[0]))
    return limits


class _Lookup(NamedTuple):
    # The names of the tensors that its ids come from.
    sources: Iterable[str]
    padding: int | None
    # Of its table, where that is known.
    height: float


def padding_ids(program: Program) -> dict[str, int]:
    """For each feed whose lookups declare one, the id that stands for nothing."""
    return _agreed_paddings(_lookups_in(program))


def split_padding_ids(split: Split) -> dict[str, int]:
    """A split's trainer looks up places among a batch's rows, so the plan has its padding ids."""
    heights = {
        p.name: math.inf if p.hashing else p.shape[0] for p in split.plan.parameters if p.shape
    }
    lookups = [lookup for main in split.mains() for lookup in _lookups_in(main)]
    for number, task in enumerate(split.plan.tasks):
        computing = split.ids_program(number)
        computed = dict(computing.fetches()) if computing else {}
        for own in task.lookups:
            sources = sources_of(computed[own.ids]) if own.ids in computed else [own.ids]
            lookups.append(_Lookup(sources, own.padding, heights.get(own.table, math.inf)))
    return _agreed_paddings(lookups)


def _lookups_in(program: Program) -> Iterator[_Lookup]:
    for op in program.walk():
        ids, table = op.input("x"), op.input("weight")
        if op.kind == "embedding" and ids and table:
            padding = op.attrs.get("padding_idx", -1)
            height = table.shape[0] if table.shape and table.shape[0] > 0 else math.inf
            yield _Lookup(sources_of(ids), padding if padding >= 0 else None, height)


def _agreed_paddings(lookups: Iterable[_Lookup]) -> dict[str, int]:
    """The padding id of a feed that serves several tables must be one, and lie in them all."""
    by_source: dict[str, list[_Lookup]] = {}
    for lookup in lookups:
        for name in lookup.sources:
            by_source.setdefault(name, []).append(lookup)
    found = {}
    for name, own in by_source.items():
        declared = {lookup.padding for lookup in own if lookup.padding is not None}
        heights = [lookup.height for lookup in own if lookup.padding is None]
        if len(declared) == 1 and max(declared) < min(heights, default=math.inf):
            found[name] = max(declared)
    return found


def sources_of(ids: Value) -> Iterator[str]:
    """Its name, and those of the tensors whose values it holds unchanged."""
    yield ids.name
    if (op := ids.producer) and op.kind in (
        *_KEEP_VALUES,
        *_KEEP_SOME_VALUES,
        "lod_reset",
        "transpose",
    ):
        for operand in (*op.inputs.get("x", ()), *op.inputs.get("input", ())):
            yield from sources_of(operand)


def normalises_batch(program: Program) -> bool:
    """Whether a batch norm sees only one value of each sample in each channel."""
    for op in forward_ops(program):
        is_frozen = op.attrs.get("is_test") or op.attrs.get("use_global_stats")
        if op.kind in _BATCH_NORMS and not is_frozen and (x := op.input("x")):
            sizes = (x.shape or ())[1:]
            if sum(size != 1 for size in sizes) <= 1:
                return True
    return False


def labels_of(program: Program) -> dict[str, Label]:
    """Every feed that is a label, by its name."""
    read_by = readers(program)
    # A cross-entropy that is written out multiplies the label, and has no op to say what it takes.
    as_factor = {
        scoring.label: _WRITTEN_OUT.get(op.kind)
        for scoring in find_scorings(program)
        if (op := scoring.score.producer)
    }
    labels = {feed.name: Label() for feed in label_feeds(program)}
    for feed in program.feeds():
        if label := _label_of(feed, read_by, as_factor.get(feed)):
            labels[feed.name] = label
    return labels


def _label_of(
    value: Value, read_by: Mapping[Value, Sequence[Op]], as_factor: Label | None
) -> Label | None:
    """What the strictest loss that is given this value can take."""
    whole, parts = [], []
    for op in read_by[value]:
        if op.kind == "label_smooth" or (
            op.kind in _KEEP_VALUES and value in op.inputs.get("x", ())
        ):
            whole.append(_label_of(op.results()[0], read_by, as_factor))
        elif op.kind in _KEEP_SOME_VALUES:
            parts += [(part, _label_of(part, read_by, as_factor)) for part in op.results()]
        elif op.kind == "multiply":
            whole.append(as_factor)
        elif op.input("label") is value:
            whole.append(_taken_by(op))
    # Of several tasks in one feed, a single one that takes any number leaves the feed free.
    bounded = [(part, label) for part, label in parts if label]
    if bounded and sum(_width(part) for part, _ in bounded) >= _width(value):
        whole.append(max((label for _, label in bounded), key=lambda label: label.most))
    return min(filter(None, whole), key=lambda label: label.most, default=None)


def _width(value: Value) -> int:
    return abs(math.prod((value.shape or ())[1:]))


def _taken_by(loss: Op) -> Label | None:
    ignored = loss.attrs.get("ignore_index")
    if loss.kind in _TAKE_PROBABILITIES or loss.attrs.get("soft_label"):
        return Label(0, 1, ignored)
    scores = loss.input("input") or loss.input("x")
    if loss.kind in _TAKE_CLASSES and scores and scores.shape:
        classes = scores.shape[1 if loss.kind == "nll_loss" else loss.attrs.get("axis", -1)]
        return Label(0, classes - 1, ignored) if classes > 0 else None
    return None
