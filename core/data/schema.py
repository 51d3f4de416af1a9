"""What the data has to fill: the feeds of a program, as one sample sees them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..errors import InputError
from ..formats.tensors import numpy_dtype
from ..ir.dtypes import FLOATS, FP32, LOW
from ..ir.model import Cell, Program, Value
from ..options.transforms import NO_NUMBER, Bucket, Hash, Transforms
from .program_needs import Label, labels_of, normalises_batch, padding_ids

# Paddle counts one show for each sample, and its readers add the slot that files leave out.
SHOW = "show"

_Column = TypeVar("_Column")


def kept_key(column: str) -> str:
    """Not the column's own name, since a feed may be kept as well."""
    return f"kept:{column}"


def unhashed_key(feed: str) -> str:
    return f"unhashed:{feed}"


def keys_in(columns: Mapping[str, _Column], name: str) -> _Column:
    """The column of a batch, or of samples, that `Schema.with_key` has asked for."""
    return columns[unhashed_key(name) if unhashed_key(name) in columns else name]


@dataclass(eq=False, slots=True)
class OptionalFeed(Value):
    """One that no op reads, and that the data need not have."""

    default: float = 0.0


@dataclass(frozen=True)
class Field:
    """A feed, as one sample fills it."""

    name: str
    dtype: str
    # Of a sample, or of one step of a sample's sequence.
    shape: tuple[int, ...]
    is_ragged: bool
    is_padded: bool
    # The height of the table that it looks up.
    limit: int | None
    # Whether it only tells samples apart, so that any word will do.
    is_key: bool = False
    # What a missing value reads as, and what a padded sequence is filled up with.
    default: float = 0.0
    label: Label | None = None
    hashing: Hash | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Schema:
    feeds: Sequence[Value]
    limits: Mapping[str, int] = field(default_factory=dict)
    # The feeds that no default can stand in for.
    labels: Mapping[str, Label] = field(default_factory=dict)
    # Every feed in the order of its declaration, where the program keeps that. PIR does.
    order: Sequence[str] = ()
    # The columns that only tell samples apart, and that the program does not read.
    keys: tuple[str, ...] = ()
    optional: Mapping[str, float] = field(default_factory=dict)
    paddings: Mapping[str, int] = field(default_factory=dict)
    # Whether batch norm takes its statistics from no more values than a batch has samples.
    normalises_batch: bool = False
    # Feeds that the data may have, though this program lacks them: an exported model's labels.
    unread: Sequence[str] = ()
    # The columns that each batch also holds as they are in the data, under their `kept_key`.
    kept: tuple[str, ...] = ()
    transforms: Transforms = field(default_factory=dict)

    @staticmethod
    def of(
        feeds: Sequence[Value],
        limits: Mapping[str, int],
        program: Program | None,
        paddings: Mapping[str, int] | None = None,
    ) -> "Schema":
        # Without their ops and sources, so that a schema is small once pickled.
        bare = [feed.like(Cell(feed.name)) for feed in feeds]
        optional = {feed.name: feed.default for feed in feeds if isinstance(feed, OptionalFeed)}
        if program is None:
            return Schema(bare, limits, optional=optional)
        declared = [feed.name for feed in program.feeds()]
        is_ordered = program.format == "pir" and {feed.name for feed in feeds} <= set(declared)
        return Schema(
            bare,
            limits,
            labels={name: label for name, label in labels_of(program).items() if name != SHOW},
            order=declared if is_ordered else (),
            optional=optional,
            paddings=padding_ids(program) if paddings is None else paddings,
            normalises_batch=normalises_batch(program),
        )

    def with_key(self, name: str) -> "Schema":
        """Also a column of numbers or words that no sample may lack, unless that is a feed.

        Hashing gives different words one id, so a hashed feed's keys come beside it.
        """
        if name in self.names:
            return replace(self, keys=(*self.keys, name)) if self.hashing(name) else self
        return replace(
            self,
            feeds=[*self.feeds, Value(Cell(name), "int64", (-1, 1))],
            limits={feed: limit for feed, limit in self.limits.items() if feed != name},
            labels={**self.labels, name: Label()},
            order=(),
            keys=(*self.keys, name),
        )

    @property
    def names(self) -> list[str]:
        return [feed.name for feed in self.feeds]

    def sample_bytes(self, stored_bytes: int) -> int:
        """About what a parsed sample takes, if it takes `stored_bytes` in its file."""
        shapes = [(feed.shape or ())[1:] for feed in self.feeds]
        sizes = (numpy_dtype(str(feed.dtype)).itemsize for feed in self.feeds)
        fixed = sum(size * abs(math.prod(shape)) for size, shape in zip(sizes, shapes, strict=True))
        is_ragged = any(feed.lod_level for feed in self.feeds) or any(-1 in s for s in shapes)
        return fixed + 2 * stored_bytes if is_ragged else fixed

    def fields(self) -> list[Field]:
        return [self.field_of(feed) for feed in self.feeds]

    def hashing(self, feed: str) -> Hash | None:
        transform = self.transforms.get(feed)
        return transform if isinstance(transform, Hash) else None

    def field_of(self, feed: Value) -> Field:
        shape = (feed.shape or ())[1:]
        is_padded = not feed.lod_level and shape[:1] == (-1,)
        shape = shape[is_padded:]
        if not feed.shape or feed.lod_level > 1 or min(shape, default=1) < 1:
            raise InputError(
                f"a slot or column cannot fill {feed.name}, which is {list(feed.shape or ())}"
                + (" with nested sequences." if feed.lod_level > 1 else "."),
                "Give this program an .npz, or module:function.",
            )
        dtype = FP32 if feed.dtype in LOW else str(feed.dtype)
        is_ragged = is_padded or bool(feed.lod_level)
        name = feed.name
        default = self.optional.get(name, 1 if name == SHOW else self.paddings.get(name, 0))
        transform = self.transforms.get(name)
        if isinstance(transform, Hash):
            default = transform.padding or 0
        elif isinstance(transform, Bucket):
            default = 0 if transform.padding is None else NO_NUMBER
        limit, is_key, label = self.limits.get(name), name in self.keys, self.labels.get(name)
        return Field(
            name,
            dtype,
            shape,
            is_ragged,
            is_padded,
            limit,
            is_key,
            default,
            label,
            self.hashing(name),
        )
