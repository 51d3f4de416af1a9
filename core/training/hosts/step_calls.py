"""The calls that every step makes, over ZeroMQ: one through Ray costs more than a small step.

Only typed arrays and plain values cross, and only from a peer that has the role's password. As
with Ray's own calls nothing is encrypted, so a cluster that uses TLS does not use these.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import Thread
from typing import Any, NamedTuple, get_type_hints

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator

from ...errors import AmpifyError, CheckError, InputError, RunError
from .array_messages import decoded, encoded
from .host import EACH_STEP

_CONNECT_MILLISECONDS = 5000
_USER = "ampify"
_ERRORS = {kind.__name__.encode(): kind for kind in (CheckError, InputError, RunError)}

Method = Callable[..., object]


class Endpoint(NamedTuple):
    address: str
    password: str


def listen(host: str, answer: Callable[[Method, Any], object]) -> Endpoint:
    """Answers on a thread of its own, for as long as the process lives.

    `answer` is given a method of `EACH_STEP` and its one argument, and may return an error.
    """
    context, password = zmq.Context(), secrets.token_hex(32)
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_plain(passwords={_USER: password})
    socket = context.socket(zmq.REP)
    socket.plain_server, socket.ipv6 = True, ":" in host
    socket.bind(f"tcp://[{host}]:*" if socket.ipv6 else f"tcp://{host}:*")

    def serve(authenticator: ThreadAuthenticator) -> None:
        while True:
            name, data = socket.recv_multipart(copy=False)
            if (method := EACH_STEP.get(name.bytes.decode())) is None:
                socket.send(b"")  # `connect` only wants to hear something
                continue
            try:
                found = answer(method, decoded(data.buffer, _types(method)[0]))
            except msgspec.DecodeError as error:
                found = RunError(f"a role sent a message that makes no sense: {error}.")
            if isinstance(found, AmpifyError):
                kind, found = type(found).__name__.encode(), (found.cause, found.remedy)
            else:
                kind = b""
            socket.send_multipart([kind, encoded(found)])

    address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
    Thread(target=serve, args=[authenticator], daemon=True).start()
    return Endpoint(address, password)


class Caller:
    """One role's socket to another. Each answer must be taken before the next call."""

    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket

    def call(self, method: Method, argument: object) -> "Caller":
        self._answer_type = _types(method)[1]
        self._socket.send_multipart([method.__name__.encode(), encoded(argument)])
        return self

    def result(self) -> Any:
        """It waits for ever for a lost role: the driver notices that loss, and ends this one."""
        kind, data = self._socket.recv_multipart(copy=False)
        if kind.bytes:
            raise _ERRORS.get(kind.bytes, RunError)(*decoded(data.buffer, tuple[str, str]))
        return decoded(data.buffer, self._answer_type)


def connect(endpoint: Endpoint) -> Caller | None:
    """None where a firewall lets only Ray's own ports through."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
    socket.plain_username = _USER.encode()
    socket.plain_password = endpoint.password.encode()
    socket.linger, socket.ipv6 = 0, "[" in endpoint.address
    socket.connect(endpoint.address)
    # A socket that has been refused already would wait for ever to send.
    with suppress(zmq.Again):
        socket.send_multipart([b"", b""], zmq.DONTWAIT)
        if socket.poll(_CONNECT_MILLISECONDS):
            socket.recv()
            return Caller(socket)
    socket.close()
    return None


@cache
def _types(method: Method) -> tuple[Any, Any]:
    """Those of its one argument and of its answer."""
    argument, answer = get_type_hints(method).values()
    return argument, answer
