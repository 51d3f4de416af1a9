"""Makes up feeds that a program will accept."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError, did_you_mean
from ..formats.arrays import Lod
from ..formats.tensors import Array, numpy_dtype
from ..ir.dataflow import readers
from ..ir.model import Op, Program, Value
from .feeds import Feeds, expected_feeds, fits

Shapes = Mapping[str, tuple[int, ...]]

_MOST_ELEMENTS = 2**28
_KEEP_VALUES = ("cast", "reshape", "squeeze", "unsqueeze", "flatten")


class _Sizes(NamedTuple):
    batch: int
    # Of an image, and of any other unknown dimension.
    side: int
    length: int


_SIZES = (_Sizes(2, 128, 8), _Sizes(1, 224, 32), _Sizes(1, 640, 128), _Sizes(1, 32, 1))


def parse_shapes(given: str | Sequence[str] | Shapes, feeds: Sequence[Value]) -> Shapes:
    """Shapes by feed, from words such as `x=1,3,224,224`. A lone feed needs no name."""
    if isinstance(given, Mapping):
        given = [f"{name}={','.join(map(str, shape))}" for name, shape in given.items()]
    known, shapes = {feed.name: feed for feed in feeds}, {}
    for word in [given] if isinstance(given, str) else given:
        match = re.fullmatch(r"(?:(.*)[=:])?\s*\[?(\d{1,9}(?:\s*[,x]\s*\d{1,9})*)\]?", word.strip())
        if not match or (match[1] is None and len(feeds) != 1):
            remedy = f"Write it as NAME=1,3,224,224. {expected_feeds(feeds)}"
            raise InputError(f"{word!r} is not a valid shape.", remedy)
        name = feeds[0].name if match[1] is None else match[1]
        if name not in known:
            remedy = did_you_mean(name, known) + expected_feeds(feeds)
            raise InputError(f"--shape names {name!r}, which is not a feed.", remedy)
        shapes[name] = tuple(map(int, re.findall(r"\d+", match[2])))
        if not (fits(shapes[name], known[name]) and all(shapes[name])):
            cause = f"{name} cannot have the shape {list(shapes[name])}."
            raise InputError(cause, expected_feeds(feeds))
    return shapes


def seeded_batches(
    feeds: Sequence[Value], limits: Mapping[str, int], shapes: Shapes, batch: int
) -> Iterator[Feeds]:
    """One batch after another, without end."""
    sizes = _sized(_SIZES[0]._replace(batch=batch), feeds, shapes)
    return _draws(_chosen(feeds, shapes, sizes), limits, sizes)


def seeded_feeds(program: Program, shapes: Shapes) -> Iterator[Feeds]:
    """Feeds with one size after another for the unknown dimensions, to try until one runs."""
    feeds, limits, tried = program.feeds(), index_limits(program), []
    for sizes in (_sized(sizes, feeds, shapes) for sizes in _SIZES):
        chosen = _chosen(feeds, shapes, sizes)
        if chosen not in tried:
            tried.append(chosen)
            yield next(_draws(chosen, limits, sizes))


def _sized(sizes: _Sizes, feeds: Sequence[Value], shapes: Shapes) -> _Sizes:
    """A shape that was asked for sets the batch of the other feeds too."""
    batches = (shapes[f.name][0] for f in feeds if f.name in shapes and not f.lod_level)
    return sizes._replace(batch=next(batches, sizes.batch))


def _chosen(feeds: Sequence[Value], shapes: Shapes, sizes: _Sizes) -> dict[Value, tuple[int, ...]]:
    chosen = {feed: shapes.get(feed.name) or _shape(feed, sizes) for feed in feeds}
    if sum(map(math.prod, chosen.values())) > _MOST_ELEMENTS:
        cause = f"the feeds would have more than {_MOST_ELEMENTS:,} elements."
        raise InputError(cause, "Give a smaller --shape, or real data with --inputs.")
    return chosen


def _draws(
    chosen: Mapping[Value, tuple[int, ...]], limits: Mapping[str, int], sizes: _Sizes
) -> Iterator[Feeds]:
    random = np.random.default_rng(0)
    while True:
        yield {
            feed.name: _with_lod(feed, _array(feed, shape, limits, sizes, random), sizes.batch)
            for feed, shape in chosen.items()
        }


def _shape(feed: Value, sizes: _Sizes) -> tuple[int, ...]:
    declared = feed.shape or ()
    first = sizes.batch * sizes.length if feed.lod_level else sizes.batch
    is_image = len(declared) == 4 and feed.is_float
    guesses = [first, 3, sizes.side, sizes.side] if is_image else [first]
    guesses += [sizes.length] * len(declared)
    return tuple(dim if dim >= 0 else guess for dim, guess in zip(declared, guesses, strict=False))


def _array(
    feed: Value,
    shape: tuple[int, ...],
    limits: Mapping[str, int],
    sizes: _Sizes,
    random: np.random.Generator,
) -> Array:
    name = feed.name.lower()
    data: Array
    if feed.name in limits:
        data = random.integers(0, limits[feed.name], shape)
    elif name in ("im_shape", "im_size"):  # as PaddleDetection exports its models
        data = np.full(shape, sizes.side)
    elif not feed.is_float or "mask" in name or name == "scale_factor":
        data = np.ones(shape)  # valid as a length, a flag, a label and a divisor
    else:
        data = random.random(shape, np.float32)
    return np.asarray(data, numpy_dtype(str(feed.dtype)))


def _with_lod(feed: Value, array: Array, batch: int) -> Array | Lod:
    if not feed.lod_level or not array.ndim:
        return array
    count = min(batch, len(array))
    innermost = tuple(len(array) * n // count for n in range(count + 1))
    return Lod(array, (*[tuple(range(count + 1))] * (feed.lod_level - 1), innermost))


def index_limits(program: Program) -> dict[str, int]:
    """For each integer feed that picks rows or classes, how many there are to pick from."""
    read_by, limits = readers(program), {}
    for feed in (feed for feed in program.feeds() if not feed.is_float):
        seen, pending, found = {feed}, [feed], []
        while pending:
            value = pending.pop()
            for op in read_by[value]:
                if (limit := _index_limit(op, value)) > 0:
                    found.append(limit)
                elif not op.kind.startswith(("shape", "full")):
                    onward = [v for v in op.results() if _carries(op, v) and v not in seen]
                    seen.update(onward)
                    pending += onward
        if found and feed.dtype != "bool":
            limits[feed.name] = min(found)
    return limits


def _carries(op: Op, result: Value) -> bool:
    """Whether an index may live on in this result. A binary label is cast to floats first."""
    return not result.is_float or op.kind in _KEEP_VALUES


def _index_limit(op: Op, value: Value) -> int:
    if "embedding" in op.kind and (table := op.input("weight")) and table.shape:
        return table.shape[0]
    if op.kind.startswith("one_hot") and (out := op.output("out")) and out.shape:
        return out.shape[-1]
    if value is not op.input("label"):
        return 0
    scores = op.input("input") or op.input("x")
    if value.is_float or op.kind == "auc":
        return 2
    if ("cross_entropy" in op.kind or op.kind == "nll_loss") and scores and scores.shape:
        axis = 1 if op.kind == "nll_loss" else op.attrs.get("axis", -1)
        return scores.shape[axis % len(scores.shape)] if isinstance(axis, int) else 0
    return 0
