"""Reads a fleet folder, and checks that its files belong together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...formats.files import read_bounded
from ...ir.model import Op, Program, Value
from ...passes.rates import last_values
from ...passes.schedule import COUNTER
from ..cluster import (
    CLUSTER_NAME,
    CONVERT_AGAIN,
    TRAINER,
    invalid,
    mismatch,
    program_file,
    read_document,
    read_programs,
    roles,
    server_role,
)
from .layout import Layout, parse_layout
from .remote_ops import DISTRIBUTED_MODES, LISTEN, LOOKUP, PUSH, SEND
from .table_config import CONFIG_NAME, table_config

_MOST_CONFIG_BYTES = 2**26


@dataclass(frozen=True)
class FleetFolder:
    layout: Layout
    # By file name.
    programs: dict[str, Program]

    @property
    def main(self) -> Program:
        return self.programs[main_file(TRAINER)]

    @property
    def loss(self) -> Value:
        return next(value for value in self.main.values() if value.name == self.layout.loss)

    def startup(self, role: str) -> Program:
        return self.programs[startup_file(role)]


def main_file(role: str) -> str:
    return program_file(role, "main", "desc")


def startup_file(role: str) -> str:
    return program_file(role, "startup", "desc")


def read_folder(folder: Path) -> FleetFolder:
    try:
        layout = parse_layout(read_document(folder))
    except ValueError as error:
        raise invalid(folder, error) from None
    names = [file(role) for role in roles(layout.servers) for file in (main_file, startup_file)]
    found = FleetFolder(layout, read_programs(folder, names, "desc"))
    if problem := next(_mismatches(found), None):
        raise mismatch(folder, problem)
    # Paddle runs the commands that a table config may name, so only a generated one is used.
    config = read_bounded(folder / CONFIG_NAME, _MOST_CONFIG_BYTES)
    if config.split() != table_config(layout).encode().split():
        raise InputError(f"{folder / CONFIG_NAME} does not match {CLUSTER_NAME}.", CONVERT_AGAIN)
    return found


def _mismatches(folder: FleetFolder) -> Iterator[str]:
    layout, main = folder.layout, folder.main
    if not any(value.name == layout.loss for value in main.values()):
        yield f"the trainer computes no {layout.loss}"
    remote = [op for op in main.walk() if op.kind in (LOOKUP, PUSH, SEND)]
    for op in (op for op in remote if not _fits(op, layout)):
        yield f"the trainer's {op.type} op does not fit table {op.attrs.get('table_id')}"
    reached = {op.attrs["table_id"] for op in remote}
    yield from (f"no op uses table {t.id}" for t in layout.tables if t.id not in reached)
    for name, shape in (item for table in layout.tables for item in table.tensors.items()):
        if name != COUNTER and layout.parameters.get(name) != shape:
            yield f"{name} is not listed as a parameter of shape {list(shape)}"
    sparse = {table.name for table in layout.sparse}
    own = {name: shape for name, shape in layout.parameters.items() if name not in sparse}
    own |= {name: shape for table in layout.dense for name, shape in table.tensors.items()}
    yield from _unmade(folder, TRAINER, own)
    for name, size in layout.statistics.items():
        if name not in own or last_values(folder.startup(TRAINER))[name].size != size:
            yield f"the trainer keeps no {name} of {size:,} values"
    for index in range(layout.servers):
        yield from _server_mismatches(folder, index)


def _fits(op: Op, layout: Layout) -> bool:
    table = next((table for table in layout.tables if table.id == op.attrs.get("table_id")), None)
    if table is None or table.sparse == (op.kind == SEND):
        return False
    if op.kind == SEND:
        return len(op.inputs.get("x", ())) == len(table.tensors)
    rows = op.input("w" if op.kind == LOOKUP else "outputs")
    return rows is not None and (rows.shape or ())[-1:] == (table.width,)


def _server_mismatches(folder: FleetFolder, index: int) -> Iterator[str]:
    layout, role = folder.layout, server_role(index)
    listens = [op.attrs for op in folder.programs[main_file(role)].walk() if op.kind == LISTEN]
    found = [(a.get("pserver_id"), a.get("Fanin"), a.get("distributed_mode")) for a in listens]
    if found != [(index, layout.trainers, DISTRIBUTED_MODES[layout.mode])]:
        yield f"{role} is not server {index} of {layout.trainers} trainers in {layout.mode} mode"
    shards = layout.shards_on(index)
    yield from _unmade(folder, role, {t.name: (s.height, t.width) for t, s in shards})


def _unmade(folder: FleetFolder, role: str, shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    made = last_values(folder.startup(role))
    for name, shape in shapes.items():
        if name not in made or made[name].size != math.prod(shape):
            yield f"{startup_file(role)} makes no {name} of shape {list(shape)}"
