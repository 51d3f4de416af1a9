"""What report.json says of a fleet split: the same keys as for Ray."""

import math
from dataclasses import asdict
from typing import Any

from ...ir.model import Program
from .. import modes
from .embeddings import ids_looked_up
from .layout import RUNTIME, Layout, Table

Json = dict[str, Any]

_FLOAT_BYTES, _ID_BYTES = 4, 8
# Beside a row, the servers keep five numbers of click statistics, and are pushed three.
_KEPT_WITH_ROW, _PUSHED_WITH_ROW = 5, 3
_ADAM_POWERS = 4


def split_section(layout: Layout, trainer: Program, estimate: Json | None) -> Json:
    placed = [
        entry
        for table in layout.tables
        for entry in (_rows(table, layout) if table.sparse else _elements(table, layout))
        if entry["name"] in layout.parameters
    ]
    shards = [shard for entry in placed for shard in entry["shards"]]
    held = [[s["bytes"] for s in shards if s["server"] == n] for n in range(layout.servers)]
    on_servers = {entry["name"] for entry in placed}
    return {
        "runtime": RUNTIME,
        "mode": layout.mode,
        "trainers": layout.trainers,
        "k_steps": layout.k_steps if layout.mode == "geo" else None,
        "estimate": estimate,
        "parameters": placed,
        "servers": [
            {
                "server": n,
                "bytes": sum(sizes),
                "shards": len(sizes),
                "endpoint": layout.endpoints[n],
            }
            for n, sizes in enumerate(held)
        ],
        "on_trainers": [name for name in layout.parameters if name not in on_servers],
        "traffic": _traffic(layout, trainer),
    }


def _copies(table: Table) -> int:
    return 3 if table.rule.optimizer == "adam" else 1


def _entry(table: Table, name: str, shards: list[Json]) -> Json:
    shape = list(table.tensors[name])
    unit = "rows" if table.sparse else "elements"
    described = {"name": name, "shape": shape, "sparse": table.sparse, "whole": None}
    return described | {"unit": unit, "shards": shards}


def _rows(table: Table, layout: Layout) -> list[Json]:
    powers = _ADAM_POWERS if table.rule.optimizer == "adam" else 0
    row_bytes = _FLOAT_BYTES * (_copies(table) * table.width + powers + _KEPT_WITH_ROW) + _ID_BYTES
    shards = [asdict(s) | {"bytes": s.height * row_bytes} for s in layout.shards(table)]
    return [_entry(table, table.name, shards)]


def _elements(table: Table, layout: Layout) -> list[Json]:
    """Paddle's client cuts a dense table into equal parts, wherever its tensors end."""
    part, offset, entries = layout.dense_part(table.size), 0, []
    for name, shape in table.tensors.items():
        size, shards = math.prod(shape), []
        for server in range(offset // part, (offset + size - 1) // part + 1):
            start, stop = max(server * part - offset, 0), min((server + 1) * part - offset, size)
            nbytes = (stop - start) * _FLOAT_BYTES * _copies(table)
            span = {"start": start, "stop": stop, "step": 1}
            shards.append({"server": server, **span, "bytes": nbytes})
        entries.append(_entry(table, name, shards))
        offset += size
    return entries


def _traffic(layout: Layout, trainer: Program) -> Json:
    every = layout.k_steps if layout.mode == "geo" else 1
    pulled = pushed = _FLOAT_BYTES * sum(table.size for table in layout.dense)
    for table in layout.sparse:
        count = sum(map(modes.elements_at_batch, ids_looked_up(trainer, table)))
        rows = min(every * count, table.height)
        pulled += rows * (_ID_BYTES + _FLOAT_BYTES * table.width)
        if table.rule.rate:
            pushed += rows * (_ID_BYTES + _FLOAT_BYTES * (table.width + _PUSHED_WITH_ROW))
    sizes = {"pull_bytes": pulled, "push_bytes": pushed}
    return {"batch": modes.BATCH, "every": every, "gradient_dtype": "float32", **sizes}
