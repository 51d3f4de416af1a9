"""What each role starts from: `--init`, and for the rest its own startup program."""

from collections.abc import Mapping

from ...checkpoint.signature import StoredTensors, signature_of_split
from ...execution.session import Session
from ...formats.tensors import Array
from ...ir.dtypes import FP32
from ...ir.model import Cell, Value
from ...partition.fleet.fleet_plan import FleetTable
from ...partition.fleet.fleet_split import FleetSplit
from ...partition.placement import Shard
from ...partition.plan import TRAINER, server_role
from ..seeds import Seeds


def stored_tensors(split: FleetSplit) -> StoredTensors:
    own, shapes = split.main.persistables(), split.plan.shapes
    whole = {name: own.get(name) or Value(Cell(name), FP32, shapes[name]) for name in shapes}
    return StoredTensors(
        signature=signature_of_split(split), stored=whole, parameter_names=[*whole]
    )


def started_session(split: FleetSplit, init: Mapping[str, Array], seeds: Seeds) -> Session:
    """A trainer's."""
    session = Session()
    session.seed(seeds.startup())
    session.run(split.startup(TRAINER), fetch=[])
    sparse = {table.name for table in split.plan.sparse}
    session.update((name, array) for name, array in init.items() if name not in sparse)
    return session


def starting_rows(
    split: FleetSplit, index: int, init: Mapping[str, Array], seeds: Seeds
) -> list[tuple[FleetTable, Shard, Array]]:
    """A server's. Its own initialiser knows only a uniform range, so the model's is run."""
    shards = split.plan.shards_on(index)
    session = Session()
    if any(table.name not in init for table, _ in shards):
        session.seed(seeds.role(index))
        session.run(split.startup(server_role(index)), fetch=[])
    return [
        (
            table,
            shard,
            init[table.name][shard.rows] if table.name in init else session.get(table.name),
        )
        for table, shard in shards
    ]
