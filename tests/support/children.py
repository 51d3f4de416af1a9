"""Functions for a child process, which cannot import a test module."""

import os
import signal
import sys
import time
from pathlib import Path

from ampify.core.errors import InputError
from ampify.core.execution.session import Session


def noisy_sum(a, b, progress):
    os.write(1, b"noise")
    os.write(2, b"noise")
    with progress.task("Adding", 2) as advance:
        advance(2, status="done")
    return a + b


def refuse():
    raise InputError("it is bad.", "Mend it.")


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def without_paddle():
    sys.modules["paddle"] = None
    Session()


def linger(pid_file):
    Path(pid_file).write_text(f"{os.getpid()}\n")
    time.sleep(120)
