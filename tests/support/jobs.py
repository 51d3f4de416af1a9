"""Jobs of the installed command on a real Ray. A process is known by its working folder."""

import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from .command import INSTALLED
from .paths import ROOT
from .splitting import INIT

PAUSING = f"{ROOT / 'tests' / 'support' / 'batches.py'}:pausing"
CHECKPOINTS = ["--checkpoint", "run", "--checkpoint-every", 5]


def processes(folder):
    """The title of each process that works in `folder`, by id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cwd").readlink() == folder:
                found[int(path.name)] = (path / "cmdline").read_text()
    return found


def roles(folder):
    """The id of each role's process, by the role's name."""
    titles = processes(folder).items()
    return {
        title.removeprefix("ray::").partition(".")[0].strip("\0 "): pid
        for pid, title in titles
        if title.startswith(("ray::server", "ray::trainer", "ray::stage", "ray::party"))
    }


def wait_until(holds, seconds):
    end = time.monotonic() + seconds
    while not holds() and time.monotonic() < end:
        time.sleep(0.1)
    return holds()


@contextmanager
def paused_job(folder, *arguments, prefix=()):
    """A job whose first trainer waits before its 13th step, until the file `resumed` is made."""
    options = ["--data", PAUSING, "--steps", 20, "--init", INIT, "--save", "end.npz", "--json"]
    command = map(str, [*prefix, INSTALLED, "train", "split", *options, *arguments])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(command), cwd=folder, **pipes) as job:
        try:
            wait_until(lambda: (folder / "paused").exists() or job.poll() is not None, 300)
            assert job.poll() is None, job.stderr.read()
            yield job
        finally:
            job.kill()
