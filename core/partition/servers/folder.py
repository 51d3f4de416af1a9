"""A split's programs by file name, and the check that they are those of its cluster.json."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...ir.model import Cell, Op, Program, Value
from ..cluster import TRAINER, mismatch, read_programs, roles, server_role
from ..tables import padding_row
from .layout import OVERFLOW_FEED, Cluster, Task, gradient_feed, read_cluster, rows_feed

# The prefix of the programs with which a geo trainer updates its own weights.
LOCAL = "local-"


@dataclass(frozen=True)
class Split:
    cluster: Cluster
    programs: dict[str, Program]

    def program(self, role: str, stem: str, task: int = 0) -> Program:
        return self.programs[self.cluster.file(role, stem, task)]

    def feeds(self) -> dict[str, Value]:
        return batch_feeds(self.cluster, partial(self.program, TRAINER))

    def mains(self) -> list[Program]:
        return [self.program(TRAINER, "main", task) for task in range(len(self.cluster.tasks))]

    def startups(self) -> list[Program]:
        return [program for name, program in self.programs.items() if "startup" in name]

    def on_trainers(self) -> dict[str, Value]:
        """The stored tensors of which each trainer has its own."""
        return self.program(TRAINER, "startup").persistables()


def batch_feeds(cluster: Cluster, program: Callable[[str, int], Program]) -> dict[str, Value]:
    """What a batch must hold. `program` gives the trainer's programs by stem and task."""
    feeds: dict[str, Value] = {}
    for number, task in enumerate(cluster.tasks):
        own = {value.name: value for value in program("main", number).feeds()}
        for lookup in task.lookups:
            slots = own.pop(lookup.slots)
            if not task.computes_ids:
                own.setdefault(lookup.ids, slots.like(Cell(lookup.ids)))
        if task.computes_ids:
            own |= {value.name: value for value in program("ids", number).feeds()}
        feeds |= own
    return feeds


def role_files(cluster: Cluster, role: str) -> list[str]:
    is_geo = cluster.mode == "geo"
    names = [cluster.file(role, "startup")]
    if role == TRAINER and is_geo:
        names.append(cluster.file(role, f"{LOCAL}startup"))
    for number, task in enumerate(cluster.tasks):
        if role == TRAINER:
            stems = {"main": True, "ids": task.computes_ids, f"{LOCAL}main": is_geo}
            stems[f"{LOCAL}norms"] = is_geo and bool(task.norms)
        else:
            stems = {"main": not (is_geo and number), "norms": bool(task.norms) and not is_geo}
        names += [cluster.file(role, stem, number) for stem, exists in stems.items() if exists]
    return names


def read_split(folder: Path) -> Split:
    cluster = read_cluster(folder)
    names = (name for role in roles(cluster.servers) for name in role_files(cluster, role))
    split = Split(cluster, read_programs(folder, names, cluster.format))
    if problem := next(mismatches(split), None):
        raise mismatch(folder, problem)
    return split


def mismatches(split: Split) -> Iterator[str]:
    """Each way in which the programs differ from what the cluster says of them."""
    cluster = split.cluster
    for number, task in enumerate(cluster.tasks):
        yield from _trainer_problems(split, number, task)
    for server in range(cluster.servers):
        yield from _server_problems(split, server)
    holder = (TRAINER, f"{LOCAL}startup") if cluster.mode == "geo" else (server_role(0), "startup")
    if cluster.loss_scale and cluster.loss_scale not in split.program(*holder).persistables():
        yield f"{cluster.file(*holder)} does not create {cluster.loss_scale}"


