"""A split for Paddle's own servers, and the check that its programs fit the plan."""

import math
from collections.abc import Iterator
from functools import cached_property

from ...ir.model import Op, Program, Value
from ...passes.rates import last_values
from ...passes.schedule import COUNTER
from ..placement import Placement, Shard
from ..plan import TRAINER, server_role
from ..split import Split
from .fleet_plan import FleetPlan, FleetTable
from .remote_lookups import ids_looked_up
from .remote_ops import DISTRIBUTED_MODES, LISTEN, LOOKUP, PUSH, SEND
from .table_config import CONFIG_NAME, table_config

_FLOAT_BYTES, _ID_BYTES = 4, 8
# Beside a row, the servers keep five numbers of click statistics, and are pushed three.
_KEPT_WITH_ROW, _PUSHED_WITH_ROW = 5, 3
_ADAM_POWERS = 4


class FleetSplit(Split):
    plan: FleetPlan
    row_overhead = _FLOAT_BYTES * _PUSHED_WITH_ROW

    @property
    def main(self) -> Program:
        return self.program(TRAINER, "main")

    @property
    def loss(self) -> Value:
        return next(value for value in self.main.values() if value.name == self.plan.loss)

    @cached_property
    def _tables(self) -> dict[str, FleetTable]:
        return {name: table for table in self.plan.tables for name in table.tensors}

    def on_trainers(self) -> dict[str, Value]:
        made = last_values(self.startup(TRAINER))
        return {name: made[name] for name in self.plan.shapes if name not in self._tables}

    def configs(self) -> dict[str, str]:
        return {CONFIG_NAME: table_config(self.plan)}

    def shard_bytes(self, parameter: Placement, shard: Shard) -> int:
        table = self._tables[parameter.name]
        copies, powers = (3, _ADAM_POWERS) if table.rule.optimizer == "adam" else (1, 0)
        if not table.sparse:
            return shard.height * _FLOAT_BYTES * copies
        floats = copies * table.width + powers + _KEPT_WITH_ROW
        return shard.height * (_FLOAT_BYTES * floats + _ID_BYTES)

    def server_bytes(self, server: int) -> int:
        held = (p for p in self.plan.parameters if p.name != COUNTER)
        return sum(self.shard_bytes(p, shard) for p in held if (shard := p.shard_on(server)))

    def ids(self, task: int, table: str) -> list[Value]:
        return list(ids_looked_up(self.main, self._tables[table]))

    def mismatches(self) -> Iterator[str]:
        plan, main = self.plan, self.main
        if not any(value.name == plan.loss for value in main.values()):
            yield f"the trainer computes no {plan.loss}"
        remote = [op for op in main.walk() if op.kind in (LOOKUP, PUSH, SEND)]
        for op in (op for op in remote if not _fits(op, plan)):
            yield f"the trainer's {op.type} op does not fit table {op.attrs.get('table_id')}"
        reached = {op.attrs["table_id"] for op in remote}
        yield from (f"no op uses table {t.id}" for t in plan.tables if t.id not in reached)
        for p in plan.parameters:
            if p.name != COUNTER and plan.shapes.get(p.name) != p.shape:
                yield f"{p.name} is not listed as a parameter of shape {list(p.shape)}"
        sparse = {table.name for table in plan.sparse}
        own = {name: shape for name, shape in plan.shapes.items() if name not in sparse}
        own |= {p.name: p.shape for p in plan.parameters if not p.sparse}
        yield from _unmade(self, TRAINER, own)
        for name, size in plan.statistics.items():
            if name not in own or last_values(self.startup(TRAINER))[name].size != size:
                yield f"the trainer keeps no {name} of {size:,} values"
        for index in range(plan.servers):
            yield from _server_mismatches(self, index)


def _fits(op: Op, plan: FleetPlan) -> bool:
    table = next((table for table in plan.tables if table.id == op.attrs.get("table_id")), None)
    if table is None or table.sparse == (op.kind == SEND):
        return False
    if op.kind == SEND:
        return len(op.inputs.get("x", ())) == len(table.tensors)
    rows = op.input("w" if op.kind == LOOKUP else "outputs")
    return rows is not None and (rows.shape or ())[-1:] == (table.width,)


def _server_mismatches(split: FleetSplit, index: int) -> Iterator[str]:
    plan, role = split.plan, server_role(index)
    listens = [op.attrs for op in split.program(role, "main").walk() if op.kind == LISTEN]
    found = [(a.get("pserver_id"), a.get("Fanin"), a.get("distributed_mode")) for a in listens]
    if found != [(index, plan.trainers, DISTRIBUTED_MODES[plan.mode])]:
        yield f"{role} is not server {index} of {plan.trainers} trainers in {plan.mode} mode"
    shards = plan.shards_on(index)
    yield from _unmade(split, role, {t.name: (s.height, t.width) for t, s in shards})


def _unmade(split: FleetSplit, role: str, shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    made = last_values(split.startup(role))
    for name, shape in shapes.items():
        if name not in made or made[name].size != math.prod(shape):
            yield f"{split.plan.file(role, 'startup')} makes no {name} of shape {list(shape)}"
