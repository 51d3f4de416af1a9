"""The keys of report.json, and of what `inspect` shows. Keys are only ever added."""

from typing import Any, TypedDict

from ..ir.model import Format
from .sections import Objective, SplitSection, TrainingSection
from .verdict import Latency

Json = dict[str, Any]


class Tensor(TypedDict):
    name: str
    dtype: str | None
    shape: list[int]


class SecondReason(TypedDict):
    code: str
    text: str
    cause: int | None


class _Also(TypedDict, total=False):
    # What would still keep the op in fp32 if the white list lifted the first reason.
    also: SecondReason


class ReasonEntry(_Also):
    code: str
    text: str


class Mention(TypedDict):
    """An op that ampify added has no number."""

    number: int | None
    type: str


class AddedOpEntry(TypedDict):
    # In the program's listing, as report.diff counts lines.
    line: int
    type: str
    block: int
    scope: str
    precision: str | None
    inputs: list[str]
    outputs: list[str]


class Explained(TypedDict):
    reason: ReasonEntry | None
    # The number of the op from which the reason follows.
    cause: int | None


class OpEntry(AddedOpEntry, Explained):
    number: int


class BlockEntry(TypedDict):
    parent: int | None
    op: Mention | None


class Place(TypedDict):
    block: int
    after_op: int | None
    line: int


# `from` is a keyword, which the class syntax cannot spell.
CastEntry = TypedDict(
    "CastEntry",
    {
        "place": Place,
        "from": str | None,
        "to": str | None,
        "tensor": str | None,
        "result": str | None,
        "producer": Mention | None,
        "readers": list[Mention],
        "added": bool,
        "reason": ReasonEntry | None,
        "cause": int | None,
    },
)


class Contractions(TypedDict):
    low: int
    total: int


class Survey(TypedDict):
    """One program."""

    program: str
    format: Format
    coverage: float
    contractions: Contractions
    feeds: list[Tensor]
    fetches: list[Tensor]
    blocks: list[BlockEntry]
    casts: list[CastEntry]
    ops: list[OpEntry]
    # Those that ampify added, but for casts.
    added_ops: list[AddedOpEntry]


class OpMeasure(TypedDict):
    """The nonzero magnitudes of an op's results, and their error on the first file."""

    number: int
    largest: float
    smallest: float | None
    error: float | None


class HeldOut(TypedDict):
    files: int
    error: float
    agreement: float


class DataSection(TypedDict):
    """What `--inputs` showed, on all the files. `metrics` has one for each output."""

    files: int
    tolerance: float
    error: float
    min_agreement: float | None
    # Whether that is the default, which lets near ties and a handful of changes pass.
    default_agreement: bool
    agreement: float
    metrics: list[str]
    # The files that had no part in the search, where there were enough.
    held_out: HeldOut | None
    # Both are None where low precision was emulated.
    runtime: str | None
    latency: Latency | None
    ops: list[OpMeasure]


class MaskEntry(TypedDict):
    """A clamped constant in the op of this number and type or, without one, in this weight."""

    op: int | None
    name: str
    before: float
    after: float


class FusionEntry(TypedDict):
    """Ops that the runtime fuses in the original, and why it no longer does, if so."""

    pattern: str
    ops: list[int]
    fuses: bool
    why: str | None


class CandidateEntry(TypedDict):
    """One that `--target auto` considered. A figure is None if it was dropped before that."""

    name: str
    title: str
    runtime: str
    latency_ms: float | None
    # Of the files that the runtime loads.
    bytes: int | None
    error: float | None
    agreement: float | None
    dropped: str | None


class ChosenEntry(TypedDict):
    """`file` is relative to the output folder, and `code` is the text of load.py there."""

    name: str
    title: str
    runtime: str
    file: str
    threads: int
    code: str


class Sections(TypedDict, total=False):
    """What only some kinds of program have."""

    data: DataSection
    chosen: ChosenEntry
    # Not where a config file repeated the choice.
    candidates: list[CandidateEntry]
    fusions: list[FusionEntry]
    masks: list[MaskEntry]
    training: TrainingSection
    # In a split, for each main program.
    objectives: list[Objective]
    split: SplitSection


class Surveys(Survey):
    """The first main program, with the others under it. Its coverage is that of them all."""

    other_programs: list[Survey]


class Totals(TypedDict):
    ops: int
    ops_by_precision: dict[str, int]
    casts_before: int
    casts_after: int
    weight_bytes_before: int | None
    weight_bytes_after: int | None


class Destination(TypedDict):
    """What a program is for: the word after --target, and the runtime that it stands for."""

    target: str
    target_runtime: str


class Report(Surveys, Sections, Destination):
    schema_version: int
    model: str
    # The options, as ampify.toml holds them.
    options: dict[str, Any]
    totals: Totals
    notes: list[str]
    warnings: list[str]
    files: list[str]
    # The input's other files that the output carries unchanged.
    companions: list[str]


class Inspection(Surveys, Sections, Destination):
    warnings: list[str]
    type_faults: list[str]
