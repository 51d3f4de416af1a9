"""Virtual environments outside the checkout, filled by uv."""

import os
import subprocess
import sys
from pathlib import Path

from .command import Outcome


def succeed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return succeed(sys.executable, "-m", "uv", "--quiet", *arguments)


def interpreter(version):
    """What to ask uv for. It finds or downloads any version, but does not look among pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    return max(pyenv.glob(f"versions/{version}.*/bin/python"), default=version)


class Environment:
    def __init__(self, version, resolution, clone, wheel, folder):
        """`resolution` is uv's: highest, or lowest-direct for the least that `clone` declares."""
        uv("venv", "--python", interpreter(version), folder)
        self.folder, self.bin = folder, folder / "bin"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        self._resolution, self._clone, self._wheel = resolution, clone, wheel

    def hold(self, *extras):
        """Leaves it with ampify and those extras, as if nothing else had ever been installed."""
        install = ["pip", "install", "--python", self.bin / "python"]
        uv(
            *install,
            *("--exact", "--upgrade", "--only-binary", ":all:", "--resolution", self._resolution),
            *("--requirements", self._clone / "pyproject.toml"),
            *(f"--extra={extra}" for extra in extras),
        )
        uv(*install, "--no-deps", self._wheel)

    def ampify(self, *arguments):
        done = subprocess.run([self.bin / "ampify", *arguments], capture_output=True, text=True)
        return Outcome(done.returncode, done.stdout, done.stderr)
