"""The report's section on a split: placement, each server's bytes, and the traffic of a step."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ...ir.dtypes import ITEM_SIZE
from ..cluster import TRAINER, server_role
from ..modes import BATCH, elements_at_batch, reported_estimate
from .folder import Split
from .layout import Placed, Task

Json = dict[str, Any]

_ID_BYTES = 8


def split_section(split: Split, estimate: Json | None, whole: Mapping[str, str]) -> Json:
    """`whole` says why a parameter could not be cut."""
    cluster = split.cluster
    stored = [
        split.program(server_role(server), "startup").persistables()
        for server in range(cluster.servers)
    ]

    def describe(parameter: Placed) -> Json:
        names = (parameter.name, *parameter.state)
        shards = [
            asdict(shard) | {"bytes": sum(stored[shard.server][name].nbytes for name in names)}
            for shard in parameter.shards
        ]
        facts = {"name": parameter.name, "shape": list(parameter.shape), "sparse": parameter.sparse}
        return facts | {"whole": whole.get(parameter.name), "shards": shards}

    servers = [
        {
            "server": server,
            "bytes": sum(value.nbytes for value in tensors.values()),
            "shards": sum(parameter.name in tensors for parameter in cluster.parameters),
        }
        for server, tensors in enumerate(stored)
    ]
    return {
        "runtime": "ray",
        "mode": cluster.mode,
        "trainers": cluster.trainers,
        "k_steps": cluster.k_steps,
        "estimate": estimate,
        "parameters": [describe(parameter) for parameter in cluster.parameters],
        "servers": servers,
        "on_trainers": list(split.on_trainers()),
        "traffic": _traffic(split),
    }


def described_again(split: Split, reported: Any) -> Json:
    """The section for a written split. Only the reasons are taken from its earlier report."""
    whole = {}
    with suppress(LookupError, TypeError):
        whole = {p["name"]: str(p["whole"]) for p in reported["parameters"] if p["whole"]}
    return split_section(split, reported_estimate(reported), whole)


def _traffic(split: Split) -> Json:
    """For one trainer, and at most: an id that occurs twice in a batch travels once."""
    cluster = split.cluster
    every = cluster.k_steps or 1
    placed = {parameter.name: parameter for parameter in cluster.parameters}
    pulled = pushed = 0
    dtypes = []
    for number, task in enumerate(cluster.tasks):
        rows = _rows_looked_up(split, number, task)
        for name, parameter in ((name, placed[name]) for name in task.pulls):
            count = min(rows.get(name, 0) * every, parameter.shape[0]) if parameter.sparse else 0
            size = count * parameter.shape[1] if parameter.sparse else math.prod(parameter.shape)
            down, up = task.pulls[name], task.pushes.get(name)
            if cluster.mode == "geo":
                down, up = parameter.dtype, up and parameter.dtype
            pulled += size * ITEM_SIZE[down] + count * _ID_BYTES
            if up:
                pushed += size * ITEM_SIZE[up] + count * _ID_BYTES
                dtypes.append(up)
    return {
        "batch": BATCH,
        "every": every,
        "gradient_dtype": min(dtypes, key=ITEM_SIZE.__getitem__, default=None),
        "pull_bytes": pulled,
        "push_bytes": pushed,
    }


def _rows_looked_up(split: Split, number: int, task: Task) -> dict[str, int]:
    feeds = {value.name: value for value in split.program(TRAINER, "main", number).feeds()}
    rows: dict[str, int] = {}
    for lookup in task.lookups:
        rows[lookup.table] = rows.get(lookup.table, 0) + elements_at_batch(feeds[lookup.slots])
    return rows
