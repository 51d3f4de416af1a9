"""Connections between organisations: typed messages over gRPC, with mutual TLS and no other mode.

One side listens and the other dials; then both may send. Nothing is ever called on a peer's behalf:
the receiver names the types that it expects next, and the most bytes that it will take.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Condition, Event, Thread
from typing import Any, TypeVar

import grpc
import msgspec

from ...errors import RunError
from .array_messages import decoded, encoded
from .certificates import Credentials
from .host import LostError

_Message = TypeVar("_Message")

_SERVICE, _METHOD = "ampify.Peer", "Exchange"
# A message is a frame that holds its length, and then its bytes in frames of at most this size.
_FRAME_BYTES = 2**20
_LENGTH_BYTES = 8
# How many frames a peer may send ahead. Then gRPC's flow control holds it up.
_FRAMES_AHEAD = 8
# How often a wait looks up, so that Ctrl-C is noticed on every platform.
_POLL_SECONDS = 0.2
_FLUSH_SECONDS = 5


class PeerLostError(LostError):
    """The peer has stopped, cannot be reached, or has been silent for too long."""

    def __init__(self, cause: str, remedy: str = "", role: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.role = role


class ProtocolError(RunError):
    """The peer has sent what ampify never would."""


def violation(peer: str, what: str) -> ProtocolError:
    """`what` must not quote the message: that is the peer's text, and the error is shown."""
    remedy = f"Nothing of it was used. Check that {peer} runs the same release of ampify."
    return ProtocolError(f"{peer} sent {what}.", remedy)


class Connection:
    """Messages to and from one peer, in order. One thread may send while another receives."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        # None ends each of them.
        self._outgoing: Queue[bytes | None] = Queue()
        self._incoming: Queue[bytes | None] = Queue(_FRAMES_AHEAD)
        self._is_closed, self._has_ended = Event(), Event()

    @property
    def is_open(self) -> bool:
        """Once it is not, the messages that came before can still be received."""
        return not (self._is_closed.is_set() or self._has_ended.is_set())

    def send(self, message: object) -> None:
        """Neither waits nor fails: a lost peer shows in `receive`."""
        data = encoded(message)
        self._outgoing.put(len(data).to_bytes(_LENGTH_BYTES, "big"))
        for start in range(0, len(data), _FRAME_BYTES):
            self._outgoing.put(data[start : start + _FRAME_BYTES])

    def receive(
        self, kind: type[_Message], most_bytes: int, seconds: float | None = None
    ) -> _Message:
        """The next message, which must be a `kind`: a tagged `msgspec.Struct`, or a union of them.

        Without `seconds` it waits for as long as the peer's machine answers gRPC's pings. After
        an error, the connection is good only for closing.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        header = self._next_frame(deadline)
        length = int.from_bytes(header[:_LENGTH_BYTES], "big")
        data = bytearray()
        if len(header) != _LENGTH_BYTES:
            raise violation(self.peer, "a malformed message")
        if length > most_bytes:
            what = f"a message of {length:,} bytes, where at most {most_bytes:,} are expected"
            raise violation(self.peer, what)
        while len(data) < length:
            data += (frame := self._next_frame(deadline))
            if not frame or len(data) > length:
                raise violation(self.peer, "a malformed message")
        try:
            return decoded(memoryview(data), kind)
        except (msgspec.DecodeError, ValueError, OverflowError, RecursionError):
            raise violation(self.peer, "a malformed or unexpected message") from None

    def close(self) -> None:
        """Gives what has been sent a few seconds to leave."""
        if not self._is_closed.is_set():
            self._abandon()
            self._has_ended.wait(_FLUSH_SECONDS)

    def _abandon(self) -> None:
        self._is_closed.set()
        self._outgoing.put(None)

    def _next_frame(self, deadline: float | None) -> bytes:
        while True:
            has_ended = not self.is_open
            with suppress(Empty):
                if (frame := self._incoming.get(not has_ended, _POLL_SECONDS)) is not None:
                    return frame
                has_ended = True
            if has_ended:
                cause = f"{self.peer} has stopped, or the connection to it is lost."
                raise PeerLostError(cause, f"The output of {self.peer} may say why.", self.peer)
            if deadline is not None and time.monotonic() > deadline:
                cause = f"{self.peer} has not answered in time."
                raise PeerLostError(cause, "Raise --timeout if it is only slow.", self.peer)

    def _frames_to_send(self) -> Iterator[bytes]:
        return iter(self._outgoing.get, None)

    def _take_in(self, frames: Iterator[bytes]) -> None:
        """Runs in a thread of its own, until the stream ends."""
        with suppress(grpc.RpcError):
            for frame in frames:
                while not self._is_closed.is_set():
                    with suppress(Full):
                        self._incoming.put(frame, timeout=_POLL_SECONDS)
                        break
        self._has_ended.set()
        self._outgoing.put(None)
        with suppress(Full):
            self._incoming.put_nowait(None)


