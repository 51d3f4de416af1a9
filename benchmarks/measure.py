"""Times whole processes, and reads their peak memory."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

AMPIFY = Path(sys.executable).with_name("ampify")

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def compile_ampify() -> None:
    """An editable install has no bytecode, and would be timed compiling itself."""
    for package in ("ampify.cli", "ampify.core"):
        for folder in find_spec(package).submodule_search_locations:
            compileall.compile_dir(folder, quiet=1)


def run(command: Command) -> Cost:
    """A child starts with its parent's peak memory, so keep the calling process small."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode()[-2000:]}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)


def alternate(commands: Sequence[Command], rounds: int, output: Path) -> list[Cost]:
    """Runs the commands in turn after a warm-up. Gives each one's median time and worst memory."""
    costs: list[list[Cost]] = [[] for _ in commands]
    for _ in range(rounds + 1):
        for command, found in zip(commands, costs, strict=True):
            subprocess.run(["rm", "-rf", output], check=True)
            found.append(run(command))
    return [
        Cost(statistics.median(c.seconds for c in found[1:]), max(c.megabytes for c in found))
        for found in costs
    ]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
