"""The options of `train` that say where a job starts, and what it keeps."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..options.declaration import Options, flag_name, option
from ..options.parsers import count, flag, number, path

DEFAULT_KEPT = 5
_NEED_CHECKPOINT = ("resume_from", "resume", "checkpoint_every", "keep_checkpoints")


def _paths(given: Any) -> tuple[str, ...]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (
        isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
    ):
        raise ValueError("Give a path, or a list of them.")
    return tuple(map(os.fspath, paths))


_auc = number(float, "a number from 0 to 1", lambda n: 0 <= n <= 1)


@dataclass(frozen=True, kw_only=True)
class StateOptions(Options):
    """Each field is the flag of the same name."""

    init: tuple[str, ...] = option((), _paths)
    grow: bool = option(False, flag)
    save: Path | None = option(None, path)  # noqa: RUF009
    save_delta: Path | None = option(None, path)  # noqa: RUF009

    checkpoint: Path | None = option(None, path)  # noqa: RUF009
    checkpoint_every: int = option(100, count(1))
    # None is what the folder's last run kept, or DEFAULT_KEPT.
    keep_checkpoints: int | None = option(None, count(1))
    resume: bool = option(False, flag)
    resume_from: int | None = option(None, count(0, 2**53))
    min_auc: float | None = option(None, _auc)

    def __post_init__(self) -> None:
        super().__post_init__()
        changed = self.changed()
        if self.checkpoint is None and (given := [n for n in _NEED_CHECKPOINT if n in changed]):
            cause = f"{flag_name(given[0])} needs --checkpoint."
            raise InputError(cause, "Name the checkpoint's folder.")
        if self.init and self.resumes:
            raise InputError(
                "--init starts a new job, and --resume goes on with the checkpoint's weights.",
                "Leave --init out to go on. To start from it, leave --resume out and name a new "
                "--checkpoint folder.",
            )
        if self.grow and not self.init:
            raise InputError("--grow needs --init.", "Name the smaller model's file or checkpoint.")
        for name, file in (("--save", self.save), ("--save-delta", self.save_delta)):
            if file and (file.suffix not in (".npz", ".pdparams") or file.is_dir()):
                raise InputError(f"{name} cannot write {file}.", "Name an .npz or .pdparams file.")

    @property
    def resumes(self) -> bool:
        return self.resume or self.resume_from is not None
