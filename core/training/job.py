"""The interface through which `train` and `verify` step a job, wherever its roles run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from ..analysis.scoring import ScoreNames
from ..checkpoint.loading import Checkpoint
from ..checkpoint.saved_rows import SavedRows
from ..data.batches import BatchSource, open_data
from ..data.position import Mark, Reading
from ..data.reading_options import ReadingOptions
from ..errors import RunError
from ..formats.tensors import Array
from ..ir.model import Program, Value
from ..partition.plan import Placement
from ..tables.hash_shard import HashStore
from ..tables.stores import StoreSettings
from .gradients import Gradient
from .metrics.auc import ClassScores
from .result import Details
from .seeds import Seeds

# Unscaled, by their parameters' names.
Gradients = Mapping[str, Gradient]
_Answer = TypeVar("_Answer")


class LostError(RunError):
    """A role's process has died, or no longer answers."""

    # Its name, where that is known.
    role: str | None = None


class Step(NamedTuple):
    """What one trainer made of one batch."""

    rank: int
    loss: float
    scale: float | None = None
    skipped: bool = False
    # Only from a back end that was asked to keep them.
    gradients: Gradients = {}  # noqa: RUF012
    samples: int = 0
    # For each of the program's scorings that may have an AUC.
    scores: tuple[ClassScores | None, ...] = ()
    # The feed for whose NaN or infinity the batch was not run.
    bad_feed: str | None = None


class Batches(Protocol):
    def batches(self, rank: int, trainers: int, start: int, steps: int | None) -> Reading:
        """One trainer's, from the step `start` up to `steps`."""


@dataclass(frozen=True)
class Workload:
    """What the driver hands every trainer: the steps from `first` up to `last`."""

    # It stands where it did after the step `first`.
    data: Batches
    seeds: Seeds
    first: int
    last: int | None
    # None where nobody watches the scores.
    score_names: ScoreNames | None = None
    stores: StoreSettings = field(default_factory=StoreSettings)
    # Where a generator's module and its relative paths are looked up.
    folder: Path = field(default_factory=Path.cwd)

    def batches(self, rank: int = 0, trainers: int = 1) -> Reading:
        return self.data.batches(rank, trainers, 0, self.last and max(self.last - self.first, 0))


class Backend(ABC):
    """Constructing one starts nothing, so that every file is checked before any role runs."""

    # What a batch must hold, and the bound on each feed of ids.
    feeds: Sequence[Value]
    id_limits: Mapping[str, int]
    # What a trainer runs, which shows the feeds that are labels.
    main: Program
    # The whole tensors that may be given a starting value, and the parameters among them.
    stored: Mapping[str, Value]
    parameter_names: Sequence[str] = ()
    # What a checkpoint must hold, and the stored tensors that no step changes.
    weights: Sequence[Placement] = ()
    constants: Collection[str] = ()
    # They are in neither `stored`, `parameters` nor `state`: `with_store` reaches their rows.
    hash_tables: Sequence[Placement] = ()
    # What the checkpoint beside the program holds of them, for those that --init lacks.
    saved_rows: Sequence[SavedRows] = ()
    # The parameters that never leave their trainers.
    private: Sequence[str] = ()
    # Whose of them `parameters` has given.
    client: int | None = None
    trainers: Sequence[str] = ("trainer",)
    # Where each role is started by hand: the job's other trainers, and whether this one saves.
    trainers_elsewhere, saves = 0, True
    # Whether the trainers' steps make one update together.
    lockstep = True
    # Where trainers work in rounds: their length. Checkpoints fall between them.
    round_steps: int | None = None
    # Set by the driver: `run` is to end as soon as a checkpoint can be written.
    is_stopping = False
    emulated = False
    seeding = Seeds
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def open_data(self, names: Sequence[str], size: int, options: ReadingOptions) -> BatchSource:
        """What `--data` or `--eval-data` names, in batches of that size."""
        return open_data(names, self.feeds, size, self.id_limits, options, self.main)

    @abstractmethod
    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        """Starts the roles. `given` wins over their startup programs, the checkpoint over it."""

    @abstractmethod
    def run(self, until: int | None) -> Iterator[list[Step]]:
        """The steps of each update, until every trainer has reached `until` or its data's end."""

    def settle(self) -> None:  # noqa: B027
        """Merges what trainers keep to themselves between runs, before it is written anywhere."""

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        """Between runs, scores each batch of `data` in test mode, and changes nothing.

        Each trainer ends with its mark.
        """
        raise NotImplementedError

    @abstractmethod
    def parameters(self) -> Iterator[tuple[str, Array]]:
        """Each one whole, and in fp32."""

    def state(self) -> Iterator[tuple[str, Array]]:
        """Likewise every stored tensor that can be read."""
        return self.parameters()

    def with_store(
        self, table: str, server: int, action: Callable[[HashStore], _Answer]
    ) -> _Answer:
        """Between runs, has the role that is this server do that to its share of a hash table."""
        raise NotImplementedError

    def write_pieces(self, folder: Path) -> None:
        """Has each role write its part of a checkpoint there, with `pieces.write_pieces`."""
        raise NotImplementedError

    def marks(self) -> Sequence[Mark]:
        """How far each trainer has read, after `run`."""
        raise NotImplementedError

    def loss_scale(self) -> float | None:
        return None

    def details(self) -> Details:
        return {}

    def finish(self) -> None:  # noqa: B027
        """Waits for the roles that leave by themselves."""

    def stop(self) -> None:  # noqa: B027 - not every back end has roles
        """Ends the roles. They may be started again."""
