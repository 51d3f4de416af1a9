"""Runs roles as processes of their own, and stops them all when one of them fails."""

import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from ...data.position import Cursor
from ...errors import AmpifyError, RunError
from ...execution.child import die_with_parent
from ...execution.failures import SEE_LOG, as_ampify_error, death, log_tail
from ...formats.tensors import Array
from ..job import Step


class FinalParameter(NamedTuple):
    name: str
    array: Array


# What a role tells its launcher. None ends a stretch of its work: joining, stepping or saving.
RoleReport = Step | Cursor | FinalParameter | None
SendReport = Callable[[RoleReport | AmpifyError], None]
Work = Callable[[SendReport], None]

_ENDED = "ended"
_POLL_SECONDS = 0.2


class _Process:
    """Forked, so that Paddle is imported once for all roles."""

    def __init__(self, name: str, work: Work) -> None:
        self.name = name
        self._scratch = tempfile.TemporaryDirectory(prefix="ampify-")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
        self.channel, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._serve, args=(work, theirs, os.getpid()))
        self._process.start()
        theirs.close()

    def _serve(self, work: Work, channel: Connection, launcher: int) -> None:
        # A server runs no Python while it listens, so only the kernel can end it with its launcher.
        die_with_parent()
        # A role that is killed cannot remove its own files.
        tempfile.tempdir = self._scratch.name
        if not os.environ.get("AMPIFY_DEBUG"):
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)
        try:
            if os.getppid() == launcher:
                work(channel.send)
                channel.send(_ENDED)
        except Exception as error:
            traceback.print_exc()
            channel.send(as_ampify_error(error))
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


class RoleProcesses:
    def __init__(self) -> None:
        self._processes: list[_Process] = []
        self._inbox: list[tuple[str, RoleReport]] = []
        self.ended: set[str] = set()

    def start(self, name: str, work: Work) -> None:
        self._processes.append(_Process(name, work))

    def receive(self, *names: str) -> tuple[str, RoleReport]:
        """The next report of one of these roles."""
        while True:
            for position, (name, _) in enumerate(self._inbox):
                if name in names:
                    return self._inbox.pop(position)
            self.poll()

    def poll(self, seconds: float = _POLL_SECONDS) -> None:
        """Raises if a role has failed."""
        running = [process for process in self._processes if process.name not in self.ended]
        ready = wait([process.channel for process in running], seconds)
        # In order of starting: a server's death is the cause of its trainers', not the reverse.
        for process in (process for process in running if process.channel in ready):
            try:
                report = process.channel.recv()
            except (EOFError, OSError):
                raise process.loss() from None
            if isinstance(report, AmpifyError):
                raise type(report)(f"{process.name}: {report.cause}", report.remedy)
            if report == _ENDED:
                self.ended.add(process.name)
            else:
                self._inbox.append((process.name, report))

    def close(self) -> None:
        while self._processes:
            self._processes.pop().stop()
