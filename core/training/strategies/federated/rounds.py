"""Which clients take part in a round, and how far each has come in it."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from ...job import Step


def drawn(seed: int, step: int, clients: int) -> list[int]:
    """All the clients, in the order in which the round that begins after `step` asks them."""
    return [int(rank) for rank in np.random.default_rng((seed, step)).permutation(clients)]


class Round:
    """A client that leaves before its first step is replaced by the next that was drawn."""

    def __init__(self, step: int, candidates: list[int], size: int) -> None:
        self._first, self._spare = step, candidates[size:]
        # The step that each member has reached.
        self.reached = dict.fromkeys(sorted(candidates[:size]), step)
        self.left: set[int] = set()
        self._steps: dict[int, list[Step]] = defaultdict(list)

    def add(self, rank: int, steps: list[Step]) -> None:
        for step in steps:
            self.reached[rank] += 1
            self._steps[self.reached[rank]].append(step)

    def leave(self, rank: int) -> int | None:
        """Returns the client that takes its place, if one does."""
        self.left.add(rank)
        if self.reached[rank] > self._first or not self._spare:
            return None
        self.reached[other := self._spare.pop(0)] = self._first
        return other

    def finished_steps(self, running: Collection[int]) -> Iterator[list[Step]]:
        """Hands out each step once, when none of the `running` clients can add to it."""
        slowest = min((self.reached[rank] for rank in running), default=float("inf"))
        for number in sorted(number for number in self._steps if number <= slowest):
            yield sorted(self._steps.pop(number), key=lambda step: step.rank)
