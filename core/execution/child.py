"""Runs a function in a fresh process, so that Paddle's crashes and noise stay there."""

import ctypes
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import IO, Any, TypeVar

from ..errors import RunError
from ..progress import Advance, Progress
from .failures import SEE_LOG, CrashError, as_ampify_error, death, log_tail
from .stopping import StopSignals, interrupt_main_thread, stop_request

Result = TypeVar("Result")
# A word that says what kind of message it is, and its content.
_Message = tuple[str, Any]

# The parent's search path replaces the child's, which would start with the working directory.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# How long an interrupted child may spend in its `finally` clauses.
_GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1
# On Windows a signal does not interrupt a wait, so its handler runs only between two of them.
_WAIT_SECONDS = 0.1


def run_in_child(
    function: Callable[..., Result],
    /,
    *args: Any,
    progress: Progress | None = None,
    signals: StopSignals | None = None,
    environment: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> Result:
    """Returns `function(*args, **kwargs)`, given `progress=` too where that is not None.

    The function must be importable, and its arguments and result picklable: pass paths or
    bytes, not programs. Whatever it raises arrives as an AmpifyError. With `signals`, SIGTERM and
    Ctrl-C become the child's `stop_request`. `environment` has defaults for its variables.
    """
    request = pickle.dumps((function, args, kwargs, progress is not None))
    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("AMPIFY_DEBUG") else log,
            start_new_session=True,
            creationflags=_windows_flags(),
            env={**environment, **os.environ} if environment else None,
        )
        assert child.stdin and child.stdout
        try:
            messages = _messages(child.stdout)
            with suppress(OSError):  # the child has died, which its messages will show
                child.stdin.write(request)
                child.stdin.flush()
            if signals:
                stack.enter_context(signals.forwarded(child.stdin))
            word, content = _listen(messages, progress or Progress())
        finally:
            _stop(child)
        if word == "lost" and signals and signals.received:
            raise KeyboardInterrupt
        if word == "lost":
            raise _crash(child.returncode, log, content)
    if word == "raised":
        raise content
    result: Result = content
    return result


def _windows_flags() -> int:
    """As a new session does elsewhere, they keep the terminal's Ctrl-C from the child."""
    if sys.platform != "win32":
        return 0
    if os.environ.get("AMPIFY_DEBUG"):
        return subprocess.CREATE_NEW_PROCESS_GROUP  # on this console, so that it can write to it
    # A hidden console of its own, since Ray ends its processes through one and a service has none.
    return subprocess.CREATE_NO_WINDOW


def _messages(channel: IO[bytes]) -> "queue.SimpleQueue[_Message]":
    """What the child sends, and then "lost". A thread reads the channel, and closes it."""
    messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()

    def read() -> None:
        with channel:
            try:
                while True:
                    messages.put(pickle.load(channel))
            except (EOFError, pickle.UnpicklingError):
                messages.put(("lost", None))
            except Exception as error:
                messages.put(("raised", error))

    threading.Thread(target=read, daemon=True).start()
    return messages


def _listen(messages: "queue.SimpleQueue[_Message]", progress: Progress) -> _Message:
    """Relays progress until the child's last word, which is "lost" with its activity if it dies."""
    doing = ""
    tasks: dict[int, tuple[ExitStack, Advance]] = {}
    try:
        while True:
            try:
                word, content = messages.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                continue
            if word == "lost":
                return "lost", doing
            if word == "begin":
                stack = ExitStack()
                tasks[content[0]] = (stack, stack.enter_context(progress.task(*content[1:])))
            elif word == "advance":
                tasks[content[0]][1](content[1], status=content[2])
            elif word == "activity":
                doing = content
            elif word == "end":
                tasks.pop(content)[0].close()
            else:
                return word, content
    finally:
        for stack, _ in reversed(tasks.values()):
            stack.close()


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Closing its input tells the child to stop, just as the parent's death would."""
    try:
        assert child.stdin
        with suppress(OSError):
            child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
    finally:
        _kill_group(child.pid)
        child.wait()


def _kill_group(leader: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            # There Ray ties its processes to the one that started them.
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends, even while it runs no Python."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _crash(code: int, log: IO[bytes], doing: str) -> RunError:
    process = f"the process that was {doing}" if doing else "the process that runs Paddle"
    if code == -9:
        # What a process said last has no bearing on its being killed.
        remedy = "It may have run out of memory; try smaller inputs."
        return RunError(death(process, code, ""), remedy)
    remedy = f"Check that this Paddle release runs the original model. {SEE_LOG}"
    return CrashError(death(process, code, log_tail(log)), remedy, doing)


@contextmanager
def activity(text: str) -> Iterator[None]:
    """Tells the parent what this child is doing, such as "running the model", for a crash."""
    relay = _Relay.current
    if relay is None:
        yield
        return
    before = relay.activity
    try:
        relay.announce(text)
        yield
    finally:
        relay.announce(before)


class _Relay(Progress):
    # None outside a child.
    current: "_Relay | None" = None

    def __init__(self, channel: IO[bytes]) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._keys = count()
        self.activity = ""

    def announce(self, activity: str) -> None:
        self.activity = activity
        self.send("activity", activity)

    def send(self, word: str, content: Any) -> None:
        data = pickle.dumps((word, content))
        with self._lock, suppress(OSError):  # the parent has gone, which `_watch` sees
            self._channel.write(data)
            self._channel.flush()

    @contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Advance]:
        key = next(self._keys)
        self.send("begin", (key, title, total))
        try:
            yield lambda amount=1, /, status="": self.send("advance", (key, amount, status))
        finally:
            self.send("end", key)


def serve() -> None:
    """The child's side."""
    lifeline, relay = os.fdopen(os.dup(0), "rb"), _Relay(os.fdopen(os.dup(1), "wb"))
    _Relay.current = relay
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A long program is millions of objects, which the default has the collector walk too often.
    gc.set_threshold(50_000)
    try:
        function, args, kwargs, has_progress = pickle.load(lifeline)
        threading.Thread(target=_watch, args=(lifeline.fileno(),), daemon=True).start()
        if has_progress:
            kwargs["progress"] = relay
        relay.send("returned", function(*args, **kwargs))
    except Exception as error:
        traceback.print_exc()
        relay.send("raised", as_ampify_error(error))
    except KeyboardInterrupt:
        _kill_group(os.getpid())
    finally:
        # Paddle's destructors are slow, and some of them crash.
        os._exit(0)


def _watch(lifeline: int) -> None:
    while os.read(lifeline, 1):
        stop_request.make()
    interrupt_main_thread()
    time.sleep(_GRACE_SECONDS)
    _kill_group(os.getpid())
