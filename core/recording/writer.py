"""A recording's folder, which all the processes of a command fill within one set of bounds."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, count
from pathlib import Path

from .identity import Identity

MANIFEST_NAME = "recorded.json"
SCHEMA_VERSION = 1
SETTINGS_NAME = "settings.json"
# Beside the settings: a line for each problem, and for each model a byte for each run not saved.
PROBLEMS_NAME, SKIPPED_FOLDER = "problems.txt", "skipped"


@dataclass(frozen=True)
class Settings:
    folder: str
    # For each model, and for them all.
    max_files: int
    max_bytes: int


class RecordingWriter:
    """`control` is the temporary folder through which `ampify record` and the command talk."""

    def __init__(self, control: Path) -> None:
        self._control = control
        self._settings = Settings(**json.loads((control / SETTINGS_NAME).read_bytes()))
        self._root = Path(self._settings.folder)
        self._folders: dict[Identity, Path] = {}
        self._full: set[Identity] = set()
        self._problems: set[str] = set()

    def has_room(self, model: Identity) -> bool:
        return model not in self._full

    def add(self, model: Identity, npz: bytes | None) -> None:
        """Saves one run's feeds, or counts it as skipped."""
        with self._locked():
            folder = self._folders.get(model) or self._folders.setdefault(model, self._claim(model))
            if npz is not None:
                own = list(folder.glob("*.npz"))
                used = sum(file.stat().st_size for file in self._root.glob("*/*"))
                if len(own) >= self._settings.max_files:
                    self._full.add(model)
                elif used + len(npz) <= self._settings.max_bytes:
                    free = (folder / f"{number:06}.npz" for number in count(len(own)))
                    _publish(next(file for file in free if not file.exists()), npz)
                    return
            with (self._control / SKIPPED_FOLDER / folder.name).open("ab") as tally:
                tally.write(b".")

    def tell(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            with suppress(OSError), (self._control / PROBLEMS_NAME).open("ab") as problems:
                problems.write(f"{problem.splitlines()[0]}\n".encode(errors="replace"))

    def _claim(self, model: Identity) -> Path:
        manifest = json.dumps({"schema_version": SCHEMA_VERSION, **asdict(model)}).encode()
        names = model.names()
        for name in chain(names, (f"{names[0]}-{number}" for number in count(2))):
            folder = self._root / name
            if not folder.exists():
                folder.mkdir(parents=True)
                _publish(folder / MANIFEST_NAME, manifest)
            with suppress(FileNotFoundError, NotADirectoryError):
                if (folder / MANIFEST_NAME).read_bytes() == manifest:
                    break
        return folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._control / "lock").open("wb") as lock:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                yield
            else:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    yield
                finally:
                    # Closing would not free it while a process forked meanwhile has the file.
                    fcntl.flock(lock, fcntl.LOCK_UN)


def _publish(path: Path, data: bytes) -> None:
    """A command that is killed leaves no half of a file under its name."""
    partial = path.with_name(".partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
