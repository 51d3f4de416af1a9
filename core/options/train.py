"""The options of `train`. Each struct goes only to the code that reads it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import DEVICES
from .connection import ConnectionOptions, label_privacy
from .declaration import Options, nested, option
from .parsers import Choice, count, flag, names_in_order, number, path, paths, text, texts

DATA_FORMATS = ("slots", "slots-reversed", "multislot", "csv", "parquet", "npz")
DEFAULT_KEPT = 5

_auc = number(float, "a number from 0 to 1", lambda n: 0 <= n <= 1)
_decay = number(float, "a number above 0, up to 1", lambda n: 0 < n <= 1)
_score = number(float, "a number from 0 up", lambda n: n >= 0)


def _places(given: Any) -> tuple[str, ...]:
    places = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(places, list | tuple) and all(places)):
        raise ValueError("Give files, folders or globs, or module:function.")
    return tuple(map(os.fspath, places))


@dataclass(frozen=True, kw_only=True)
class SampleFormatOptions(Options):
    """How files of samples are parsed, by `verify` as by `train`."""

    heading = "Files of samples"

    data_format: str | None = option(None, Choice(DATA_FORMATS), "", shown="told from the files")
    slots: tuple[str, ...] = option(
        (), names_in_order, "MultiSlot's order, or each slot's feed.", "A,B=FEED,.."
    )
    max_bad_lines: int = option(0, count(0), "Skip that many, and count them.", "N")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(SampleFormatOptions):
    """How samples are parsed, and in which order they come."""

    epochs: int | None = option(
        None, count(1), "Passes over the data.", "N", heading="Data", shown="1, or up to --steps"
    )
    shuffle: bool = option(
        False, flag, "Mix the files and the samples, as --seed says.", heading="Data"
    )
    skip_unfinished: bool = option(
        False, flag, "Resume without files that were begun.", heading="Data"
    )
    seed: int = option(
        0, count(0), "For initialisers, dropout and --shuffle.", "N", heading="Parameters"
    )
    # No flag: a PaddleRec job's own reader, which is a `batches.FileReader`.
    file_reader: Any = option(None, lambda reader: reader)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    heading = "Watching it learn"

    eval_data: tuple[str, ...] = option(
        (), _places, "Held-out data, as for --data.", "DATA", repeats=True
    )
    eval_every: int | None = option(
        None, count(1), "Steps between evaluations.", "N", shown="the end"
    )
    score: str | None = option(
        None, text, "The AUC's score.", "NAME", shown="what auc or the loss reads"
    )
    label: str | None = option(None, text, "The AUC's label.", "NAME", shown="likewise")
    group: str | None = option(None, text, "Also give the AUC within its groups.", "COLUMN")
    patience: int | None = option(
        None, count(1), "Stop after N evaluations without gain, on the best weights.", "N"
    )
    log: Path | None = option(None, path, "Write a JSON line for each step and evaluation.")
    tensorboard: Path | None = option(None, path, "Write the curves for TensorBoard.", "DIR")


@dataclass(frozen=True, kw_only=True)
class StateOptions(Options):
    """Where a job starts, and what it keeps."""

    heading = "Checkpoints"

    init: tuple[str, ...] = option(
        (),
        paths,
        "A saved file or checkpoint to start from, then deltas; or TABLE=DIR of fleet's.",
        "PATH",
        heading="Parameters",
        repeats=True,
    )
    grow: bool = option(False, flag, "Let --init be a smaller model's.", heading="Parameters")
    save: Path | None = option(
        None, path, "An .npz or .pdparams to write fp32 parameters to.", heading="Parameters"
    )
    save_delta: Path | None = option(
        None, path, "As --save, with the rows changed since the last.", heading="Hash tables"
    )

    checkpoint: Path | None = option(None, path, "Keep the whole state there.", "DIR")
    checkpoint_every: int = option(100, count(1), "Steps between them.", "N")
    # None is what the folder's last run kept, or DEFAULT_KEPT.
    keep_checkpoints: int | None = option(
        None, count(1), "Keep the last N runs' ends.", "N", shown=str(DEFAULT_KEPT)
    )
    resume: bool = option(False, flag, "Go on from the last checkpoint.")
    resume_from: int | None = option(None, count(0, 2**53), "Go back to that one, and on.", "STEP")
    min_auc: float | None = option(
        None, _auc, "Below it on --eval-data, exit 1 and undo the run.", "F"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, file in (("--save", self.save), ("--save-delta", self.save_delta)):
            if file and (file.suffix not in (".npz", ".pdparams") or file.is_dir()):
                raise InputError(f"{name} cannot write {file}.", "Name an .npz or .pdparams file.")

    @property
    def resumes(self) -> bool:
        return self.resume or self.resume_from is not None


@dataclass(frozen=True, kw_only=True)
class HashTableOptions(Options):
    heading = "Hash tables"

    table_dir: Path | None = option(None, path, "Keep rows and their state on disk.", "DIR")
    show_click_decay: float | None = option(
        None, _decay, "Multiply both by F after the run.", "F", shown="1"
    )
    evict_below: float | None = option(
        None, _score, "Then evict the keys that score less.", "SCORE"
    )
    evict_after_days: int | None = option(
        None, count(1, 2**16 - 2), "And those unseen for N days. A run is one.", "N"
    )

    @property
    def ages(self) -> bool:
        rules = (self.show_click_decay, self.evict_below, self.evict_after_days)
        return any(rule is not None for rule in rules)


@dataclass(frozen=True, kw_only=True)
class ClientOptions(Options):
    heading = "A federated split"

    clients_per_round: int | None = option(
        None, count(1), "Drawn by --seed.", "N", shown="as converted"
    )
    # None is the first client that is there.
    client: int | None = option(
        None, count(0), "This client's number. In a trial, whose to --save.", "N"
    )
    min_clients: int = option(2, count(2), "The fewest whose sum the server may learn.", "N")


@dataclass(frozen=True, kw_only=True)
class RayOptions(Options):
    heading = "Where it runs"

    address: str | None = option(
        None, str, "The Ray cluster for a split.", "HOST:PORT", shown="a local one"
    )
    resources: tuple[str, ...] = option(
        (), texts, "What a role asks Ray for.", "ROLE=NAME:N", repeats=True
    )
    max_restarts: int = option(0, count(0), "Restarts after a lost role.", "N")


@dataclass(frozen=True, kw_only=True)
class FleetOptions(Options):
    heading = "Where it runs"

    launch_barrier: bool = option(True, flag, "Fleet's roles wait at start.", negatable=True)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    heading = "Data"

    data: tuple[str, ...] = option(
        (),
        _places,
        "Files, folders, globs, or module:function.",
        "DATA",
        shown="a PaddleRec job's",
        repeats=True,
    )
    reading: ReadingOptions = nested(ReadingOptions)
    id_column: str | None = option(None, text, "The ids by which parties match their rows.", "NAME")
    batch_size: int = option(64, count(1), "Rows for each trainer and step.", "N")
    # Counted from the start of training, also on resuming.
    steps: int | None = option(None, count(0), "The step to stop at.", "N", shown="the data's end")
    evaluation: EvaluationOptions = nested(EvaluationOptions)
    state: StateOptions = nested(StateOptions)
    tables: HashTableOptions = nested(HashTableOptions)
    clients: ClientOptions = nested(ClientOptions)
    device: str = option(
        "cpu", Choice(DEVICES), "A CPU emulates low precision.", heading="Where it runs"
    )
    ray: RayOptions = nested(RayOptions)
    fleet: FleetOptions = nested(FleetOptions)
    timeout: int = option(
        60, count(1), "How long to wait for a peer or a role.", "SECONDS", heading="Where it runs"
    )
    connection: ConnectionOptions = nested(ConnectionOptions)
    label_privacy: float | None = option(
        None,
        label_privacy,
        "Noise that hides the labels: off, or a strength.",
        "F",
        heading=ConnectionOptions.heading,
        shown="1; off in a trial",
    )

    @property
    def seed(self) -> int:
        return self.reading.seed

    @property
    def growth_seed(self) -> int | None:
        """What draws the values that --grow adds to a smaller model's."""
        return self.seed if self.state.grow else None
