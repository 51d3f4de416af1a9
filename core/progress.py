"""How long-running work tells its caller how far it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: int = 1, /, status: str = "") -> None:
        """Adds to the work done. `status` is shown beside the bar."""


class Progress:
    """Shows nothing. The command line's subclass draws bars."""

    @contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Advance]:
        yield lambda amount=1, /, status="": None
