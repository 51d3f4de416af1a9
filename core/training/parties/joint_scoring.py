"""`predict` between parties: each runs its exported part, and only the label's owner has scores."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec import structs

from ...data.feeds import Feeds
from ...data.matched_rows import PartyRows
from ...data.samples import Samples
from ...formats.tensors import Array
from ...progress import Progress
from ...serving.manifest import PartyPart
from ..hosts.tls_connections import violation
from .crossing_tensors import ExpectedTensors, send_tensors
from .matching import match_rows
from .messages import Begin, PartySettings
from .peers import Peers

# Runs the party's own part on those feeds of so many samples.
Run = Callable[[Feeds, int], Sequence[Array]]


class JointScoring:
    """Making one waits for the other parties, and matches the rows."""

    def __init__(
        self, part: PartyPart, peers: Peers, rows: PartyRows, size: int, progress: Progress
    ) -> None:
        self._part, self._peers, self._size, self._progress = part, peers, size, progress
        peers.greet("predict", PartySettings(size), progress, trained_steps=part.step)
        keys, _ = match_rows(peers, rows, False, "--data", progress)
        self._rows, self._places = rows, rows.places_of(keys)

    @property
    def matched(self) -> int:
        return len(self._places)

    def contribute(self, run: Run) -> None:
        """For a party without the label."""
        peers, names = self._peers, [crossing.name for crossing in self._part.crossings]
        for batch, samples in self._batches():
            if peers.receive(peers.leader, Begin) != Begin(None, samples, None):
                raise violation(peers.leader, "a batch out of turn")
            send_tensors(peers, peers.leader, 0, dict(zip(names, run(batch, samples), strict=True)))
        # The label's owner has had everything.
        peers.receive(peers.leader, Begin)

    def scored(self, run: Run) -> tuple[Samples, list[Array]]:
        """For the label's owner: the matched rows and their outputs, in the order of its files."""
        peers, outputs = self._peers, []
        # A part that takes batches of one size fills the last one up, and sends only its samples.
        crossings = [structs.replace(c, shape=(-1, *c.shape[1:])) for c in self._part.crossings]
        for batch, samples in self._batches():
            peers.broadcast(Begin(None, samples, None))
            expected = ExpectedTensors(crossings, self._part.party.ragged, 0, samples, trains=False)
            for tensors in expected.received(peers):
                batch |= tensors
            outputs.append([np.atleast_1d(output) for output in run(batch, samples)])
        peers.broadcast(Begin(None, 0, None))
        order = np.argsort(self._places)
        joined = (np.concatenate(parts) for parts in zip(*outputs, strict=True))
        in_order = [whole[order] if len(whole) == len(order) else whole for whole in joined]
        return self._rows.samples.take(self._places[order]), in_order

    def _batches(self) -> Iterator[tuple[Feeds, int]]:
        with self._progress.task("Scoring", self.matched) as advance:
            for first in range(0, self.matched, self._size):
                places = self._places[first : first + self._size]
                yield self._rows.samples.take(places).batch(), len(places)
                advance(len(places))
