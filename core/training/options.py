"""What `train` is asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..analysis.scoring import ScoreNames
from ..checkpoint.state_options import StateOptions
from ..data.reading_options import ReadingOptions
from ..errors import InputError
from ..options import DEVICES
from ..options.declaration import option
from ..options.parsers import Choice, count, flag, number, path, text


def _places(given: Any) -> tuple[str, ...]:
    places = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(places, list | tuple) and all(places)):
        raise ValueError("Give files, folders or globs, or module:function.")
    return tuple(map(os.fspath, places))


def _texts(given: Any) -> tuple[str, ...]:
    return tuple(map(text, given if isinstance(given, list | tuple) else [given]))


_share = number(float, "a number above 0, up to 1", lambda n: 0 < n <= 1)
_score = number(float, "a number from 0 up", lambda n: n >= 0)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ReadingOptions, StateOptions):
    """Each field is the flag of the same name."""

    data: tuple[str, ...] = option((), _places)
    batch_size: int = option(64, count(1))
    # Counted from the start of training, also on resuming. None is where the data ends.
    steps: int | None = option(None, count(0))
    id_column: str | None = option(None, text)
    device: str = option("cpu", Choice(DEVICES))

    eval_data: tuple[str, ...] | None = option(None, _places)
    # None is only at the end.
    eval_every: int | None = option(None, count(1))
    score: str | None = option(None, text)
    label: str | None = option(None, text)
    log: Path | None = option(None, path)  # noqa: RUF009

    table_dir: Path | None = option(None, path)  # noqa: RUF009
    show_click_decay: float | None = option(None, _share)
    evict_below: float | None = option(None, _score)
    evict_after_days: int | None = option(None, count(1, 2**16 - 2))

    # Of a federated split. None is the first client that is there, and what `convert` was given.
    client: int | None = option(None, count(0))
    clients_per_round: int | None = option(None, count(1))

    address: str | None = option(None, str)
    resources: tuple[str, ...] | None = option(None, _texts)
    max_restarts: int = option(0, count(0))
    launch_barrier: bool = option(True, flag)
    # The seconds for which one of fleet's roles waits for another.
    timeout: int = option(60, count(1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checkpoint is None and (given := self.among("max_restarts")):
            raise InputError(f"{given} needs --checkpoint.", "Name the checkpoint's folder.")
        if not self.eval_data and (given := self.among("eval_every", "min_auc")):
            raise InputError(f"{given} needs --eval-data.", "Name the held-out data.")
        if self.skip_unfinished and not self.resumes:
            raise InputError("--skip-unfinished needs --resume.", "Leave it out.")
        if self.client is not None and not (self.save or self.save_delta):
            cause = "--client chooses whose private parameters to save, and nothing is saved."
            raise InputError(cause, "Give --save, or give --client to `ampify export`.")

    @property
    def score_names(self) -> ScoreNames:
        return ScoreNames(self.score, self.label)

    @property
    def growth_seed(self) -> int | None:
        return self.seed if self.grow else None

    def among(self, *names: str) -> str | None:
        """The flag of the first of these options that does not have its default."""
        given = (name for name in names if getattr(self, name) != getattr(TrainOptions, name))
        return next((f"--{name.replace('_', '-')}" for name in given), None)
