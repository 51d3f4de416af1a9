"""What each role starts from: `--init`, and for the rest its own startup program."""

from collections.abc import Mapping
from pathlib import Path

from ...execution.session import Session
from ...formats.tensors import Array
from ...ir.dtypes import FP32
from ...ir.model import Cell, Value
from ...partition.fleet.plan import FleetTable
from ...partition.fleet.split import FleetSplit
from ...partition.placement import Shard
from ...partition.plan import TRAINER, server_role
from ..parameter_files import read_init


def read_starting_values(folder: FleetSplit, path: Path | None) -> dict[str, Array]:
    own = folder.main.persistables()
    shapes = folder.plan.shapes.items()
    stored = {name: own.get(name) or Value(Cell(name), FP32, shape) for name, shape in shapes}
    return read_init(path, stored) if path else {}


def started_session(folder: FleetSplit, init: Mapping[str, Array], seed: int) -> Session:
    """A trainer's. With one seed, all of them agree on the tensors that no server holds."""
    session = Session()
    session.seed(seed)
    session.run(folder.startup(TRAINER), fetch=[])
    sparse = {table.name for table in folder.plan.sparse}
    session.update((name, array) for name, array in init.items() if name not in sparse)
    return session


def starting_rows(
    folder: FleetSplit, index: int, init: Mapping[str, Array], seed: int
) -> list[tuple[FleetTable, Shard, Array]]:
    """A server's. Its own initialiser knows only a uniform range, so the model's is run."""
    shards = folder.plan.shards_on(index)
    session = Session()
    if any(table.name not in init for table, _ in shards):
        session.seed(seed + 1 + index)
        session.run(folder.startup(server_role(index)), fetch=[])
    return [
        (
            table,
            shard,
            init[table.name][shard.rows] if table.name in init else session.get(table.name),
        )
        for table, shard in shards
    ]
