"""Virtual environments outside the checkout."""

import subprocess

from .command import Outcome


def succeed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Environment:
    def __init__(self, python, folder, beside=None):
        """It also sees the packages of `beside`, which saves installing Paddle again."""
        succeed(python, "-m", "venv", folder)
        self.folder, self.bin = folder, folder / "bin"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        if beside:
            (self.packages / "beside.pth").write_text(str(beside.packages))

    def install(self, url, extra=None):
        succeed(self.bin / "pip", "uninstall", "--yes", "ampify")
        name = f"ampify[{extra}]" if extra else "ampify"
        succeed(self.bin / "pip", "install", "--no-compile", f"{name} @ {url}")

    def ampify(self, *arguments):
        command = [self.bin / "ampify", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder)
        return Outcome(done.returncode, done.stdout, done.stderr)
