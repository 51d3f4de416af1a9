"""A server: makes its own rows of each sparse table, then leaves the rest to Paddle."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...execution.session import load_paddle
from ...formats.tensors import Array
from ...partition.fleet.fleet_plan import FleetTable, host_and_port
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.fleet.table_config import table_config
from ...partition.placement import Shard
from ..seeds import Seeds
from .fleet_client import allow_large_messages, paddle_hosts
from .network import check_can_listen
from .processes import SendReport
from .starting_values import starting_rows

_ROWS_AT_ONCE = 2**12
# Slot, days unseen, delta score, shows and clicks.
_STATISTICS = "0 0 0 0 0"
_EXACT = "%.9g"


def serve(
    split: FleetSplit,
    index: int,
    endpoints: Sequence[str],
    init: Mapping[str, Array],
    seeds: Seeds,
    send: SendReport,
) -> None:
    """Returns when a trainer stops the servers."""
    plan, core = split.plan, load_paddle().base.core
    check_can_listen(endpoints[index])
    allow_large_messages()
    fleet, hosts = core.DistFleetWrapper(), paddle_hosts(endpoints)
    fleet.init_server(table_config(plan), hosts, index, plan.trainers, [core.ProgramDesc()])
    # Paddle gives the path to a shell, so it is a bare name within the working directory.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for table, shard, rows in starting_rows(split, index, init, seeds):
            _write_rows(Path("tables", f"{table.id:03d}"), table, shard, rows, plan.servers)
            fleet.load_sparse("tables", "0", table.id)
        os.chdir(os.sep)
    fleet.run_server(*host_and_port(endpoints[index]))


def _write_rows(folder: Path, table: FleetTable, shard: Shard, rows: Array, servers: int) -> None:
    """Paddle wants a file for every server, and reads only its own."""
    folder.mkdir(parents=True)
    paths = [folder / f"part-{server:05d}" for server in range(servers)]
    for path in paths:
        path.touch()
    line = f"%d {_STATISTICS} {_columns(table, 1)} {_columns(table, table.width - 1)}"
    line = " ".join(line.split()) + "\n"
    ids = range(shard.start, shard.stop, shard.step)
    with paths[shard.server].open("w") as file:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = slice(start, start + _ROWS_AT_ONCE)
            values = np.asarray(rows[chunk]).tolist()
            file.writelines(line % (n, *row) for n, row in zip(ids[chunk], values, strict=True))


def _columns(table: FleetTable, count: int) -> str:
    """A row is kept as its first column and the others, each followed by its optimizer's state."""
    rule = table.rule
    state = ["0"] * 2 * count + [repr(rule.beta1), repr(rule.beta2)]
    return " ".join([_EXACT] * count + (state if rule.optimizer == "adam" else []))
