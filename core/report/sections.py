"""The keys of the report's sections on a training program and on a split."""

from typing import TypedDict

from ..partition.auto_mode import Estimate


class ScalingEntry(TypedDict):
    mode: str
    scale: str | None
    found_inf: str | None
    good_steps: str | None
    bad_steps: str | None
    stop_update: str | None


class StartupEntry(TypedDict):
    file: str
    complete: bool


class _OfConvert(TypedDict, total=False):
    startup: StartupEntry
    checkpoints: list[str]


class TrainingSection(_OfConvert):
    loss: str | None
    ops: dict[str, int]
    parameters: int
    sparse_parameters: list[str]
    optimizers: dict[str, int]
    learning_rates: list[str]
    master_weights: dict[str, str]
    loss_scaling: ScalingEntry | None
    step_counter: str | None


class Objective(TypedDict):
    """What a program trained, and with which ops, before it was split."""

    loss: str | None
    optimizers: dict[str, int]


class ShardEntry(TypedDict):
    server: int
    start: int
    stop: int
    step: int
    bytes: int


class _Sometimes(TypedDict, total=False):
    # A hash table, whose shards are those of its declared size, and start with no row.
    hashed: bool
    unit: str
    # Its owner, who is also the server of its one shard.
    party: str
    # In federated mode: "averaged", "remote", or "private" for one that has no shards.
    kept: str


class PlacedEntry(_Sometimes):
    name: str
    shape: list[int]
    sparse: bool
    whole: str | None
    shards: list[ShardEntry]


class _Endpoint(TypedDict, total=False):
    endpoint: str


class ServerEntry(_Endpoint):
    server: int
    bytes: int
    shards: int


class TrafficEntry(TypedDict):
    batch: int
    every: int
    gradient_dtype: str | None
    pull_bytes: int
    push_bytes: int


class RoleEntry(TypedDict):
    name: str
    kind: str
    workers: int


class _Crossing(TypedDict, total=False):
    """Between stages or parties. `fed_as` is its name in the program that receives it."""

    fed_as: str
    is_gradient: bool


class TravellingEntry(_Crossing):
    """`bytes` are at most, at the traffic's batch. Of a table's, rows travel with their ids."""

    name: str
    dtype: str
    shape: list[int]
    bytes: int


class ChannelEntry(TypedDict):
    source: str
    target: str
    tensors: list[TravellingEntry]
    bytes: int


class _Federated(TypedDict, total=False):
    clients_per_round: int


class SplitSection(_Federated):
    runtime: str
    mode: str
    trainers: int
    k_steps: int | None
    estimate: Estimate | None
    parameters: list[PlacedEntry]
    servers: list[ServerEntry]
    on_trainers: list[str]
    traffic: TrafficEntry
    roles: list[RoleEntry]
    channels: list[ChannelEntry]
    micro_batches: int


def choice_of_auto(split: SplitSection) -> Estimate | None:
    """Every split has an estimate, which explains only the mode that it leads to."""
    estimate = split["estimate"]
    return estimate if estimate and estimate["mode"] == split["mode"] else None