def _trainer_problems(split: Split, number: int, task: Task) -> Iterator[str]:
    cluster = split.cluster
    file, main = cluster.file(TRAINER, "main", number), split.program(TRAINER, "main", number)
    stored, placed = main.persistables(), {p.name: p for p in cluster.parameters}
    shapes = {n: (-1, *p.shape[1:]) if p.sparse else p.shape for n, p in placed.items()}
    for name, dtype in task.pulls.items():
        if name not in stored or (stored[name].shape, stored[name].dtype) != (shapes[name], dtype):
            yield f"{file} does not read {name} as {dtype}{list(shapes[name])}"
    read = {value.name for value in main.inputs if value.cell.persistable}
    for name in sorted(read - {*task.pulls, *split.on_trainers(), cluster.loss_scale}):
        yield f"{file} reads {name}, which is neither pulled nor created"
    outputs = [value for _, value in main.fetches()]
    # Paddle declares the gradient of a scalar with or without a dimension.
    expected = [(shapes[name] or (1,), dtype) for name, dtype in task.pushes.items()]
    gradients = [(value.shape or (1,), value.dtype) for value in outputs[1 : 1 + len(expected)]]
    if len(outputs) != 1 + len(expected) + bool(cluster.loss_scale) or gradients != expected:
        yield f"{file} does not return the gradients that are pushed"
    yield from (f"{file} {problem}" for problem in _lookup_problems(split, number, task))


def _lookup_problems(split: Split, number: int, task: Task) -> Iterator[str]:
    main = split.program(TRAINER, "main", number)
    ids = dict(split.program(TRAINER, "ids", number).fetches()) if task.computes_ids else None
    tables = {parameter.name for parameter in split.cluster.parameters if parameter.sparse}
    found = {key for op in main.walk() if (key := _lookup_key(op)) and key[0] in tables}
    for lookup in task.lookups:
        row = None if lookup.padding is None else task.paddings(lookup.table).index(lookup.padding)
        key = (lookup.table, lookup.slots, row)
        if key not in found or (ids is not None and lookup.ids not in ids):
            yield f"has no such lookup of {lookup.table} by {lookup.ids}"
        found.discard(key)
    yield from (f"has a lookup of {table} that is not listed" for table, _, _ in found)


def _lookup_key(op: Op) -> tuple[str, str, int | None] | None:
    """An embedding op's table, the feed of its slots, and its padding row."""
    table, slots = op.input("weight"), op.input("x")
    if op.kind != "embedding" or not table or not slots:
        return None
    # Where the ids are sequences, the slots are given their offsets first.
    fed = slots.producer.input("x") if slots.producer else slots
    return (table.name, fed.name, padding_row(op)) if fed else None


def _server_problems(split: Split, server: int) -> Iterator[str]:
    cluster, role = split.cluster, server_role(server)
    made = split.program(role, "startup").persistables()
    held = set()
    for parameter in cluster.parameters:
        shard = parameter.shard_on(server)
        for name in (parameter.name, *parameter.state):
            found = made[name].shape if name in made else None
            if found != (shard and shard.shape(parameter.shape)):
                yield f"{cluster.file(role, 'startup')} creates other rows of {name}"
        if shard:
            held.add(parameter.name)
        if parameter.name in made and made[parameter.name].dtype != parameter.dtype:
            yield f"{cluster.file(role, 'startup')} creates {parameter.name} in another dtype"
    is_geo = cluster.mode == "geo"
    for number, task in enumerate(cluster.tasks[: 1 if is_geo else None]):
        file, main = cluster.file(role, "main", number), split.program(role, "main", number)
        for name, value in main.persistables().items():
            if name not in made or made[name].size != value.size:
                yield f"{file} and its startup program differ on {name}"
        pushed = held & {name for t in (cluster.tasks if is_geo else [task]) for name in t.pushes}
        needed = set(map(gradient_feed, pushed))
        offered = {*needed, *map(rows_feed, pushed), *task.norms}
        offered.update([OVERFLOW_FEED] if cluster.loss_scale else [])
        if not needed <= {value.name for value in main.feeds()} <= offered:
            yield f"{file} does not take the gradients that are pushed"
        if unlisted := _unlisted_state(cluster, main):
            yield f"{file} keeps {unlisted[0]}, which is not listed as a parameter's state"
        if is_geo == any(op.inputs.get("param") for op in main.walk()) and pushed:
            yield f"{file} was not written for {cluster.mode} mode"


def _unlisted_state(cluster: Cluster, main: Program) -> list[str]:
    """The optimizers' stored tensors that have their shard's shape, but would not be cut."""
    listed = {name for p in cluster.parameters for name in (p.name, *p.state)}
    return [
        value.name
        for op in main.walk()
        for shard in op.inputs.get("param", ())
        for value in op.operands()
        if value.cell.persistable and value.shape == shard.shape and value.size != 1
        if value.name not in listed
    ]
