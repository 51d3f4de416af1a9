"""SIGTERM and Ctrl-C as a request to stop, which the child may take some time to honour."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import IO

_POLL_SECONDS = 0.05
# `timeout` and some launchers deliver one signal twice, which is no second Ctrl-C.
_ECHO_SECONDS = 1.0
# Windows delivers no SIGTERM. What a scheduler sends there is Ctrl-Break.
_TERMINATE: signal.Signals = getattr(signal, "SIGBREAK", signal.SIGTERM)


def interrupt_main_thread() -> None:
    """Raises KeyboardInterrupt in it, from any thread."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)  # `os.kill` would end the process at once
    else:
        os.kill(os.getpid(), signal.SIGINT)


class StopSignals:
    """The parent's side. `received` is the first signal."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._when = 0.0

    @contextmanager
    def forwarded(self, lifeline: IO[bytes]) -> Iterator[None]:
        """Asks the child to stop. A second Ctrl-C does not wait for that."""

        def forward(number: int, frame: FrameType | None) -> None:
            if self.received is None:
                self.received, self._when = signal.Signals(number), time.monotonic()
                with suppress(OSError, ValueError):
                    os.write(lifeline.fileno(), b"!")
            elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
                raise KeyboardInterrupt

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, _TERMINATE) if is_main else ()
        before = {number: signal.signal(number, forward) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class StopRequest:
    """The child's side. Once it `is_made`, work is interrupted after `grace_seconds`."""

    def __init__(self) -> None:
        self.is_made, self.grace_seconds = False, 0.0

    def make(self, *_: object) -> None:
        if not self.is_made:
            self.is_made = True
            threading.Thread(target=self._insist, daemon=True).start()

    @contextmanager
    def on_sigterm(self) -> Iterator[None]:
        """Some schedulers signal every process of a job, and not just the command."""
        before = signal.signal(_TERMINATE, self.make)
        try:
            yield
        finally:
            signal.signal(_TERMINATE, before)

    def _insist(self) -> None:
        began = time.monotonic()
        while time.monotonic() - began < self.grace_seconds:
            time.sleep(_POLL_SECONDS)
        interrupt_main_thread()


# A signal is sent to a process, so there is one for all of it.
stop_request = StopRequest()
