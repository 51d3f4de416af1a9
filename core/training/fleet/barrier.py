"""Trainers wait for each other through tables, since Paddle's own barrier can wait for hours.

Each trainer overwrites a table of its own with one number, and reads the others'.
"""

import time
from collections.abc import Callable, Iterable

import numpy as np

from ...errors import RunError
from ...partition.fleet.fleet_plan import FleetPlan
from .fleet_client import FleetClient

_ABSENT, _FINISHED = 0, -1
# A status is 2 * (count + 1) + whether the trainer has a batch. float32 holds that exactly.
_CYCLE = 2**20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05
_HEARTBEAT_SECONDS = 0.25


class Barrier:
    def __init__(self, client: FleetClient, plan: FleetPlan, rank: int, timeout: float) -> None:
        self._client = client
        self._plan = plan
        self._rank = rank
        self._others = [other for other in range(plan.trainers) if other != rank]
        self._timeout = timeout
        self._count = 0
        self._posted_at = 0.0

    def arrive(self, wait_for_all: bool) -> None:
        """Trainer 0 is always waited for: it arrives once the dense tables have their values."""
        self._post(2)
        for other in self._others:
            if wait_for_all or other == 0:
                self._wait(other, lambda status: status != _ABSENT)

    def wait(self, has_batch: bool) -> int:
        """Waits for all trainers, and returns how many of them have a batch."""
        self._advance(has_batch)
        # Another trainer may have passed this barrier, but not the next.
        counts = (self._count + 1, (self._count + 1) % _CYCLE + 1)
        statuses = self._wait_for_all(lambda status: status == _FINISHED or status // 2 in counts)
        return has_batch + sum(status % 2 for status in statuses if status != _FINISHED)

    def heartbeat(self) -> None:
        if time.monotonic() - self._posted_at > _HEARTBEAT_SECONDS:
            self._advance(True)

    def finish(self) -> None:
        self._post(_FINISHED)

    def wait_until_all_finish(self) -> None:
        self._wait_for_all(lambda status: status == _FINISHED)

    def _advance(self, has_batch: bool) -> None:
        self._count = (self._count + 1) % _CYCLE
        self._post(2 * (self._count + 1) + has_batch)

    def _post(self, status: int) -> None:
        plan = self._plan
        self._client.write(plan.status_table(self._rank), np.full(plan.status_size, status))
        self._posted_at = time.monotonic()

    def _wait_for_all(self, holds: Callable[[int], bool]) -> Iterable[int]:
        return [self._wait(other, holds) for other in self._others]

    def _wait(self, other: int, holds: Callable[[int], bool]) -> int:
        """The wait goes on for as long as the other trainer's status keeps changing."""
        last, since, pause = _ABSENT, time.monotonic(), _SHORTEST_PAUSE
        while True:
            copies = self._client.read(self._plan.status_table(other), self._plan.status_size)
            status = int(copies[0])
            # A post counts once every server has it, so that none is stopped beneath it.
            if holds(status) and (copies == status).all():
                return status
            if status != last:
                last, since = status, time.monotonic()
            if time.monotonic() - since > self._timeout:
                what = "has not started" if status == _ABSENT else "has made no progress"
                raise RunError(
                    f"trainer {other} {what} in {self._timeout:g} s.",
                    "Check that it is running, or allow it longer with --timeout.",
                )
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)
