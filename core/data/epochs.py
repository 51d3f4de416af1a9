"""One pass over some files: the order of its samples, and which trainer takes which.

The files' samples are numbered through, and divided into shards. Each shard is read in order, or is
shuffled within itself. A *place* counts samples in that order, through one shard after another.

Small data is one shard, whose batches the trainers take in turn, so a sync step holds the samples
that one process would have taken. Large data has a shard for each trainer, made of whole files, row
groups or byte ranges. The shards never change once an epoch has begun. Under another batch size or
number of trainers, only the places that are left are assigned anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np

from ..formats.tensors import Array
from .ranges import Bounds, Ranges
from .samples import offsets_of

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**40)]

# What a shuffle holds in memory, and from how many parts of its shard that is drawn.
_WINDOW_BYTES = 2**24
_MOST_RUNS, _FEWEST_RUNS = 256, 16
# Each shard has about this many parts, so the trainers move through the data together.
_PARTS_A_SHARD = 64
# A shuffled shard with fewer parts than this could hold only one end of sorted data.
_FEWEST_SHUFFLED_PARTS = 4


@dataclass(frozen=True)
class Shuffle:
    """Mixes a shard of any size, one window of samples at a time.

    The shard is cut into runs of consecutive samples. Each window draws one run at random from
    every stretch of the shard, so it is a fair sample even of sorted data.
    """

    seed: int
    run_samples: Size
    window_runs: Size

    @staticmethod
    def of(seed: int, sample_bytes: int) -> "Shuffle":
        samples = max(_WINDOW_BYTES // sample_bytes, _FEWEST_RUNS)
        return Shuffle(seed, max(samples // _MOST_RUNS, 1), min(samples, _MOST_RUNS))

    def windows(self, samples: int, *key: int) -> list[Array]:
        """For each window of a shard, the samples at which its runs begin."""
        runs = -(-samples // self.run_samples)
        count = -(-runs // self.window_runs)
        drawn = np.argsort(self._random(*key).random_sample((-(-runs // count), count)), axis=1)
        drawn += count * np.arange(len(drawn))[:, None]
        return [own[own < runs] * self.run_samples for own in drawn.T]

    def runs(self, starts: Array, samples: int) -> Ranges:
        return Ranges(starts, np.minimum(starts + self.run_samples, samples))

    def order(self, samples: int, *key: int) -> Array:
        """The order within one window."""
        return self._random(*key).permutation(samples)

    def _random(self, *key: int) -> np.random.RandomState:
        # NumPy keeps RandomState's numbers the same in every version, and checkpoints need that.
        return np.random.RandomState(np.random.PCG64([self.seed, *key]))


@dataclass(frozen=True)
class Assignment:
    """How some places are shared among the trainers, and how many of its own each has used."""

    batch_size: Size
    # A shorter last batch is joined to the one before it.
    smallest_batch: Size
    # Whether the trainers take batches in turn. If not, each takes one stretch of the places.
    in_turn: bool
    used: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]

    def batch_count(self, samples: int) -> int:
        full, rest = divmod(samples, self.batch_size)
        return full + (rest >= self.smallest_batch or (rest > 0 and not full))

    def quotas(self, samples: int, epoch: int) -> list[int]:
        """How many of `samples` each trainer takes."""
        trainers, batches = len(self.used), self.batch_count(samples)
        firsts = (self._first_batch(rank, epoch) for rank in range(trainers))
        quotas = [len(range(first, batches, trainers)) * self.batch_size for first in firsts]
        quotas[(batches - 1 + epoch) % trainers] += samples - batches * self.batch_size
        return quotas

    def share(self, samples: int, epoch: int, rank: int) -> Ranges:
        if not self.in_turn or len(self.used) == 1:
            edges = offsets_of(np.array(self.quotas(samples, epoch))).tolist()
            return Ranges.of([(edges[rank], edges[rank + 1])])
        batches = self.batch_count(samples)
        own = np.arange(self._first_batch(rank, epoch), batches, len(self.used))
        stops = np.where(own == batches - 1, samples, (own + 1) * self.batch_size)
        return Ranges(own * self.batch_size, stops)

    def _first_batch(self, rank: int, epoch: int) -> int:
        # Each epoch begins with the next trainer, so that none always gets the odd batch.
        return (rank - epoch) % len(self.used)


@dataclass(frozen=True)
class Epoch:
    number: Count
    # Each file's key, which is empty if the job has gone on without it, and its samples.
    files: tuple[str, ...]
    rows: tuple[Count, ...]
    shards: tuple[Bounds, ...]
    shuffle: Shuffle | None
    # The places that `assignment` shares out.
    places: Bounds
    assignment: Assignment

    @property
    def is_sound(self) -> bool:
        """Whether one that was read from a file is whole."""

        def rise(bounds: Bounds, end: int) -> bool:
            edges = [0, *(edge for pair in bounds for edge in pair), end]
            return edges == sorted(edges)

        return (
            len(self.files) == len(self.rows)
            and all(rise(shard, sum(self.rows)) for shard in self.shards)
            and rise(self.places, sum(len(Ranges.of(shard)) for shard in self.shards))
            and (self.shuffle is None or self.shuffle.seed >= 0)
        )

    def counts_left(self) -> list[int]:
        """How many samples each trainer has yet to use."""
        quotas = self.assignment.quotas(len(Ranges.of(self.places)), self.number)
        return [max(a - b, 0) for a, b in zip(quotas, self.assignment.used, strict=True)]

    def places_left(self, rank: int) -> Ranges:
        places = Ranges.of(self.places)
        share = self.assignment.share(len(places), self.number, rank)
        return places.at(share.after(self.assignment.used[rank]))

    def all_places_left(self) -> Ranges:
        return Ranges.union(map(self.places_left, range(len(self.assignment.used))))

    def reassigned(self, assignment: Assignment) -> "Epoch":
        """`assignment` has nothing used. Under the present one, the trainers just go on."""
        if assignment == replace(self.assignment, used=(0,) * len(self.assignment.used)):
            return self
        return replace(self, places=self.all_places_left().bounds(), assignment=assignment)

    def advanced(self, counts: Sequence[int]) -> "Epoch":
        """After each trainer has used that many more samples."""
        used = tuple(a + b for a, b in zip(self.assignment.used, counts, strict=True))
        return replace(self, assignment=replace(self.assignment, used=used))

    def samples_left(self) -> Ranges:
        """Of an epoch that is not shuffled."""
        return Ranges.union(shard.at(own) for shard, own in self.by_shard(self.all_places_left()))

    def by_shard(self, places: Ranges) -> Iterator[tuple[Ranges, Ranges]]:
        """Each shard, with those of `places` that lie in it."""
        start = 0
        for shard in map(Ranges.of, self.shards):
            yield shard, places.within(start, start + len(shard))
            start += len(shard)


def shards_for(quotas: Sequence[int], segments: Array, is_shuffled: bool) -> tuple[Bounds, ...]:
    """A shard of each size. `segments` are the samples at which reading can begin."""
    total = sum(quotas)
    edges = np.arange(0, total, max(total // (_PARTS_A_SHARD * len(quotas)), 1))
    whole = np.unique(segments[np.searchsorted(segments, edges, "right") - 1])
    if not is_shuffled or len(whole) >= _FEWEST_SHUFFLED_PARTS * len(quotas):
        edges = whole
    shards: list[list[tuple[int, int]]] = [[] for _ in quotas]
    room = np.array(quotas)
    for start, stop in pairwise([*edges.tolist(), total]):
        while start < stop:
            rank = int(room.argmax())
            count = min(stop - start, int(room[rank]))
            shards[rank].append((start, start + count))
            room[rank] -= count
            start += count
    return tuple(map(tuple, shards))
