"""Ports: finding free ones, waiting for the servers', and noticing when a peer has gone."""

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ...errors import RunError
from ...partition.fleet.fleet_plan import host_and_port

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 5
_PAUSE_SECONDS = 0.05
_ESTABLISHED = "01"


def free_endpoints(count: int) -> tuple[str, ...]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return tuple(f"{_LOOPBACK}:{server.getsockname()[1]}" for server in held)


def resolved(endpoint: str) -> str:
    host, port = host_and_port(endpoint)
    try:
        return f"{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError) as error:
        raise RunError(f"{host} has no IPv4 address: {error}.", "Check the endpoints.") from None


def check_can_listen(endpoint: str) -> None:
    """Paddle's server would only log the failure, and return as if it had been stopped."""
    try:
        socket.create_server(host_and_port(endpoint)).close()
    except OSError as error:
        cause = f"cannot listen on {endpoint}: {error.strerror or error}."
        raise RunError(cause, "Give this server a free port on one of its own addresses.") from None


def connect(endpoint: str) -> socket.socket | None:
    with suppress(OSError):
        connection = socket.create_connection(host_and_port(endpoint), _CONNECT_SECONDS)
        # Linux may connect a socket to itself, where nothing listens on a port that it hands out.
        if connection.getsockname() != connection.getpeername():
            return connection
        connection.close()
    return None


def is_listening(endpoint: str) -> bool:
    connection = connect(endpoint)
    if connection:
        connection.close()
    return connection is not None


def has_clients(endpoint: str) -> bool:
    """Whether anything is connected to this endpoint of our own."""
    port = f":{host_and_port(endpoint)[1]:04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    return any(row[1].endswith(port) and row[3] == _ESTABLISHED for row in rows)


class ServerWatch:
    """Keeps a connection to each server. Paddle's client sleeps for minutes when one is lost."""

    def __init__(
        self, endpoints: Sequence[str], patience: float, on_loss: Callable[[RunError], None]
    ) -> None:
        deadline = time.monotonic() + patience
        self._names: dict[socket.socket, str] = {}
        for index, endpoint in enumerate(endpoints):
            name = f"server {index} ({endpoint})"
            while (connection := connect(endpoint)) is None:
                if time.monotonic() >= deadline:
                    raise _absent(name, patience)
                time.sleep(_PAUSE_SECONDS)
            # Probes find a server whose machine has vanished without closing anything.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                connection.setsockopt(socket.IPPROTO_TCP, option, 4)
            self._names[connection] = name
        self._expected = threading.Event()
        threading.Thread(target=self._watch, args=(on_loss,), daemon=True).start()

    def expect_stop(self) -> None:
        self._expected.set()

    def _watch(self, on_loss: Callable[[RunError], None]) -> None:
        poller = select.poll()
        for connection in self._names:
            poller.register(connection, select.POLLIN)
        closed = poller.poll()[0][0]
        if not self._expected.is_set():
            name = next(name for c, name in self._names.items() if c.fileno() == closed)
            on_loss(RunError(f"{name} is lost.", "See that server's output, and start again."))


def _absent(name: str, patience: float) -> RunError:
    if patience:
        cause = f"{name} has not started in {patience:g} s."
        return RunError(cause, "Check that it is running, or allow it longer with --timeout.")
    return RunError(f"{name} is not listening.", "Start it first, or drop --no-launch-barrier.")
