"""A connection from one role straight to another, for the calls that every step makes.

A call through Ray costs more processor time than a small model's step. As with Ray's own calls,
nothing is encrypted, and a message is read only from a peer that has proved to know a secret.
"""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from threading import Thread
from typing import Any, NamedTuple

_CONNECT_SECONDS = 5


class Endpoint(NamedTuple):
    host: str
    port: int
    secret: bytes


def listen(host: str, answer: Callable[[Any], object]) -> Endpoint:
    """Answers each peer's messages on a thread of its own, for as long as the process lives."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener, secret = socket.create_server((host, 0), family=family), secrets.token_bytes(32)

    def serve(peer: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError), _connection(peer) as connection:
            deliver_challenge(connection, secret)
            answer_challenge(connection, secret)
            while True:
                connection.send(answer(connection.recv()))

    def accept() -> None:
        while True:
            Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    Thread(target=accept, daemon=True).start()
    return Endpoint(host, listener.getsockname()[1], secret)


def connect(endpoint: Endpoint) -> Connection | None:
    """None where a firewall lets only Ray's own ports through."""
    try:
        peer = socket.create_connection(endpoint[:2], _CONNECT_SECONDS)
        connection = _connection(peer)
        answer_challenge(connection, endpoint.secret)
        deliver_challenge(connection, endpoint.secret)
    except (OSError, EOFError, AuthenticationError):
        return None
    return connection


def _connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())
