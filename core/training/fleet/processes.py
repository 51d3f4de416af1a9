"""Runs roles as processes of their own, and stops them all when one of them fails."""

import ctypes
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

from ...errors import AmpifyError, RunError
from ...execution.failures import SEE_LOG, as_ampify_error, death, log_tail

# A role is given a function through which it tells its launcher how far it is.
Tell = Callable[[Any], None]
Role = Callable[[Tell], Any]

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.2


class _Process:
    """Forked, so that Paddle is imported once for all roles."""

    def __init__(self, name: str, role: Role) -> None:
        self.name = name
        self._scratch = tempfile.TemporaryDirectory(prefix="ampify-")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
        self.channel, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._serve, args=(role, theirs, os.getpid()))
        self._process.start()
        theirs.close()

    def _serve(self, role: Role, channel: Connection, launcher: int) -> None:
        # A server runs no Python while it listens, so only the kernel can end it with its launcher.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # A role that is killed cannot remove its own files.
        tempfile.tempdir = self._scratch.name
        if not os.environ.get("AMPIFY_DEBUG"):
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)

        def tell(news: Any) -> None:
            channel.send(("raised" if isinstance(news, AmpifyError) else "told", news))

        try:
            if os.getppid() == launcher:
                channel.send(("returned", role(tell)))
        except Exception as error:
            traceback.print_exc()
            tell(as_ampify_error(error))
        finally:
            sys.stderr.flush()
            os._exit(0)

    def loss(self) -> RunError:
        self._process.join()
        code = self._process.exitcode or 0
        log = "" if code in (-signal.SIGKILL, -signal.SIGTERM) else log_tail(self._log)
        failed_check = re.search(r"Check failed: .*", log)
        cause = death(self.name, code, failed_check[0] if failed_check else log)
        return RunError(cause, f"The job has been stopped. {SEE_LOG}")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._scratch.cleanup()
        self._log.close()
        self.channel.close()


class Group:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._running: dict[Any, _Process] = {}
        self.results: dict[str, Any] = {}

    def start(self, roles: Mapping[str, Role]) -> None:
        for name, role in roles.items():
            process = _Process(name, role)
            self._stack.callback(process.stop)
            self._running[process.channel] = process

    def poll(self, seconds: float = _POLL_SECONDS) -> list[tuple[str, Any]]:
        """What the roles told, by name. Raises if one has failed."""
        news = []
        ready = wait(list(self._running), seconds)
        # In order of starting: a server's death is the cause of its trainers', not the reverse.
        for channel in [channel for channel in self._running if channel in ready]:
            process = self._running[channel]
            try:
                word, content = channel.recv()
            except (EOFError, OSError):
                raise process.loss() from None
            if word == "raised":
                raise type(content)(f"{process.name}: {content.cause}", content.remedy)
            if word == "told":
                news.append((process.name, content))
            else:
                self.results[self._running.pop(channel).name] = content
        return news


@contextmanager
def process_group() -> Iterator[Group]:
    with ExitStack() as stack:
        yield Group(stack)
