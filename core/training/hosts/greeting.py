"""How two sides begin to talk: they check that they run one release, with the same settings."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from ...errors import InputError
from ...options.declaration import flag_name
from .tls_connections import Connection

# The limit for a message that holds neither tensors nor ids.
SMALL_BYTES = 2**16

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]


class Message(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


_Hello = TypeVar("_Hello", bound=Message)


class Version(Message, frozen=True):
    number: int


def send_hello(connection: Connection, version: int, hello: Message) -> None:
    """The version goes first and alone, so that every release can read it."""
    connection.send(Version(version))
    connection.send(hello)


def receive_hello(
    connection: Connection, version: int, kind: type[_Hello], seconds: float | None
) -> _Hello:
    if connection.receive(Version, SMALL_BYTES, seconds).number != version:
        cause = f"{connection.peer} runs a release of ampify that talks otherwise."
        raise InputError(cause, "Install the same release on all sides.")
    return connection.receive(kind, SMALL_BYTES, seconds)


def check_settings(sides: Mapping[str, Mapping[str, object]]) -> None:
    """`sides` has the options of two sides, by their names."""
    ours, theirs = sides.values()
    if differing := [setting for setting in ours if ours[setting] != theirs[setting]]:
        spelled = (
            f"{side} has {', '.join(_spelled(name, values[name]) for name in differing)}"
            for side, values in sides.items()
        )
        raise InputError(f"the settings differ: {'; '.join(spelled)}.", "Give all sides the same.")


def _spelled(setting: str, value: object) -> str:
    flag = flag_name(setting)
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value}"
