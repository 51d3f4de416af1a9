"""What `train` is asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..options import DEVICES
from ..validation import choice, count, flag, option, parse_fields, path


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Each field is the flag of the same name."""

    data: str = option("", os.fspath)
    batch_size: int = option(64, count(1))
    # Counted from the start of training, also on resuming. None is one pass over the data.
    steps: int | None = option(None, count(0))
    init: Path | None = option(None, path)  # noqa: RUF009
    save: Path | None = option(None, path)  # noqa: RUF009
    seed: int = option(0, count(0))
    device: str = option("cpu", choice(DEVICES))

    checkpoint: Path | None = option(None, path)  # noqa: RUF009
    checkpoint_every: int = option(100, count(1))
    resume: bool = option(False, flag)

    address: str | None = option(None, str)
    max_restarts: int = option(0, count(0))
    launch_barrier: bool = option(True, flag)
    # The seconds for which one of fleet's roles waits for another.
    timeout: int = option(60, count(1))

    def __post_init__(self) -> None:
        parse_fields(self)
        if self.checkpoint is None and (given := self.among("resume", "max_restarts")):
            raise InputError(f"{given} needs --checkpoint.", "Name the checkpoint's folder.")
        if self.save and (self.save.suffix not in (".npz", ".pdparams") or self.save.is_dir()):
            raise InputError(f"--save cannot write {self.save}.", "Name an .npz or .pdparams file.")

    def among(self, *names: str) -> str | None:
        """The flag of the first of these options that does not have its default."""
        given = (name for name in names if getattr(self, name) != getattr(TrainOptions, name))
        return next((f"--{name.replace('_', '-')}" for name in given), None)
