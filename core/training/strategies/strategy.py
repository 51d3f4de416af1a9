"""The interface through which the driver steps a job. Each mode is one `Strategy`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ...data.position import Cursor
from ...partition.split import Split
from ..hosts.host import Host
from ..job import Batches, Job, Step
from ..result import Details
from ..roles.split_roles import Roles

_Split = TypeVar("_Split", bound=Split, covariant=True)
# Whether the job has been asked to end as soon as a checkpoint can be written.
IsStopping = Callable[[], bool]


@dataclass(frozen=True)
class Summary:
    """What a strategy adds to the result."""

    details: Details = field(default_factory=lambda: Details())
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


class Strategy(Protocol):
    """Making one starts its roles."""

    @property
    def roles(self) -> Roles: ...

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        """The steps of each update, until every trainer has reached `until` or its data's end.

        An update without steps is one that the job has made without this command's trainers.
        """

    def settle(self) -> None:
        """Merges what trainers keep to themselves between runs, before it is written anywhere."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        """Between runs, scores each batch of `data` in test mode, and changes nothing.

        Each trainer ends with its cursor.
        """

    def cursors(self) -> Sequence[Cursor]:
        """How far each trainer has read, after `run`."""

    def summary(self) -> Summary: ...


@dataclass(frozen=True)
class Deployment(Generic[_Split]):
    """A split, and the host on which its roles are to run."""

    job: Job
    split: _Split
    host: Host
