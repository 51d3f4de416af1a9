"""`--slots`: which slot or column fills which feed."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from ..errors import InputError, did_you_mean, listed
from ..options.parsers import expanded_range
from .feeds import expected_feeds
from .schema import SHOW, Schema

_NUMBERED = re.compile(r"(.+?)[_. \[](\d+)\]?")


class SlotMap:
    def __init__(self, entries: Sequence[str], schema: Schema) -> None:
        self.schema = schema
        self._known = {*schema.names, *schema.order, *schema.unread}
        # Each slot that is named, in order, with the feed that it is given to, if any.
        self.pairs: list[tuple[str, str | None]] = []
        # The feeds of `=FEED`, which a file need not have.
        self.may_lack: set[str] = set()
        for entry in entries:
            if entry in self._known or "=" not in entry:
                self.pairs += [(name, None) for name in self._expanded(entry)]
            elif entry.startswith("="):
                self.may_lack.update(self._lacking_feeds(entry))
            else:
                self.pairs += self._paired(entry)

    def _expanded(self, word: str) -> list[str]:
        return [word] if word in self._known else expanded_range(word, "--slots")

    def _no_feed(self, entry: str, name: str) -> InputError:
        remedy = did_you_mean(name, self._known) + expected_feeds(self.schema.feeds)
        return InputError(f"--slots {entry} names no feed.", remedy)

    def _lacking_feeds(self, entry: str) -> list[str]:
        feeds = self._expanded(entry[1:].strip())
        if self._known.isdisjoint(feeds):
            raise self._no_feed(entry, feeds[0])
        if labels := [feed for feed in feeds if feed in self.schema.labels]:
            raise InputError(f"--slots {entry}: no sample may lack {labels[0]}.", "Leave it out.")
        return feeds

    def _paired(self, entry: str) -> list[tuple[str, str]]:
        left, _, right = entry.partition("=")
        slots, feeds = self._expanded(left.strip()), self._expanded(right.strip())
        if self._known.isdisjoint(feeds) and self._known.issuperset(slots):
            slots, feeds = feeds, slots
        if self._known.isdisjoint(feeds):
            raise self._no_feed(entry, feeds[0])
        if len(feeds) not in (1, len(slots)):
            cause = f"--slots {entry} gives {len(slots)} slots to {len(feeds)} feeds."
            raise InputError(cause, "Give as many feeds as slots, or one feed for all.")
        return list(zip(slots, feeds * (len(slots) // len(feeds)), strict=True))

    @property
    def order(self) -> list[str]:
        """For the formats that do not name their slots: the feed, or other name, of each."""
        return [feed or slot for slot, feed in self.pairs]

    def reads_like(self, other: "SlotMap") -> bool:
        def by_feed(slots: SlotMap) -> list[tuple[str, str | None]]:
            if not all(feed for _, feed in slots.pairs):
                return slots.pairs
            return sorted(slots.pairs, key=lambda pair: str(pair[1]))

        return by_feed(self) == by_feed(other)

    @cached_property
    def by_slot(self) -> dict[str, str]:
        """For the formats that name their slots: the feed of each name."""
        names = self.schema.names
        given = {slot: feed for slot, feed in self.pairs if feed}
        given |= self._by_position(set(given.values()))
        taken, feeds = set(given.values()), set(names)
        own = {name: name for name in names if name not in taken and name not in given}
        return {slot: feed for slot, feed in (own | given).items() if feed in feeds}

    def _by_position(self, taken: Collection[str]) -> dict[str, str]:
        """Names that are no feeds, for the feeds that have no name yet."""
        schema = self.schema
        bare = [slot for slot, feed in self.pairs if not feed]
        unknown = [slot for slot in bare if slot not in self._known]
        named = {*bare, *taken, *schema.optional}
        unnamed = [feed for feed in schema.feeds if feed.name not in named]
        if not (unknown and unnamed):
            return {}
        # Programs declare their feeds in any order, so only feeds of one kind go by position.
        kinds = {(feed.dtype, feed.shape, feed.name in schema.labels) for feed in unnamed}
        names = [feed.name for feed in unnamed]
        is_evident = len(names) == 1 or (schema.order and len(kinds) == 1)
        if len(unknown) != len(names) or not is_evident:
            raise InputError(
                f"--slots does not say which feed {unknown[0]} is.",
                f"Write it as {unknown[0]}=FEED. Still without a slot: {listed(names)}.",
            )
        return dict(zip(unknown, sorted(names, key=[*schema.order, *names].index), strict=True))

    @cached_property
    def merged(self) -> dict[str, list[str]]:
        """The feeds that several slots fill, with those in order."""
        found: dict[str, list[str]] = {}
        for slot, feed in self.by_slot.items():
            found.setdefault(feed, []).append(slot)
        return {feed: own for feed, own in found.items() if len(own) > 1}

    @cached_property
    def needed(self) -> list[str]:
        """The feeds that the data is expected to give."""
        spared = {*self.schema.optional, *self.may_lack, SHOW}
        return [name for name in self.schema.names if name not in spared]

    def columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Each slot's columns. Without a column `dense`, `dense_0`, `dense_1` and so on are it."""
        by_slot, written = self.by_slot, set(header)
        # Case matters only where the header has the name as it is written.
        spelt = {slot.lower(): slot for slot in by_slot if slot not in written}
        found: dict[str, list[tuple[int, int]]] = {}
        for place, name in enumerate(header):
            slot, part = name if name in by_slot else spelt.get(name.lower(), name), 0
            if slot not in by_slot and (match := _NUMBERED.fullmatch(name)):
                if match[1] in written and not name.startswith(f"{match[1]}."):
                    continue  # pandas alone numbers a repeated name, and does it with a dot
                slot, part = spelt.get(match[1].lower(), match[1]), int(match[2][:18]) + 1
            if slot in by_slot:
                found.setdefault(slot, []).append((part, place))
        return {s: [place for _, place in sorted(found[s])] for s in by_slot if s in found}

    def kept_among(self, origin: object, seen: Sequence[str]) -> dict[str, str]:
        """For each kept column, which of the slots `seen` it is. It may go by its feed's name."""
        found = {}
        for name in self.schema.kept:
            aliases = [slot for slot, feed in self.pairs if feed == name]
            aliases += [slot for slot in seen if slot.lower() == name.lower()]
            fitting = [name] if name in seen else list(set(seen).intersection(aliases))
            if len(fitting) != 1:
                remedy = f"{did_you_mean(name, seen)}It has {listed(seen)}."
                raise InputError(f"{origin} has no single {name} for --keep.", remedy)
            found[name] = fitting[0]
        return found

    def kept_places(self, origin: object) -> dict[str, int]:
        """For the formats that do not name their slots: where in `order` each kept column is."""
        slots = [slot for slot, _ in self.pairs]
        return {name: slots.index(slot) for name, slot in self.kept_among(origin, slots).items()}

    def nothing_for(self, origin: object, feeds: Sequence[str], seen: Sequence[str]) -> InputError:
        """For data that has the slots `seen`, of which none fills those feeds."""
        if feeds[0] in seen and self.by_slot.get(feeds[0]) != feeds[0]:
            cause = f"--slots takes {feeds[0]} away from the feed of that name."
            return InputError(cause, f"Leave that entry out: {origin} has {feeds[0]} as it is.")
        others = [name for name in seen if name not in self.by_slot]
        remedy = f"It has {listed(others)}. " if others else ""
        remedy += (
            f"Give a feed its slot or column with --slots NAME={feeds[0]}, and a range of them as "
            "1..26=C1..C26."
        )
        if feeds[0] not in self.schema.labels:
            remedy += f" If it is meant to be missing, give --slots ={feeds[0]}."
        return InputError(f"{origin} has nothing for {listed(feeds)}.", remedy)

    def no_part(self, origin: object, slot: str) -> InputError:
        feed = self.by_slot[slot]
        return InputError(
            f"{origin} has no {slot}, which --slots makes a part of {feed}.",
            f"Check the names. If it is meant to be missing, also give --slots ={feed}.",
        )
