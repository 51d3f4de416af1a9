"""What is said of each checkpoint of a run: in its `step.json`, and by `inspect`."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..options.transforms import Transform
from ..partition.placement import Count
from .lineage import Link, ModelRecord

STEP_FOLDER = re.compile(r"step-(\d{1,18})-[0-9a-f]{8}")

# Its run was stopped or is still going; reached its end; fell below --min-auc; or came after the
# step to which --resume-from went back.
Status = Literal["unfinished", "finished", "rejected", "rolled back"]


class HeldOutMetrics(Struct, frozen=True):
    """The metrics on --eval-data."""

    loss: float
    auc: float | None
    aucs: dict[str, float | None]
    samples: Count
    gauc: float | None = None

    @property
    def merit(self) -> float:
        """What --patience wants to rise."""
        return next((auc for auc in (self.gauc, self.auc) if auc is not None), -self.loss)


class RunSummary(Struct, frozen=True):
    """The run that wrote a checkpoint, up to that checkpoint."""

    # As --data was given.
    data: tuple[str, ...]
    first_step: Count
    samples: Count
    # The mean of its steps' losses.
    loss: float | None
    # In UTC and ISO 8601.
    time: str
    eval: HeldOutMetrics | None = None


class StepRecord(Struct, frozen=True, omit_defaults=True):
    schema_version: Literal[1, 2, 3]
    step: Count
    folder: Annotated[str, Meta(pattern=rf"\A{STEP_FOLDER.pattern}\Z")] = ""
    # The roles that wrote a part.
    parts: tuple[Annotated[str, Meta(pattern=r"\A[^/\\\x00]+\Z")], ...] = ()
    # Where the data stood, for `Position.from_json`.
    data: dict[str, Any] | None = None
    # In version 1, a digest of the roles and the placement.
    layout: str = ""
    # Counts the folder's checkpoints. Steps do not tell their order once a run has gone back.
    sequence: Count = 0
    status: Status = "finished"
    # Whether its run has a --min-auc that it has not passed yet.
    awaits_gate: bool = False
    # The --keep-checkpoints that later runs keep to, unless they give their own.
    keep: Annotated[int, Meta(ge=1)] | None = None
    model: ModelRecord | None = None
    features: dict[str, Transform] = {}
    # For each hash table: what the next delta follows.
    links: dict[str, Link] = {}
    run: RunSummary | None = None
    # Where each party has a checkpoint of its own: what those that belong together share.
    session: str = ""
    # The parameters that --init lacked, until a step has trained them.
    untrained: tuple[str, ...] = ()
    # The federated clients whose private parameters no step has trained.
    untrained_clients: tuple[Count, ...] = ()

    @property
    def is_current(self) -> bool:
        """Whether it is part of the job's history, and was not set aside."""
        return self.status in ("unfinished", "finished")
