"""Writing an output folder so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError, RunError
from .locks import LOCK_PREFIX

_STAGE_PREFIX = ".ampify-partial-"


class Stage:
    """A hidden folder that collects the output's files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        path = self.folder / name
        if "/" in name:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path


def check_target(target: Path, force: bool, inputs: Collection[Path]) -> None:
    """Refuses a folder that convert must not write to."""
    try:
        folder = target.resolve()
        for path in inputs:
            if folder in (path.parent.resolve(), path.resolve().parent, path.resolve()):
                raise InputError(
                    f"writing to {target} would overwrite the input {path}.",
                    "Choose another folder with -o.",
                )
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, not a folder.", "Choose another with -o.")
        if existing == folder and not force and _files_in(folder):
            raise InputError(
                f"{target} is not empty.",
                "Add --force to replace an earlier conversion, or choose another folder with -o.",
            )
    except (OSError, RuntimeError) as error:
        raise InputError(f"{target} cannot be used: {error}.", "Choose another with -o.") from error


def check_replaceable(
    target: Path, names: Collection[str], earlier: Collection[str], inputs: Collection[Path]
) -> None:
    """Refuses to replace a file that no earlier conversion wrote, or one that this one reads."""
    if not target.exists():
        return
    read = {path.resolve() for path in inputs}
    for name in (*names, *earlier):
        path = target / name
        is_foreign = name not in earlier and os.path.lexists(path)
        behind_link = path.parent.resolve() != target.resolve() / Path(name).parent
        if is_foreign or behind_link or path.is_dir() or path.resolve() in read:
            raise InputError(
                f"{path} is in the way, and --force replaces only what an earlier convert wrote.",
                "Move it away, or choose another folder with -o.",
            )


@contextmanager
def staged(target: Path, earlier: Collection[str] = ()) -> Iterator[Stage]:
    """Moves the staged files to `target` at the end, in place of the `earlier` ones."""
    folder = target.resolve()
    missing = [parent for parent in folder.parents if not parent.exists()]
    in_place = folder.exists() and not _can_swap(folder)
    stage = (folder if in_place else folder.parent) / f"{_STAGE_PREFIX}{os.urandom(6).hex()}"
    try:
        stage.mkdir(parents=True)
        yield Stage(stage)
        if not folder.exists():
            stage.rename(folder)
        elif in_place or not _swap(stage, folder, earlier):
            _move_files(stage, folder, earlier)
    except OSError as error:
        cause = f"{target} cannot be written: {error.strerror or error}."
        raise RunError(cause, "Free some space, or choose another folder with -o.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()


def _files_in(folder: Path) -> list[Path]:
    ours = (_STAGE_PREFIX, LOCK_PREFIX)
    return [path for path in folder.iterdir() if not path.name.startswith(ours)]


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
    for stale in set(map(Path, earlier)).difference(names):
        (folder / stale).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / stale).parent.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes the place of the file `path` at the end."""
    partial = path.with_name(f"{_STAGE_PREFIX}{os.urandom(6).hex()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        cause = f"{path} cannot be written: {error.strerror or error}."
        raise RunError(cause, "Free some space, or choose another path.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