class Listener:
    """Takes one connection from each peer that has a certificate in `credentials`.

    Anyone else fails the TLS handshake. A peer that dials again replaces its earlier connection.
    """

    def __init__(self, address: str, credentials: Credentials, timeout: float) -> None:
        """`timeout` is for how many seconds a peer's machine may leave a ping unanswered."""
        self._credentials, self._arrival = credentials, Condition()
        self._latest: dict[str, Connection] = {}
        self._waiting: dict[str, Connection] = {}
        handler = {_METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        streams = 2 * len(credentials.peers) + 2
        self._server = grpc.server(
            ThreadPoolExecutor(streams),
            [grpc.method_handlers_generic_handler(_SERVICE, handler)],
            options=[*_settings(timeout), ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=streams,
        )
        tls = grpc.ssl_server_credentials(
            [(credentials.key, credentials.own.pem)],
            b"".join(peer.pem for peer in credentials.peers.values()),
            require_client_auth=True,
        )
        try:
            self.port: int = self._server.add_secure_port(address, tls)
        except RuntimeError:
            remedy = "Give --listen an address of this machine, and a port that is free."
            raise RunError(f"ampify cannot listen on {address}.", remedy) from None
        self._server.start()

    def accept(self, seconds: float) -> Connection | None:
        """The next peer that has dialled, or None if none does in that time."""
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._waiting, seconds):
                return None
            return self._waiting.pop(next(iter(self._waiting)))

    def close(self) -> None:
        """Also closes the connections."""
        with self._arrival:
            for connection in self._latest.values():
                connection._abandon()
        self._server.stop(_FLUSH_SECONDS).wait()

    def _serve(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        shown = context.auth_context().get("x509_pem_cert")
        peer = self._credentials.peer_with(shown[0]) if shown else None
        if peer is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "")
            return
        connection = Connection(peer)
        Thread(target=connection._take_in, args=(frames,), daemon=True).start()
        with self._arrival:
            if earlier := self._latest.get(peer):
                earlier._abandon()
            self._latest[peer] = self._waiting[peer] = connection
            self._arrival.notify_all()
        # It tells the peer that it has been let in.
        yield b""
        yield from connection._frames_to_send()


def dial(
    peer: str,
    address: str,
    credentials: Credentials,
    timeout: float,
    on_failure: Callable[[str], None] = lambda reason: None,
) -> Connection:
    """Tries for `timeout` seconds, whatever answers meanwhile. `on_failure` hears each reason."""
    deadline, certificate = time.monotonic() + timeout, credentials.peers[peer]
    # Its issuers are not trusted: they could give another holder the same name.
    trusted = certificate.holders_pem
    tls = grpc.ssl_channel_credentials(trusted, credentials.key, credentials.own.pem)
    options = [
        *_settings(timeout),
        ("grpc.ssl_target_name_override", certificate.subject),
        # Only that address is contacted: no proxy, and no configuration from the DNS.
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    reason = _NO_ANSWER
    while True:
        channel = grpc.secure_channel(f"dns:///{address}", tls, options)
        attempt = _Attempt(Connection(peer), channel)
        while not attempt.is_decided.wait(_POLL_SECONDS):
            if time.monotonic() > deadline:
                channel.close()
        if attempt.failure is None:
            return attempt.connection
        # A peer that has refused and then given up must not hide why.
        reason = reason if attempt.failure == _NO_ANSWER else attempt.failure
        on_failure(reason)
        if time.monotonic() > deadline:
            raise PeerLostError(
                f"{peer} was not reached at {address} within {timeout:g} s: {reason}.",
                "Start it within --timeout, and check both sides' addresses and certificates.",
                peer,
            )
        time.sleep(_POLL_SECONDS)


_NO_ANSWER = "nothing answers there"


class _Attempt:
    """Opens the stream in a thread, which then serves the connection for as long as it lasts."""

    def __init__(self, connection: Connection, channel: Any) -> None:
        self.connection, self.is_decided = connection, Event()
        self.failure: str | None = _NO_ANSWER
        exchange = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        frames = exchange(connection._frames_to_send())
        Thread(target=self._run, args=(channel, frames), daemon=True).start()

    def _run(self, channel: Any, frames: Iterator[bytes]) -> None:
        with channel:
            try:
                if next(frames, None) == b"":
                    self.failure = None
            except grpc.RpcError as error:
                self.failure = _reason(error)
            self.is_decided.set()
            self.connection._take_in(iter(()) if self.failure else frames)


def _reason(error: Any) -> str:
    details = (error.details() or "").lower()
    if "verif" in details:
        return "what answers there has another certificate than --peer-cert gives"
    if "resolv" in details or "lookup" in details:
        return "that host name is not known"
    refusals = ("handshake", "ssl", "socket closed", "stream removed", "reset by peer", "pipe")
    if error.code() == grpc.StatusCode.UNAUTHENTICATED or any(word in details for word in refusals):
        return "it does not accept this side's --cert"
    return _NO_ANSWER


def _settings(timeout: float) -> list[tuple[str, Any]]:
    """gRPC answers pings in threads of its own, so a peer that is only busy is not lost."""
    milliseconds = min(int(timeout * 1000), 2**31 - 2)
    return [
        ("grpc.max_receive_message_length", _FRAME_BYTES),
        ("grpc.keepalive_time_ms", 2000),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
    ]
