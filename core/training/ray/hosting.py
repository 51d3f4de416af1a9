"""How roles call each other, wherever they run, and the host that keeps them in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...errors import RunError


class LostError(RunError):
    """A role's process has died, or no longer answers."""


class Call(Protocol):
    def result(self) -> Any:
        """Waits for the answer, and raises what the role raised."""


class Role(Protocol):
    def call(self, method: str, *arguments: Any) -> Call:
        """Does not wait. A role takes one caller's calls in order, and one call at a time."""


class Host(Protocol):
    # How long a trainer that waits for no other may run before it reports.
    turn_seconds: float

    def start(self, makers: dict[str, Callable[[], object]]) -> list[Role]:
        """Starts a role under each name, and waits until all are ready."""

    def first(self, calls: Sequence[Call]) -> Call:
        """Waits for one of the calls to end. Raises LostError if any role is lost meanwhile."""

    def stop(self) -> None:
        """Ends every role."""


def results(host: Host, calls: Sequence[Call]) -> list[Any]:
    """Waits for all the calls, but raises as soon as one fails."""
    answers, waiting = {}, list(calls)
    while waiting:
        waiting.remove(call := host.first(waiting))
        answers[call] = call.result()
    return [answers[call] for call in calls]


@dataclass(frozen=True, eq=False)
class _Answered:
    answer: Any

    def result(self) -> Any:
        return self.answer


@dataclass(frozen=True)
class LocalRole:
    role: object

    def call(self, method: str, *arguments: Any) -> Call:
        return _Answered(getattr(self.role, method)(*arguments))


class OneProcess:
    """Trainers take turns of one step, so that every run gives the same result."""

    turn_seconds = 0.0

    def start(self, makers: dict[str, Callable[[], object]]) -> list[Role]:
        return [LocalRole(make()) for make in makers.values()]

    def first(self, calls: Sequence[Call]) -> Call:
        return calls[0]

    def stop(self) -> None:
        pass
