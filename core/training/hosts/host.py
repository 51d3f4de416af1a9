"""What a host does for roles, how they are called, and the host that keeps them in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ...errors import RunError

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
Hosted = TypeVar("Hosted")
_Method = TypeVar("_Method", bound=Callable[..., object])
_Answer = TypeVar("_Answer", covariant=True)
_Hosted = TypeVar("_Hosted", covariant=True)

# The methods that `each_step` has marked, by name.
EACH_STEP: dict[str, Callable[..., object]] = {}


class LostError(RunError):
    """A role's process has died, or no longer answers."""

    # The role's name, where that is known.
    role: str | None = None


class Call(Protocol[_Answer]):
    def result(self) -> _Answer:
        """Waits for the answer, and raises what the role raised."""


class Handle(Protocol[_Hosted]):
    """The way to one role: `handle.call(Server.read, name, 0, 1)`."""

    def call(
        self,
        method: Callable[Concatenate[_Hosted, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Call[Answer]:
        """Does not wait. A role takes one call at a time, and one caller's in order.

        Only a method marked `each_step` may overtake calls whose answers were not taken.
        """


class Host(Protocol):
    # How long a trainer that waits for no other may run before it reports.
    turn_seconds: float

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        """Begins to start a role under each name."""

    def wait_until_ready(self) -> None: ...

    def first(self, calls: Sequence[Call[Answer]]) -> Call[Answer]:
        """Waits for one of the calls to end. Raises LostError if any role is lost meanwhile."""

    def release(self, name: str) -> None:
        """Ends one role, whose loss then raises only in the calls to it."""

    def stop(self) -> None:
        """Ends every role."""


@contextmanager
def needing_parties_extra() -> Iterator[None]:
    """Around the import of what connects organisations, whose packages are optional."""
    try:
        yield
    except ImportError as error:
        cause = f"talking to peers needs a package that does not load: {error}."
        raise RunError(cause, "Install ampify with its `parties` extra.") from error


def each_step(method: _Method) -> _Method:
    """Marks a method that a host may give a faster way.

    It takes and gives one message of plain values and arrays, and its callers take each answer
    before they call that role again.
    """
    EACH_STEP[method.__name__] = method
    return method


def bound(hosted: object, method: Callable[..., Answer]) -> Callable[..., Answer]:
    """The method as the role's own class has it, or a plain function with the role first."""
    return partial(getattr(type(hosted), method.__name__, method), hosted)


def results(host: Host, calls: Sequence[Call[Answer]]) -> list[Answer]:
    """Waits for all the calls, but raises as soon as one fails."""
    answers, waiting = {}, list(calls)
    while waiting:
        call = host.first(waiting)
        waiting.remove(call)
        answers[call] = call.result()
    return [answers[call] for call in calls]


def ask_all(
    host: Host,
    roles: Sequence[Handle[Hosted]],
    method: Callable[Concatenate[Hosted, Arguments], Answer],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> list[Answer]:
    """Calls the roles side by side, and waits for their answers."""
    return results(host, [role.call(method, *args, **kwargs) for role in roles])


@dataclass(frozen=True, eq=False)
class Answered(Generic[Answer]):
    answer: Answer

    def result(self) -> Answer:
        return self.answer


@dataclass(frozen=True)
class Direct:
    """The handle of a role in this process."""

    hosted: object

    def call(self, method: Callable[..., Answer], *args: Any, **kwargs: Any) -> Call[Answer]:
        return Answered(bound(self.hosted, method)(*args, **kwargs))


class OneProcess:
    """Trainers take turns of one step, so that every run gives the same result."""

    turn_seconds = 0.0

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        return [Direct(make()) for make in makers.values()]

    def wait_until_ready(self) -> None:
        pass

    def first(self, calls: Sequence[Call[Answer]]) -> Call[Answer]:
        return calls[0]

    def release(self, name: str) -> None:
        pass

    def stop(self) -> None:
        pass
