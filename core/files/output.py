"""Output that appears whole or not at all, and is on the disk before an older copy goes."""

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import RunError
from .locks import LOCK_PREFIX, hold_lock

PARTIAL_PREFIX = ".ampify-partial-"
_SCRATCH = re.compile(rf"(?:{PARTIAL_PREFIX}|{LOCK_PREFIX})([0-9a-f]{{12}})")


class Stage:
    """A hidden folder that collects the output's files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        path = self.folder / name
        if "/" in name:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path


@contextmanager
def writing_to(path: Path, remedy: str = "choose another path") -> Iterator[None]:
    """Turns the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        cause = f"{path} cannot be written: {error.strerror or error}."
        raise RunError(cause, f"Free some space, or {remedy}.") from error


def sync(path: Path) -> None:
    """Forces a file's bytes, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and journals its names itself
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no such call.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


@contextmanager
def _partial_in(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A hidden name, whose lock tells other runs that it is in use. What has it at the end goes."""
    remove_leftovers(folder)
    token = os.urandom(6).hex()
    partial = folder / f"{PARTIAL_PREFIX}{token}{suffix}"
    with ExitStack() as held:
        with suppress(OSError):  # not every file system has locks
            hold_lock(folder / f"{LOCK_PREFIX}{token}", held)
        try:
            yield partial
        finally:
            _remove(partial)


def remove_leftovers(folder: Path) -> None:
    """Removes the partial output of killed runs, whose locks the system has freed."""
    with suppress(OSError):
        names = [path.name for path in folder.iterdir()]
        for name, token in ((name, m[1]) for name in names if (m := _SCRATCH.match(name))):
            with suppress(OSError), ExitStack() as held:
                hold_lock(folder / f"{LOCK_PREFIX}{token}", held)
                if name.startswith(PARTIAL_PREFIX):
                    _remove(folder / name)


def remove_folder(folder: Path) -> None:
    """It is never seen half removed. One that is in use, as Windows forbids, is left."""
    with suppress(OSError), _partial_in(folder.parent) as partial:
        folder.rename(partial)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def staged(target: Path, earlier: Collection[str] = ()) -> Iterator[Stage]:
    """Moves the staged files to `target` at the end, in place of the `earlier` ones."""
    folder = target.resolve()
    missing = [parent for parent in folder.parents if not parent.exists()]
    in_place = folder.exists() and not _can_swap(folder)
    home = folder if in_place else folder.parent
    try:
        with writing_to(target, "choose another folder with -o"):
            home.mkdir(parents=True, exist_ok=True)
            remove_leftovers(folder)
            with _partial_in(home) as stage:
                stage.mkdir()
                yield Stage(stage)
                if not folder.exists():
                    stage.rename(folder)
                    return
                sync_tree(stage)
                if in_place or not _swap(stage, folder, earlier):
                    _move_files(stage, folder, earlier)
                sync(home)
    finally:
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()


def _can_swap(folder: Path) -> bool:
    """Whether another folder can take this one's place unnoticed."""
    is_in_use = Path.cwd().is_relative_to(folder) or os.path.ismount(folder)
    return not is_in_use and os.access(folder.parent, os.W_OK)


def _swap(stage: Path, folder: Path, earlier: Collection[str]) -> bool:
    """Exchanges the two folders in one step, where the system can, keeping the user's own files."""
    import ctypes

    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if exchange is None:
        return False
    at_cwd, exchange_flag = -100, 2
    linked = []
    with suppress(OSError):
        shutil.copymode(folder, stage)
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.is_dir() and not path.is_symlink():
                if not any(Path(old).is_relative_to(name) for old in earlier):
                    (stage / name).mkdir(parents=True, exist_ok=True)
                    shutil.copymode(path, stage / name)
            elif name.as_posix() not in earlier:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path, stage / name, follow_symlinks=False)
                linked.append(stage / name)
        if exchange(at_cwd, os.fsencode(stage), at_cwd, os.fsencode(folder), exchange_flag) == 0:
            return True
    for path in linked:
        path.unlink()
    return False


def _move_files(stage: Path, folder: Path, earlier: Collection[str]) -> None:
    names = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).replace(folder / name)
    sync(folder)
    for stale in set(map(Path, earlier)).difference(names):
        (folder / stale).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / stale).parent.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes the place of the file `path` at the end."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _partial_in(path.parent, path.suffix) as partial:
            yield partial
            sync(partial)
            partial.replace(path)
            sync(path.parent)
