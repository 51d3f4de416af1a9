"""The report's section on a split: placement, each server's bytes, and the traffic of a step."""

import math
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from ..ir.dtypes import ITEM_SIZE
from ..partition.auto_mode import BATCH, Estimate
from ..partition.cut.cut_plan import CutPlan
from ..partition.federated.federated_plan import FederatedPlan
from ..partition.fleet.fleet_plan import FleetPlan
from ..partition.placement import Placement
from ..partition.split import Split
from ..passes.schedule import COUNTER
from .channels import channel_entries, rows_moved
from .sections import PlacedEntry, RoleEntry, ServerEntry, ShardEntry, SplitSection, TrafficEntry


class _Whole(msgspec.Struct):
    name: str
    whole: str | None


class _Reasons(msgspec.Struct):
    estimate: Estimate | None
    parameters: list[_Whole]


def split_section(
    split: Split, estimate: Estimate | None, whole: Mapping[str, str | None]
) -> SplitSection:
    """`whole` says why a parameter could not be cut."""
    plan = split.plan
    placed = [parameter for parameter in plan.parameters if parameter.name != COUNTER]
    servers = [
        ServerEntry(
            server=n, bytes=split.server_bytes(n), shards=sum(bool(p.shard_on(n)) for p in placed)
        )
        for n in range(plan.servers)
    ]
    parameters = [_entry(split, parameter, whole.get(parameter.name)) for parameter in placed]
    if isinstance(plan, FleetPlan):
        for server, endpoint in zip(servers, plan.endpoints, strict=True):
            server["endpoint"] = endpoint
        for entry in parameters:
            entry["unit"] = "rows" if entry["sparse"] else "elements"
    k_steps = plan.k_steps if plan.merges else None
    traffic = _traffic(split, k_steps or 1)
    if isinstance(plan, CutPlan) and plan.has_parties:
        servers = []
        traffic.update({"gradient_dtype": None, "pull_bytes": 0, "push_bytes": 0})
        for entry in parameters:
            entry["party"] = plan.cut.parts[entry["shards"][0]["server"]].name
    section: SplitSection = {
        "runtime": plan.runtime,
        "mode": plan.mode,
        "trainers": plan.trainers,
        "k_steps": k_steps,
        "estimate": estimate,
        "parameters": parameters,
        "servers": servers,
        "on_trainers": list(split.on_trainers()),
        "traffic": traffic,
        "roles": [RoleEntry(name=r.name, kind=r.kind, workers=r.workers) for r in plan.roles],
        "channels": channel_entries(split, k_steps or 1),
        "micro_batches": plan.cut.micro_batches if isinstance(plan, CutPlan) else 1,
    }
    if isinstance(plan, FederatedPlan):
        section["clients_per_round"] = plan.federation.clients_per_round
        remote = {table.name for table in plan.remote}
        for entry in parameters:
            shared = "remote" if entry["name"] in remote else "averaged"
            entry["kept"] = shared if entry["shards"] else "private"
    return section


def described_again(split: Split, reported: object) -> SplitSection:
    """The section for a written split. Only the reasons are taken from its earlier report."""
    reasons = _Reasons(None, [])
    with suppress(msgspec.ValidationError):
        reasons = msgspec.convert(reported, _Reasons)
    return split_section(split, reasons.estimate, {p.name: p.whole for p in reasons.parameters})


def _entry(split: Split, p: Placement, whole: str | None) -> PlacedEntry:
    shards = [
        ShardEntry(
            server=s.server, start=s.start, stop=s.stop, step=s.step, bytes=split.shard_bytes(p, s)
        )
        for s in p.shards
    ]
    entry = PlacedEntry(name=p.name, shape=[*p.shape], sparse=p.sparse, whole=whole, shards=shards)
    if p.hashing:
        entry["hashed"] = True
    return entry


def _traffic(split: Split, every: int) -> TrafficEntry:
    """For one trainer, and at most: an id that occurs twice in a batch travels once."""
    placed = {parameter.name: parameter for parameter in split.plan.parameters}
    pulled = pushed = 0
    dtypes = []
    for number, task in enumerate(split.plan.tasks):
        for name, parameter in ((name, placed[name]) for name in task.pulls):
            if not parameter.shards:
                continue
            count, size = 0, math.prod(parameter.shape)
            if parameter.sparse:
                count = rows_moved(split, number, parameter, every)
                size = count * parameter.shape[1]
            down, up = task.pulls[name], task.pushes.get(name)
            if split.plan.merges:
                down, up = parameter.dtype, up and parameter.dtype
            if parameter.wire:
                down, up = parameter.wire, up and parameter.wire
            id_bytes = ITEM_SIZE[parameter.id_dtype] if count else 0
            pulled += size * ITEM_SIZE[down] + count * id_bytes
            if up:
                pushed += size * ITEM_SIZE[up] + count * (id_bytes + split.row_overhead)
                dtypes.append(up)
    return {
        "batch": BATCH,
        "every": every,
        "gradient_dtype": min(dtypes, key=ITEM_SIZE.__getitem__, default=None),
        "pull_bytes": pulled,
        "push_bytes": pushed,
    }
