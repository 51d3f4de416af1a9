"""The options with which a party, a federated client or its server reaches the others."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from .declaration import Options, flag_name, option
from .parsers import Parser, number, path, text, texts

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
_strength = number(float, "off, on, or a number from 0 to 100", lambda n: 0 <= n <= 100)


def address(given: Any) -> str:
    match = _ADDRESS.fullmatch(text(given))
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("Give HOST:PORT, such as 10.0.0.2:7001 or [::1]:7001.")
    return match[0]


def label_privacy(given: Any) -> float:
    """How much noise the label's owner adds, as a multiple of the default."""
    words = {"off": 0.0, "none": 0.0, "false": 0.0, "on": 1.0, "true": 1.0}
    word = str(given).strip().lower()
    return words[word] if word in words else float(_strength(given))


def _by_name(parse: Callable[[Any], Any], form: str) -> Parser:
    """For entries such as bank=bank.pem, or a mapping of the same. Gives the pairs."""

    def parse_all(given: Any) -> tuple[tuple[str, Any], ...]:
        if isinstance(given, Mapping):
            given = list(given.items())
        entries = given if isinstance(given, list | tuple) else [given]
        pairs = [e if isinstance(e, tuple) else texts(e)[0].split("=", 1) for e in entries]
        if any(len(pair) != 2 or not pair[0] for pair in pairs):
            raise ValueError(f"Give {form}.")
        if len({name for name, _ in pairs}) < len(pairs):
            raise ValueError("Give each name once.")
        return tuple((name, parse(value)) for name, value in pairs)

    return parse_all


@dataclass(frozen=True, kw_only=True)
class ConnectionOptions(Options):
    heading = "Between organisations"

    listen: str | None = option(None, address, "Where the others reach this side.", "HOST:PORT")
    cert: Path | None = option(None, path, "This side's TLS certificate.", "FILE")
    key: Path | None = option(None, path, "This side's private key.", "FILE")
    peer: tuple[tuple[str, str], ...] = option(
        (),
        _by_name(address, "NAME=HOST:PORT"),
        "Where another side listens.",
        "NAME=HOST:PORT",
        repeats=True,
    )
    peer_cert: tuple[tuple[str, Path], ...] = option(
        (), _by_name(path, "NAME=FILE"), "Another side's certificate.", "NAME=FILE", repeats=True
    )

    @property
    def files(self) -> list[Path]:
        """Those that are read."""
        return [*filter(None, (self.cert, self.key)), *(file for _, file in self.peer_cert)]

    @property
    def only_listens(self) -> bool:
        return bool(self.listen and not self.peer)

    def require(self, *names: str, who: str) -> None:
        """Refuses to go on without those options."""
        if lacking := [flag_name(name) for name in names if not getattr(self, name)]:
            raise InputError(
                f"{who} needs {', '.join(lacking)}: it talks to the others only with mutual TLS.",
                "`ampify train --help` shows how each is written.",
            )
