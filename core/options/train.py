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

    heading = "Reading the files"

    data_format: str | None = option(
        None, Choice(DATA_FORMATS), "The files' format.", shown="detected"
    )
    slots: tuple[str, ...] = option(
        (),
        names_in_order,
        "Which slot or column fills which feed, as in click=label. For MultiSlot, their order.",
        "A,B=FEED,..",
    )
    max_bad_lines: int = option(0, count(0), "Skip up to N bad lines.", "N")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(SampleFormatOptions):
    """How samples are parsed, and in which order they come."""

    epochs: int | None = option(
        None, count(1), "Passes over the data.", "N", heading="Data", shown="1, or as --steps needs"
    )
    shuffle: bool = option(False, flag, "Shuffle the samples in each epoch.", heading="Data")
    skip_unfinished: bool = option(
        False,
        flag,
        "With --resume, give up unfinished files that --data no longer has.",
        heading="Data",
    )
    seed: int = option(
        0, count(0), "For initialisers, dropout and --shuffle.", "N", heading="Weights"
    )
    # No flag: a PaddleRec job's own reader, which is a `batches.FileReader`.
    file_reader: Any = option(None, lambda reader: reader)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    heading = "Evaluating"

    eval_data: tuple[str, ...] = option(
        (), _places, "Held-out data on which to report the loss and the AUC.", "DATA", repeats=True
    )
    eval_every: int | None = option(
        None, count(1), "Steps between evaluations.", "N", shown="only at the end"
    )
    score: str | None = option(
        None,
        text,
        "The tensor that the AUC takes as the score.",
        "NAME",
        shown="what auc or the loss reads",
    )
    label: str | None = option(
        None, text, "The tensor that it takes as the label.", "NAME", shown="likewise"
    )
    group: str | None = option(
        None, text, "Also report the AUC within this column's groups, such as users.", "COLUMN"
    )
    patience: int | None = option(
        None, count(1), "Stop after N evaluations without a gain, and keep the best weights.", "N"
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
        "Start from a saved file or checkpoint, then any deltas; TABLE=DIR for a fleet table.",
        "PATH",
        heading="Weights",
        repeats=True,
    )
    grow: bool = option(
        False, flag, "Let --init be a part of the model, or a smaller one.", heading="Weights"
    )
    save: Path | None = option(
        None, path, "Write the trained parameters to an .npz or .pdparams file.", heading="Weights"
    )
    save_delta: Path | None = option(
        None,
        path,
        "Like --save, but with only the rows that changed since the last save.",
        heading="Hash tables",
    )

    checkpoint: Path | None = option(
        None, path, "Keep the job's whole state in this folder, for --resume and export.", "DIR"
    )
    checkpoint_every: int = option(100, count(1), "Steps between checkpoints.", "N")
    # None is what the folder's last run kept, or DEFAULT_KEPT.
    keep_checkpoints: int | None = option(
        None,
        count(1),
        "Keep the final checkpoint of each of the last N runs.",
        "N",
        shown=str(DEFAULT_KEPT),
    )
    resume: bool = option(False, flag, "Go on from the last checkpoint.")
    resume_from: int | None = option(
        None, count(0, 2**53), "Go on from the checkpoint of that step.", "STEP"
    )
    min_auc: float | None = option(
        None, _auc, "If the held-out AUC ends below F, exit 1 and set the run aside.", "F"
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

    table_dir: Path | None = option(
        None, path, "Keep the tables' rows on disk, in this folder.", "DIR"
    )
    show_click_decay: float | None = option(
        None, _decay, "After the run, multiply each key's shows and clicks by F.", "F", shown="1"
    )
    evict_below: float | None = option(
        None, _score, "After the run, evict keys whose shows and clicks score less.", "SCORE"
    )
    evict_after_days: int | None = option(
        None,
        count(1, 2**16 - 2),
        "Evict keys that were not seen for N days. Each run is a day.",
        "N",
    )

    @property
    def ages(self) -> bool:
        rules = (self.show_click_decay, self.evict_below, self.evict_after_days)
        return any(rule is not None for rule in rules)


@dataclass(frozen=True, kw_only=True)
class ClientOptions(Options):
    heading = "Federated training"

    clients_per_round: int | None = option(
        None, count(1), "How many clients train in each round.", "N", shown="as converted"
    )
    # None is the first client that is there.
    client: int | None = option(
        None, count(0), "This client's number. In a trial, whose private parameters to --save.", "N"
    )
    min_clients: int = option(
        2, count(2), "The fewest clients whose sum the server may learn.", "N"
    )


@dataclass(frozen=True, kw_only=True)
class RayOptions(Options):
    heading = "Where it runs"

    address: str | None = option(
        None, str, "The Ray cluster for a split.", "HOST:PORT", shown="a local one"
    )
    resources: tuple[str, ...] = option(
        (), texts, "What a role asks Ray for, as in trainer=CPU:2.", "ROLE=NAME:N", repeats=True
    )
    max_restarts: int = option(
        0, count(0), "How often to restart from the checkpoint when a role is lost.", "N"
    )


@dataclass(frozen=True, kw_only=True)
class FleetOptions(Options):
    heading = "Where it runs"

    launch_barrier: bool = option(
        True, flag, "With fleet, have the roles wait for each other at the start.", negatable=True
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    heading = "Data"

    data: tuple[str, ...] = option(
        (),
        _places,
        "The training data: files, folders, globs, or module:function.",
        "DATA",
        shown="from the config, for a PaddleRec job",
        repeats=True,
    )
    reading: ReadingOptions = nested(ReadingOptions)
    batch_size: int = option(64, count(1), "Samples in each trainer's batch.", "N")
    # Counted from the start of training, also on resuming.
    steps: int | None = option(
        None, count(0), "The step to stop at.", "N", shown="the end of the data"
    )
    evaluation: EvaluationOptions = nested(EvaluationOptions)
    state: StateOptions = nested(StateOptions)
    tables: HashTableOptions = nested(HashTableOptions)
    clients: ClientOptions = nested(ClientOptions)
    device: str = option(
        "cpu",
        Choice(DEVICES),
        "Where to train. A CPU emulates low precision, which is slow.",
        heading="Where it runs",
    )
    ray: RayOptions = nested(RayOptions)
    fleet: FleetOptions = nested(FleetOptions)
    timeout: int = option(
        60, count(1), "How long to wait for a peer or a role.", "SECONDS", heading="Where it runs"
    )
    connection: ConnectionOptions = nested(ConnectionOptions)
    id_column: str | None = option(
        None,
        text,
        "The column by which parties match their rows.",
        "NAME",
        heading=ConnectionOptions.heading,
    )
    label_privacy: float | None = option(
        None,
        label_privacy,
        "The strength of the noise that hides the labels, or off.",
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
