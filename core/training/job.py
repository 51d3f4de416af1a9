"""A job's description: what its programs need and hold, and what its trainers are to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ..analysis.scoring import ScoreNames
from ..checkpoint.job_state import CheckpointPeers
from ..checkpoint.loading import Checkpoint
from ..checkpoint.signature import StoredTensors, signature_of_split
from ..data.batches import BatchSource, id_limits, open_source
from ..data.parties import PartyColumns, PartyData, data_by_party
from ..data.position import Reading
from ..data.program_needs import split_padding_ids
from ..data.schema import Schema
from ..execution.emulation import is_emulated
from ..formats.tensors import Array
from ..ir.model import Cell, Program, Value
from ..options.train import ReadingOptions
from ..partition.placement import arrays_of, hash_tables_of
from ..partition.split import Split
from ..passes.state import constants
from ..tables.hash_shard import ShardSettings
from ..tables.table import tables_of
from ..tables.tallies import with_sources
from .gradients import Gradient
from .metrics.task_metrics import SampleScores
from .seeds import HashedSeeds, Seeds

# Unscaled, by their parameters' names.
Gradients = Mapping[str, Gradient]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a batch must hold."""

    feeds: Sequence[Value]
    # The bound on each feed of ids.
    id_limits: Mapping[str, int]
    # The padding id of each feed, where `main` does not show it.
    paddings: Mapping[str, int] | None = None
    # Where each party may bring files of its own: its feeds, and the column that lines rows up.
    party_feeds: Mapping[str, list[str]] = field(default_factory=dict)
    id_column: str | None = None


class DataRequest(NamedTuple):
    """What one of the two flags names, to be read in batches."""

    flag: Literal["--data", "--eval-data"]
    names: Sequence[str]
    batch_size: int
    reading: ReadingOptions
    # The column of `--group`, if the batches are to have it.
    group: str | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """It is known before any role starts, so that every file can be checked first."""

    # What a trainer runs, which shows the feeds that are labels.
    main: Program
    inputs: Inputs
    tensors: StoredTensors
    trainers: Sequence[str] = ("trainer",)
    # Where each role is started by hand: the job's other trainers, and whether this one saves.
    trainers_elsewhere: int = 0
    saves: bool = True
    # Whether the trainers' steps make one update together.
    lockstep: bool = True
    # Where trainers work in rounds: their length. Checkpoints fall between them.
    round_steps: int | None = None
    # A party without the label never learns the loss, and its steps report NaN.
    has_loss: bool = True
    # Where other commands keep the other parts of each checkpoint.
    peers: CheckpointPeers | None = None
    # Where it joins a job that may be running already: asks at which step that stands.
    joins_at: Callable[[], int] | None = None
    # Whether the job ends when too few others have data, however much is left here.
    ends_with_others: bool = False
    # Where the data is not simply the files, as for a party, which keeps only the matched rows.
    data_opener: Callable[[DataRequest], BatchSource] | None = None
    emulated: bool = False
    seeding: type[Seeds] = Seeds

    def schema(self) -> Schema:
        inputs = self.inputs
        schema = Schema.of(inputs.feeds, inputs.id_limits, self.main, inputs.paddings)
        return replace(schema, transforms=self.tensors.signature.transforms)

    def open_data(self, request: DataRequest) -> BatchSource:
        if self.data_opener:
            return self.data_opener(request)
        inputs, names, group = self.inputs, request.names, request.group
        schema = self.schema().with_key(group) if group else self.schema()
        if inputs.party_feeds and (places := data_by_party(names, list(inputs.party_feeds))):
            feeds = {party: list(own) for party, own in inputs.party_feeds.items()}
            if group:
                # The first party has the labels, and so computes the metrics.
                next(iter(feeds.values())).append(group)
            columns = PartyColumns(schema, feeds, inputs.id_column)
            return PartyData(places, columns, request.batch_size, request.reading)
        return open_source(names, schema, request.batch_size, request.reading)


class Batches(Protocol):
    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        """One trainer's: for that many steps, or to the data's end."""


@dataclass(frozen=True)
class Workload:
    """What the driver hands every trainer: the steps from `first` up to `last`."""

    # It stands where it did after the step `first`.
    data: Batches
    seeds: Seeds
    first: int
    last: int | None
    device: str = "cpu"
    # What each step reports beside its loss: its scores, unless None, and its gradients.
    score_names: ScoreNames | None = None
    reports_gradients: bool = False
    shards: ShardSettings = field(default_factory=ShardSettings)
    # Where a generator's module and its relative paths are looked up.
    folder: Path = field(default_factory=Path.cwd)

    def batches(self, rank: int = 0, trainers: int = 1) -> Reading:
        steps = None if self.last is None else max(self.last - self.first, 0)
        return self.data.batches(rank, trainers, steps=steps)


class StartingState(NamedTuple):
    """`given` wins over the startup programs, and the checkpoint over both."""

    given: Mapping[str, Array]
    checkpoint: Checkpoint | None = None


class Step(NamedTuple):
    """What one trainer made of one batch."""

    rank: int
    loss: float
    scale: float | None = None
    skipped: bool = False
    gradients: Gradients = {}  # noqa: RUF012
    samples: int = 0
    # For each task that has one score a sample.
    scores: tuple[SampleScores | None, ...] = ()
    # The feed for whose NaN or infinity the batch was not run.
    bad_feed: str | None = None
    # In an evaluation with `--group`: each sample's.
    groups: Array | None = None


def describe_split(split: Split, device: str) -> Job:
    """The job of a split whose trainers each run whole main programs."""
    plan, mains = split.plan, split.mains()
    hash_tables = hash_tables_of(plan.parameters)
    pushed = {name for task in plan.tasks for name in task.pushes}
    return Job(
        main=mains[0],
        inputs=Inputs(
            feeds=with_sources(list(split.feeds().values()), hash_tables),
            id_limits=_id_limits(split),
            paddings=split_padding_ids(split),
        ),
        tensors=StoredTensors(
            signature=signature_of_split(split),
            stored=_whole_tensors(split),
            parameter_names=[*(p.name for p in plan.parameters), *split.on_trainers()],
            weights=plan.parameters,
            constants=set.intersection(*map(constants, mains)) - pushed,
            hash_tables=hash_tables,
        ),
        trainers=plan.roles[0].processes(),
        lockstep=plan.mode == "sync",
        emulated=is_emulated(device, *mains),
        seeding=HashedSeeds,
    )


def _whole_tensors(split: Split) -> dict[str, Value]:
    """Every stored tensor but the hash tables', with its shape in the original program."""
    programs = split.startups()
    found = {name: value for program in programs for name, value in program.persistables().items()}
    for parameter in arrays_of(split.plan.parameters):
        for name in parameter.tensors:
            found[name] = Value(Cell(name, True), found[name].dtype, parameter.shape)
    return found


def _id_limits(split: Split) -> dict[str, int]:
    """For each feed of ids, the height of the smallest table in which it is looked up."""
    tables = tables_of(arrays_of(split.plan.parameters))
    limits = dict[str, int]()
    for task, main in zip(split.plan.tasks, split.mains(), strict=True):
        on_servers = ((k.ids, tables[k.table].height) for k in task.lookups if k.table in tables)
        for name, limit in (*id_limits(main).items(), *on_servers):
            limits[name] = min(limit, limits.get(name, limit))
    return limits
