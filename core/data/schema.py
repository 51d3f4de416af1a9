"""What the data has to fill, and which slot or column fills which feed."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..analysis.scoring import label_feeds
from ..errors import InputError, did_you_mean
from ..formats.tensors import Array
from ..ir.dtypes import FLOATS, FP32, LOW
from ..ir.model import Cell, Program, Value
from ..options.parsers import expanded_range
from .feeds import expected_feeds

# Paddle counts one show for each sample, and its readers add the slot that files leave out.
SHOW = "show"

_NUMBERED = re.compile(r"(.+?)[_. \[](\d+)\]?")
_NAMES_SHOWN = 8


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
    # What a missing value reads as.
    default: float = 0.0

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
    # The feeds that zeros cannot stand in for.
    labels: Collection[str] = ()
    # Every feed in the order of its declaration, where the program keeps that. PIR does.
    order: Sequence[str] = ()
    # The feed that is `--id-column`, if the program does not read it.
    key: str | None = None
    optional: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(feeds: Sequence[Value], limits: Mapping[str, int], program: Program | None) -> "Schema":
        # Without their ops and sources, so that a schema is small once pickled.
        bare = [feed.like(Cell(feed.name)) for feed in feeds]
        optional = {feed.name: feed.default for feed in feeds if isinstance(feed, OptionalFeed)}
        if program is None:
            return Schema(bare, limits, optional=optional)
        declared = [feed.name for feed in program.feeds()]
        is_ordered = program.format == "pir" and {feed.name for feed in feeds} <= set(declared)
        labels = {feed.name for feed in label_feeds(program)}
        return Schema(bare, limits, labels, declared if is_ordered else (), optional=optional)

    @property
    def names(self) -> list[str]:
        return [feed.name for feed in self.feeds]

    def places(self, names: Sequence[str | None]) -> Array:
        """Each name's place among the feeds. What is no feed comes behind the last."""
        known: dict[str | None, int] = {name: place for place, name in enumerate(self.names)}
        places = [known.get(name, len(known)) for name in names]
        return np.array(places, np.min_scalar_type(len(known)))

    def fields(self) -> list[Field]:
        return [self._field(feed) for feed in self.feeds]

    def _field(self, feed: Value) -> Field:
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
        limit, is_key = self.limits.get(feed.name), feed.name == self.key
        default = self.optional.get(feed.name, feed.name == SHOW)
        return Field(feed.name, dtype, shape, is_ragged, is_padded, limit, is_key, default)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def parse_slots(entries: Sequence[str], schema: Schema) -> list[tuple[str, str | None]]:
    """Each slot that `--slots` names, in order, with the feed that it is given to, if any."""
    known = {*schema.names, *schema.order}
    pairs: list[tuple[str, str | None]] = []
    for entry in entries:
        if entry in known or "=" not in entry:
            pairs += [(name, None) for name in _expanded(entry, known)]
            continue
        left, _, right = entry.partition("=")
        slots, feeds = _expanded(left.strip(), known), _expanded(right.strip(), known)
        if known.isdisjoint(feeds) and known.issuperset(slots):
            slots, feeds = feeds, slots
        if known.isdisjoint(feeds):
            remedy = did_you_mean(feeds[0], known) + expected_feeds(schema.feeds)
            raise InputError(f"--slots {entry} names no feed.", remedy)
        if len(feeds) not in (1, len(slots)):
            cause = f"--slots {entry} gives {len(slots)} slots to {len(feeds)} feeds."
            raise InputError(cause, "Give as many feeds as slots, or one feed for all.")
        pairs += zip(slots, feeds * (len(slots) // len(feeds)), strict=True)
    return pairs


def _expanded(word: str, known: Collection[str]) -> list[str]:
    return [word] if word in known else expanded_range(word, "--slots")


def feeds_by_slot(entries: Sequence[str], schema: Schema) -> dict[str, str]:
    """The feed of each slot name, for the formats that name their slots."""
    pairs = parse_slots(entries, schema)
    given = {slot: feed for slot, feed in pairs if feed}
    bare = [slot for slot, feed in pairs if not feed]
    strangers = [slot for slot in bare if slot not in (*schema.names, *schema.order)]
    unnamed = [
        feed for feed in schema.feeds if feed.name not in {*bare, *given.values(), *schema.optional}
    ]
    if strangers and unnamed:
        # Programs declare their feeds in any order, so only feeds of one kind go by position.
        kinds = {(feed.dtype, feed.shape, feed.name in schema.labels) for feed in unnamed}
        names = [feed.name for feed in unnamed]
        is_evident = len(names) == 1 or (schema.order and len(kinds) == 1)
        if len(strangers) != len(names) or not is_evident:
            raise InputError(
                f"--slots does not say which feed {strangers[0]} is.",
                f"Write it as {strangers[0]}=FEED. Still without a slot: {listed(names)}.",
            )
        given |= zip(strangers, sorted(names, key=[*schema.order, *names].index), strict=True)
    own = {name: name for name in schema.names if name not in given.values()}
    return {slot: feed for slot, feed in (own | given).items() if feed in schema.names}


def feeds_by_column(header: Sequence[str], by_slot: Mapping[str, str]) -> dict[str, list[int]]:
    """Each feed's columns. Where `dense` is no column, `dense_0`, `dense_1` and so on are it."""
    ranks = {slot: rank for rank, slot in enumerate(by_slot)}
    # Case matters only where the header has the name as it is written.
    spelt = {slot.lower(): slot for slot in by_slot if slot not in header}
    found: dict[str, list[tuple[int, int, int]]] = {}
    for place, name in enumerate(header):
        name, part = name if name in by_slot else spelt.get(name.lower(), name), 0
        if name not in by_slot and (match := _NUMBERED.fullmatch(name)):
            if match[1] in header and not name.startswith(f"{match[1]}."):
                continue  # pandas alone numbers a repeated name, and does it with a dot
            name, part = spelt.get(match[1].lower(), match[1]), int(match[2][:18]) + 1
        if name in by_slot:
            found.setdefault(by_slot[name], []).append((ranks[name], part, place))
    return {feed: [place for *_, place in sorted(parts)] for feed, parts in found.items()}


def absence_warnings(
    origin: str, seen: Sequence[str], filled: Collection[str], schema: Schema
) -> list[str]:
    """An id that the data never gives may just be rare. Any other such feed is misnamed."""
    absent = [feed for feed in schema.feeds if feed.name not in {*filled, *schema.optional, SHOW}]
    ids = [feed for feed in schema.feeds if not feed.is_float and feed.name not in schema.labels]
    has_ids = any(feed.name in filled for feed in ids)
    if needed := [feed.name for feed in absent if not (has_ids and feed in ids)]:
        if needed[0] in seen:
            cause = f"--slots takes {needed[0]} away from the feed of that name."
            raise InputError(cause, f"Leave that entry out: {origin} has {needed[0]} as it is.")
        others = [name for name in seen if name not in schema.names]
        has = f"It has {listed(others)}. " if others else ""
        raise InputError(
            f"{origin} has nothing for {listed(needed)}.",
            f"{has}Give a feed its slot or column with --slots NAME={needed[0]}, and a range of "
            "them as 1..26=C1..C26.",
        )
    names = listed([feed.name for feed in absent])
    return [f"{origin} begins without {names}; a missing slot reads as 0"] if absent else []
