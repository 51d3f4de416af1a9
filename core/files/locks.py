"""One writer at a time for an output or checkpoint folder."""

import errno
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import InputError

LOCK_PREFIX = ".ampify-lock-"


@contextmanager
def sole_writer(target: Path, flag: str) -> Iterator[None]:
    """Refuses a folder that another run holds. The system frees the lock of a killed one."""
    folder = Path(os.path.realpath(target))
    with ExitStack() as held:
        try:
            # Beside the folder, which may not exist yet, or be exchanged for another.
            home = folder.parent
            if folder.is_dir() and (os.path.ismount(folder) or not os.access(home, os.W_OK)):
                home = folder
            for missing in [path for path in (home, *home.parents) if not path.exists()][::-1]:
                missing.mkdir(exist_ok=True)
                held.callback(_remove_if_empty, missing)
            hold_lock(home / f"{LOCK_PREFIX}{zlib.crc32(os.fsencode(folder.name)):08x}", held)
        except BlockingIOError:
            raise InputError(
                f"another run of ampify is writing to {target}.",
                f"Wait for it to end, or choose another folder with {flag}.",
            ) from None
        except OSError:
            pass  # the writer's own checks say why it cannot write there
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_if_unused(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def hold_lock(path: Path, held: ExitStack) -> None:
    """Until `held` closes. Raises BlockingIOError if another has it."""
    # Not the filelock package: it leaves its file behind, and is slow to import.
    if sys.platform == "win32":
        import msvcrt

        # Windows removes no file that is open, so this fails if another run has come meanwhile.
        held.callback(_remove_if_unused, path)
        file = held.enter_context(path.open("ab"))
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except OSError as error:
            if error.errno == errno.EINVAL:  # the file system has no locks
                raise
            raise BlockingIOError from None
        return
    import fcntl

    while True:
        file = held.enter_context(path.open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file between our opening and locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                held.callback(path.unlink, missing_ok=True)
                return
