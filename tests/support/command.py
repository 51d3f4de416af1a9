"""Running the ampify command."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ampify.cli.main import run

INSTALLED = Path(sys.executable).with_name("ampify")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def __post_init__(self):
        assert "could not make sense" not in self.err, self.err

    @property
    def json(self):
        return json.loads(self.out)


def ampify(*arguments):
    """Runs the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = run([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def installed_ampify(*arguments, timeout=300, **settings):
    """Runs the installed command in a process of its own."""
    command = [INSTALLED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **settings)
    return Outcome(done.returncode, done.stdout, done.stderr)


def ended(process):
    out, err = process.communicate(timeout=400)
    return Outcome(process.returncode, out, " ".join(err.split()))


def child_of(pid):
    """nsenter's child is the command, and the command's is the process that trains."""
    return int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(pid)]))
