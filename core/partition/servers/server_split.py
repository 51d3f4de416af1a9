"""A split whose servers run programs, and the check that those fit the plan."""

from collections.abc import Iterator
from functools import cached_property

from ...ir.model import Op, Program, Value
from ..embeddings import padding_row
from ..placement import Placement, Shard, hash_tables_of
from ..plan import LOCAL, OVERFLOW_FEED, TRAINER, SplitPlan, Task, gradient_feed, rows_feed
from ..split import Split


class ServerSplit(Split):
    @cached_property
    def _stored(self) -> list[dict[str, Value]]:
        return [self.server_program(n, "startup").persistables() for n in range(self.plan.servers)]

    def shard_bytes(self, parameter: Placement, shard: Shard) -> int:
        """A hash table starts with none."""
        tensors = () if parameter.hashing else parameter.tensors
        return sum(self._stored[shard.server][name].nbytes for name in tensors)

    def server_bytes(self, server: int) -> int:
        return sum(value.nbytes for value in self._stored[server].values())

    def ids(self, task: int, table: str) -> list[Value]:
        slots = {lookup.slots for lookup in self.plan.tasks[task].lookups if lookup.table == table}
        return [value for value in self.mains()[task].feeds() if value.name in slots]

    def received(self, server: int) -> list[set[str]]:
        """For each task, the parameters whose gradients the server's main program takes."""
        held = {parameter.name for parameter in self.plan.parameters if parameter.shard_on(server)}
        return [task.pushes.keys() & held for task in self.plan.tasks]

    def mismatches(self) -> Iterator[str]:
        plan = self.plan
        for number, task in enumerate(plan.tasks):
            yield from _trainer_problems(self, number, task)
        for server in range(plan.servers):
            yield from server_problems(self, server, self.received(server))
        if plan.cache:
            yield from _cache_problems(self, plan.cache.tables)
        file = (
            plan.file(TRAINER, f"{LOCAL}startup") if plan.merges else plan.server_file(0, "startup")
        )
        if plan.loss_scale and plan.loss_scale not in self.programs[file].persistables():
            yield f"{file} does not create {plan.loss_scale}"

    def main_name(self, task: int) -> str:
        """What messages call that one of `mains`."""
        return self.plan.file(TRAINER, "main", task)


def _trainer_problems(split: ServerSplit, number: int, task: Task) -> Iterator[str]:
    plan = split.plan
    file, main = split.main_name(number), split.mains()[number]
    stored = main.persistables()
    shapes = {p.name: p.pulled_shape for p in plan.parameters}
    for name, dtype in task.pulls.items():
        if name not in stored or (stored[name].shape, stored[name].dtype) != (shapes[name], dtype):
            yield f"{file} does not read {name} as {dtype}{list(shapes[name])}"
    read = {value.name for value in main.inputs if value.cell.persistable}
    for name in sorted(read - {*task.pulls, *split.on_trainers(), plan.loss_scale}):
        yield f"{file} reads {name}, which is neither pulled nor created"
    outputs = [value for _, value in main.fetches()]
    # Paddle declares the gradient of a scalar with or without a dimension.
    expected = [(shapes[name] or (1,), dtype) for name, dtype in task.pushes.items()]
    gradients = [(value.shape or (1,), value.dtype) for value in outputs[1 : 1 + len(expected)]]
    if len(outputs) != 1 + len(expected) + bool(plan.loss_scale) or gradients != expected:
        yield f"{file} does not return the gradients that are pushed"
    yield from (f"{file} {problem}" for problem in _lookup_problems(split, number, task))


def _cache_problems(split: Split, tables: tuple[str, ...]) -> Iterator[str]:
    plan, scalars = split.plan, split.program(TRAINER, f"{LOCAL}startup").persistables().keys()
    if not scalars <= split.server_program(0, "startup").persistables().keys():
        yield f"{plan.file(TRAINER, f'{LOCAL}startup')} creates what server 0 does not keep"
    for number, task in enumerate(plan.tasks):
        trained = [p for p in plan.parameters if p.name in tables and p.name in task.pushes]
        stored = split.program(TRAINER, f"{LOCAL}main", number).persistables().keys() - scalars
        tables_and_state = {name for p in trained for name in p.tensors}
        if not {p.name for p in trained} <= stored <= tables_and_state:
            yield f"{plan.file(TRAINER, f'{LOCAL}main', number)} does not update the cached tables"


def _lookup_problems(split: Split, number: int, task: Task) -> Iterator[str]:
    main, ids_program = split.mains()[number], split.ids_program(number)
    ids = dict(ids_program.fetches()) if ids_program else None
    tables = {parameter.name for parameter in split.plan.parameters if parameter.sparse}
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


def server_problems(split: Split, server: int, received: list[set[str]]) -> Iterator[str]:
    plan = split.plan
    startup_file = plan.server_file(server, "startup")
    made = split.programs[startup_file].persistables()
    # The rows of a hash table are lent to the programs, and none creates it.
    lent = {
        name: (p.pulled_shape, p.dtype)
        for p in hash_tables_of(plan.parameters)
        if p.shard_on(server)
        for name in p.tensors
    }
    for parameter in plan.parameters:
        shard = None if parameter.hashing else parameter.shard_on(server)
        for name in parameter.tensors:
            found = made[name].shape if name in made else None
            if found != (shard and shard.shape(parameter.shape)):
                yield f"{startup_file} creates other rows of {name}"
        if parameter.name in made and made[parameter.name].dtype != parameter.dtype:
            yield f"{startup_file} creates {parameter.name} in another dtype"
    merges = plan.merges
    for number, task in enumerate(plan.tasks[: 1 if merges else None]):
        file = plan.server_file(server, "main", number)
        main = split.programs[file]
        for name, value in main.persistables().items():
            is_lent = lent.get(name) == (value.shape, value.dtype)
            if not is_lent and (name not in made or made[name].size != value.size):
                yield f"{file} and its startup program differ on {name}"
        pushed = set[str]().union(*received) if merges else received[number]
        needed = set(map(gradient_feed, pushed))
        offered = {*needed, *map(rows_feed, pushed), *task.norms}
        offered.update([OVERFLOW_FEED] if plan.loss_scale else [])
        if not needed <= {value.name for value in main.feeds()} <= offered:
            yield f"{file} does not take the gradients that are pushed"
        if unlisted := _unlisted_state(plan, main):
            yield f"{file} keeps {unlisted[0]}, which is not listed as a parameter's state"
        if merges == any(op.inputs.get("param") for op in main.walk()) and pushed:
            yield f"{file} was not written for {plan.mode} mode"


def _unlisted_state(plan: SplitPlan, main: Program) -> list[str]:
    """The optimizers' stored tensors that have their shard's shape, but would not be cut."""
    listed = {name for p in plan.parameters for name in p.tensors}
    return [
        value.name
        for op in main.walk()
        for shard in op.inputs.get("param", ())
        for value in op.operands()
        if value.cell.persistable and value.shape == shard.shape and value.size != 1
        if value.name not in listed
    ]
