"""A host on which the loss of a client is noted, and stops nothing while others are left."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ...hosts.host import Answer, Call, Handle, Host, Hosted
from ...job import LostError


class ForgivingHost:
    def __init__(self, host: Host, clients: Collection[str]) -> None:
        self._host, self._clients, self.turn_seconds = host, clients, host.turn_seconds
        # Why, by the client's name.
        self.lost: dict[str, str] = {}

    def forgive(self, error: LostError) -> None:
        """Raises it again for a server, and for the last client."""
        if error.role not in self._clients or {*self.lost, error.role} >= {*self._clients}:
            raise error
        if error.role and error.role not in self.lost:
            self.lost[error.role] = error.cause
            self.release(error.role)

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        return self._host.start(makers)

    def wait_until_ready(self) -> None:
        self._despite_losses(self._host.wait_until_ready)

    def first(self, calls: Sequence[Call[Answer]]) -> Call[Answer]:
        """A call to a client that was lost ends too, and its result raises."""
        return self._despite_losses(lambda: self._host.first(calls))

    def release(self, name: str) -> None:
        self._host.release(name)

    def stop(self) -> None:
        self._host.stop()

    def _despite_losses(self, wait: Callable[[], Answer]) -> Answer:
        while True:
            try:
                return wait()
            except LostError as error:
                self.forgive(error)
