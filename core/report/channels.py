"""What each role of a split sends another, with its bytes."""

import math
import sys
from collections import defaultdict

from ..ir.dtypes import ITEM_SIZE
from ..ir.model import Cell, Value
from ..partition.auto_mode import bytes_at_batch, elements_at_batch
from ..partition.cut.cut_plan import Crossing, CutPlan
from ..partition.federated.federated_plan import FederatedPlan
from ..partition.placement import Placement, Shard
from ..partition.plan import server_role
from ..partition.split import Split
from .sections import ChannelEntry, TravellingEntry


def channel_entries(split: Split, every: int) -> list[ChannelEntry]:
    """For one trainer's batches of `every` steps. Channels that carry nothing are left out."""
    plan, placed = split.plan, {parameter.name: parameter for parameter in split.plan.parameters}
    servers = {server_role(number): number for number in range(plan.servers)}
    carried: dict[tuple[str, str], list[TravellingEntry]] = defaultdict(list)
    for crossing in plan.cut.crossings if isinstance(plan, CutPlan) else ():
        carried[crossing.source, crossing.target].append(_of_crossing(crossing))
    for task in range(len(plan.tasks)):
        for source, target, tensors in plan.channels(task):
            server = servers.get(source, servers.get(target))
            for name, dtype in tensors.items() if server is not None else ():
                wire = placed[name].wire or (placed[name].dtype if plan.k_steps else dtype)
                entry = _of_parameter(split, task, placed[name], server or 0, wire, every)
                carried[source, target].append(entry)
    return [
        ChannelEntry(source=source, target=target, tensors=own, bytes=sum(t["bytes"] for t in own))
        for (source, target), own in carried.items()
    ]


def rows_moved(
    split: Split, task: int, table: Placement, every: int, shard: Shard | None = None
) -> int:
    """The most that one trainer exchanges in `every` steps: with one shard, or with all."""
    plan, looked_up = split.plan, sum(map(elements_at_batch, split.ids(task, table.name)))
    height = sys.maxsize if table.hashing else shard.height if shard else table.shape[0]

    def within(steps: int) -> int:
        return min(-(-steps * looked_up // (len(table.shards) if shard else 1)), height)

    if isinstance(plan, FederatedPlan) and not table.hashing:
        return every * within(1) if table in plan.remote else height
    return within(every)


def _of_crossing(c: Crossing) -> TravellingEntry:
    nbytes = bytes_at_batch(Value(Cell(c.tensor), c.dtype, c.shape))
    entry = TravellingEntry(name=c.tensor, dtype=c.dtype, shape=[*c.shape], bytes=nbytes)
    entry.update({"fed_as": c.name, "is_gradient": c.is_gradient})
    return entry


def _of_parameter(
    split: Split, task: int, parameter: Placement, server: int, dtype: str, every: int
) -> TravellingEntry:
    name, shard = parameter.name, parameter.shard_on(server)
    assert shard
    shape, ids = shard.shape(parameter.shape), 0
    if parameter.sparse:
        ids = rows_moved(split, task, parameter, every, shard)
        shape = (ids, *shape[1:])
    elif split.plan.runtime == "fleet":
        shape = (shard.height,)  # its shards are of the elements
    nbytes = math.prod(shape) * ITEM_SIZE[dtype] + (ids and ids * ITEM_SIZE[parameter.id_dtype])
    return TravellingEntry(name=name, dtype=dtype, shape=[*shape], bytes=nbytes)
