"""Every seed that follows from `--seed`.

Each step has its own, so that a resumed run draws what an unbroken one does. Stored checkpoints
therefore depend on these formulas.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Seeds:
    """Counts on from `base`."""

    base: int

    def startup(self) -> int:
        """One for all trainers, so that they agree on the tensors that no server holds."""
        return self.base

    def role(self, number: int) -> int:
        """The servers come first. With one seed, their shards would be copies of each other."""
        return self.base + 1 + number

    def step(self, step: int, rank: int = 0, task: int = 0) -> int:
        """`step` is counted from 1."""
        return self.base + step


class HashedSeeds(Seeds):
    """For several trainers and tasks, whose counts would run into each other."""

    def startup(self) -> int:
        return self._hashed(0)

    def role(self, number: int) -> int:
        return self._hashed(1, number)

    def step(self, step: int, rank: int = 0, task: int = 0) -> int:
        return self._hashed(2, rank, step, task)

    def _hashed(self, *numbers: int) -> int:
        """Never 0, which tells Paddle to choose."""
        state = np.random.SeedSequence((self.base, *numbers)).generate_state(1)
        return int(state[0]) % (2**31 - 1) + 1
