"""How far each trainer has read, and what a checkpoint keeps of all the data that it has seen."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from .epochs import Count, Epoch, Size
from .feeds import Feeds

_PerTrainer = msgspec.Meta(min_length=1)


@dataclass(frozen=True)
class FileRecord:
    # A digest, which is the same for a moved or copied file.
    key: str
    path: str
    rows: Count
    # How many epochs have included it, finished or not.
    epochs: Count
    # Checksums of some of its rows, by which it is known after it was mended or has grown.
    probes: tuple[int, ...] = ()
    last_probe: int = 0


@dataclass(frozen=True)
class GeneratorRecord:
    """A generator's data has no name, so it is known by a digest of its first batch."""

    # How many batches are used, of all the data that it has ever given.
    used: dict[str, Count] = field(default_factory=dict)
    # The digest for each of the trainers that began the latest data.
    latest: tuple[str, ...] = ()
    # For each time that the number of trainers has changed since, the batches that each has used.
    reassigned: tuple[Annotated[tuple[Count, ...], _PerTrainer], ...] = ()
    has_ended: bool = True
    # By the same digests: a checksum of the used batches.
    checksums: dict[str, Count] = field(default_factory=dict)


@dataclass(frozen=True)
class OldCursor:
    epoch: Count = 0
    samples: Count = 0
    bad_lines: Count = 0
    identity: str = ""


@dataclass(frozen=True)
class OldAssignment:
    batch_size: Size
    marks: Annotated[tuple[OldCursor, ...], _PerTrainer]


@dataclass(frozen=True)
class OldPosition:
    """As version 2 of checkpoints stores it. `migration` needs the data to make sense of it."""

    # None in version 1, which does not say what its data was.
    identity: str | None
    shuffle: Annotated[int, msgspec.Meta(ge=0)] | None
    deals: tuple[OldAssignment, ...]


@dataclass(frozen=True)
class Position:
    # The files of the latest run, and the epochs that it left unfinished.
    files: tuple[FileRecord, ...] = ()
    unfinished: tuple[Epoch, ...] = ()
    # What that run was given as --epochs and --slots, and the lines that it has skipped.
    epochs: Count = 1
    slots: tuple[str, ...] = ()
    bad_lines: Count = 0
    # By the key of each file of earlier runs: how many epochs have included it.
    earlier_files: dict[str, Count] = field(default_factory=dict)
    # The last of those at each path, in full, so that it is known after it was mended.
    other_files: tuple[FileRecord, ...] = ()
    generator: GeneratorRecord = field(default_factory=GeneratorRecord)
    # Of each party or client that has data of its own.
    parts: "dict[str, Position]" = field(default_factory=dict)
    old: OldPosition | None = None

    def released(self) -> "Position":
        """Of a run that chose to end early: a later one need not finish its data."""
        parts = {name: part.released() for name, part in self.parts.items()}
        generator = replace(self.generator, has_ended=True)
        return replace(self, epochs=0, parts=parts, generator=generator)

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored

    @staticmethod
    def from_json(stored: dict[str, Any] | None) -> "Position | None":
        """Of any version. None if it is damaged."""
        try:
            if stored and "deals" in stored:
                return Position(old=msgspec.convert(stored, OldPosition))
            position = msgspec.convert(stored, Position)
        except msgspec.ValidationError:
            return None
        return position if position.is_sound else None

    @staticmethod
    def after_steps(steps: int, trainers: int) -> "Position":
        """For version 1 of checkpoints, which stores no position. Its cursors count batches."""
        cursors = (OldCursor(samples=steps),) * trainers
        return Position(old=OldPosition(None, None, (OldAssignment(1, cursors),)))

    @property
    def is_sound(self) -> bool:
        """Whether one that was read from a file is whole."""
        keys = {"", *(record.key for record in self.files)}
        return (
            all(epoch.is_sound and keys.issuperset(epoch.files) for epoch in self.unfinished)
            and all(digest in self.generator.used for digest in self.generator.latest)
            and all(part.is_sound for part in self.parts.values())
        )


@dataclass(frozen=True)
class Cursor:
    """How far one trainer has come in this run. Only the source that made it can interpret it."""

    # The epochs that it has finished, and the samples of the next, bad lines included.
    epochs: int = 0
    samples: int = 0
    bad_lines: int = 0
    last_bad_line: str = ""
    # For a generator: which of its data this is, a checksum of what is used, and whether all is.
    digest: str = ""
    checksum: int = 0
    has_ended: bool = False
    # Where a client's own files stand, since nobody else can open them.
    own: Position | None = None


# Each batch with the cursor behind it. A cursor comes alone where it moves without a batch.
Tracked = Iterator[tuple[Feeds | None, Cursor]]


class Reading(Iterator[Feeds]):
    """One trainer's batches. `cursor` stands behind the last one that was handed out."""

    def __init__(self, cursor: Cursor, tracked: Tracked) -> None:
        self.cursor, self._tracked = cursor, tracked

    def __next__(self) -> Feeds:
        batch = None
        while batch is None:
            batch, self.cursor = next(self._tracked)
        return batch
