"""Sorts the update's ops by the parameter that they serve, and proves where they can be cut.

An op that reads one parameter's tensors runs where that parameter lives, and an op that reads
none runs on every server. A number that one parameter's ops hand to the others is a norm: each
server works out its part, and all are given the sum.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from ...analysis.graph import TrainingGraph
from ...analysis.op_roles import OUTPUT_KINDS, is_optimizer
from ...errors import InputError
from ...ir.dataflow import touched, upstream, written
from ...ir.model import Cell, Op, Program, Value
from ...ir.ports import has_trait, missing_port
from ..elementwise import is_elementwise, is_lazy, is_total, keeps_zero, updates_by_row

_ONE_PROCESS = "Train it without --servers, or build it with one of Paddle's standard optimizers."


@dataclass
class AnalysedUpdate:
    ops: list[Op]
    parameters: dict[str, Value]
    gradients: dict[str, Value]
    # The ops that run only in some steps, as under gradient merge.
    conditions: dict[Op, Value]
    # The name of the parameter that an op or a value belongs to. Shared ones have no entry.
    op_owner: dict[Op, str] = field(default_factory=dict)
    owner: dict[Value, str] = field(default_factory=dict)
    norms: list[Value] = field(default_factory=list)
    # Why a parameter cannot be cut.
    whole: dict[str, str] = field(default_factory=dict)
    # Values of a table's shape that are zero outside the pushed rows, so that those rows will do.
    compact: set[Value] = field(default_factory=set)
    # The optimizers that leave a table's other rows alone.
    by_row: set[Op] = field(default_factory=set)

    def stored(self) -> dict[str, Value]:
        """The stored tensors that the update reads or writes."""
        found: dict[str, Value] = {}
        for value in (v for op in self.ops for v in (*touched(op), *written(op))):
            if value.cell.persistable:
                found.setdefault(value.name, value)
        return found

    def tables_by_row(self) -> list[str]:
        """The tables of which the update stores only the pushed rows."""
        others = {
            self.op_owner[op]
            for op in self.op_owner
            if op not in self.by_row and any(v.cell.persistable for v in self._sharded(op))
        }
        return sorted({self.op_owner[op] for op in self.by_row} - others)

    def _sharded(self, op: Op) -> list[Value]:
        """The op's tensors that have its parameter's shape."""
        shape = self.parameters[self.op_owner[op]].shape
        return [value for value in (*op.operands(), *op.results()) if value.shape == shape]


def unsound(cause: str) -> InputError:
    return InputError(f"this program cannot be split soundly: {cause}.", _ONE_PROCESS)


def analyse_update(
    program: Program, graph: TrainingGraph, tables: Collection[str], conditions: dict[Op, Value]
) -> AnalysedUpdate:
    """`tables` are the parameters of whose gradient only some rows are pushed."""
    parameters, gradients, owners = {}, dict[str, Value](), dict[Cell, str]()
    for trained in (p for p in graph.parameters if p.optimizer):
        name, gradient = trained.name, trained.gradient
        if gradient is None or gradients.setdefault(name, gradient) is not gradient:
            raise unsound(f"{name} is not updated from exactly one gradient")
        if gradient.producer is None:
            raise unsound(f"nothing computes the gradient of {name}")
        if not (trained.value.size and trained.value.is_float and gradient.is_float):
            raise unsound(f"{name} or its gradient is no tensor of floats with a known shape")
        parameters[name] = trained.value
        for value in (trained.value, *trained.state.values()):
            if value is trained.value or value.cell in _overwritten(trained.optimizer):
                owners.setdefault(value.cell, name)
    if len(set(gradients.values())) < len(gradients):
        raise unsound("two parameters are updated from one gradient")
    ops = _server_ops(program, graph, set(gradients.values()), conditions)
    while True:
        # An average of a parameter is read before it is written, so its owner shows only later.
        update = AnalysedUpdate(ops, parameters, gradients, conditions)
        known = len(owners)
        _assign_owners(update, owners)
        if len(owners) == known:
            break
    if untyped := [v.name for v in update.owner if v.dtype is None and v.form != "none"]:
        raise unsound(f"the type of {untyped[0]} is not known")
    _find_compact(update, tables)
    _check_norms(update)
    return update


def _overwritten(op: Op | None) -> set[Cell]:
    return {value.cell for value in op.results()} if op else set()


def _server_ops(
    program: Program, graph: TrainingGraph, gradients: set[Value], conditions: dict[Op, Value]
) -> list[Op]:
    """The update's ops, and the constants that they share with the forward and backward passes."""
    own = {op for op in graph.update if op.kind not in OUTPUT_KINDS}
    read = [v for op in graph.update if op in own for v in touched(op) if v not in gradients]
    read += conditions.values()
    backward, feeds = set(graph.backward), set(program.feeds())
    borrowed = upstream(read, lambda op: op not in own and gradients.isdisjoint(op.results()))
    ops = [op for op in program.body.ops if op in own or op in borrowed]
    for op in ops:
        if port := missing_port(op):
            raise unsound(f"the update's {op.type} lacks its {port}")
        if op in backward and touched(op):
            raise unsound(f"no optimizer that ampify knows reads the result of {op.type}")
        if not feeds.isdisjoint(touched(op)) or op.kind == "feed":
            raise unsound(f"the update depends on the batch, through {op.type}")
    changed = {v.cell for op in own for v in written(op) if v.cell.persistable}
    trained = {p.value.cell for p in graph.parameters if p.optimizer}
    off_limits = changed - trained
    for op in (op for op in program.body.ops if op.kind not in OUTPUT_KINDS):
        if op in own:
            off_limits.update(value.cell for value in written(op) if value.cell.persistable)
            continue
        for value in touched(op):
            if value.producer in own or value.cell in off_limits:
                raise unsound(f"{op.type} reads {value.name}, which the update has changed")
        clashes = [v.name for v in written(op) if v.cell in trained]
        if clashes and op.kind != "data_norm_grad":
            raise unsound(f"{op.type} changes {clashes[0]} outside the update")
    return ops


def _assign_owners(update: AnalysedUpdate, owners: dict[Cell, str]) -> None:
    update.owner.update({gradient: name for name, gradient in update.gradients.items()})
    norms: dict[Value, None] = {}
    for op in update.ops:
        update.owner.update({v: owners[v.cell] for v in touched(op) if v.cell in owners})
        owned = [v for v in touched(op) if v in update.owner and v not in norms]
        tensors = [v for v in owned if not _is_summary(update, v)]
        names = {update.owner[v] for v in tensors} or {update.owner[v] for v in owned}
        if len(names) > 1 and tensors:
            raise unsound(f"{op.type} mixes the tensors of {' and '.join(sorted(names)[:2])}")
        name = names.pop() if len(names) == 1 else None
        norms.update({v: None for v in owned if update.owner[v] != name})
        if name is None:
            if has_trait(op, "random"):
                raise unsound(f"{op.type} would draw other numbers on each server")
            continue
        update.op_owner[op] = name
        update.owner.update(dict.fromkeys(written(op), name))
        for value in written(op):
            if value.cell.persistable and owners.setdefault(value.cell, name) != name:
                raise unsound(f"the updates of several parameters write {value.name}")
        parameter = update.parameters[name]
        is_norm = is_total(op) and op.operands()[0].size == parameter.size
        if is_norm and _is_summary(update, op.results()[0]):
            norms[op.results()[0]] = None
        elif not is_elementwise(op, parameter.shape) or _reads_shared_tensor(update, op):
            update.whole.setdefault(name, f"{op.type} needs all of it")
    update.norms = list(norms)


def _is_summary(update: AnalysedUpdate, value: Value) -> bool:
    """Whether this is one number that the update computed, which can be sent to every server."""
    maker = value.producer
    if maker not in update.op_owner or maker is None or value.cell.persistable or value.size != 1:
        return False
    return not is_elementwise(maker, (1,)) or is_total(maker) or _all_summaries(update, maker)


def _all_summaries(update: AnalysedUpdate, op: Op) -> bool:
    return all(_is_summary(update, v) for v in op.operands() if v in update.owner)


def _reads_shared_tensor(update: AnalysedUpdate, op: Op) -> bool:
    """Whether the op reads a shared tensor, which has no shards."""
    return any(v not in update.owner and v.size != 1 for v in op.operands() if v.form != "none")


def _find_compact(update: AnalysedUpdate, tables: Collection[str]) -> None:
    update.compact.update(value for name, value in update.gradients.items() if name in tables)
    for op, name in update.op_owner.items():
        tensors = [v for v in op.operands() if v.size != 1 and v.form != "none"]
        if is_optimizer(op):
            _classify_optimizer(update, op, name)
        elif update.compact.issuperset(tensors) and tensors and not op.blocks:
            out = op.results()[0]
            if not out.cell.persistable and (out.form == "rows" or keeps_zero(op)):
                update.compact.add(out)


def _classify_optimizer(update: AnalysedUpdate, op: Op, name: str) -> None:
    gradient = op.inputs["grad"][0]
    if is_lazy(op, gradient) and op.kind == "adamw":
        raise unsound(f"lazy AdamW decays every row of {name}, but updates only some")
    if is_lazy(op, gradient) and gradient not in update.compact:
        raise unsound(f"{op.type} is lazy, but {name} cannot be pulled by row")
    if gradient in update.compact and updates_by_row(op, gradient):
        update.by_row.add(op)


def _check_norms(update: AnalysedUpdate) -> None:
    norms = set(update.norms)
    for op in norm_ops(update):
        if not norms.isdisjoint(touched(op)):
            raise unsound(f"{op.type} needs one norm over all servers to compute another")
        if len(op.results()) > 1 and not norms.isdisjoint(op.results()):
            raise unsound(f"{op.type} gives more than the one number that all servers need")
        # Under gradient merge, the sums are worked out once more without being stored.
        is_repeatable = update.conditions and not (op.blocks or is_optimizer(op))
        if not is_repeatable and any(value.cell.persistable for value in written(op)):
            raise unsound(f"a norm is taken after {op.type} has changed a stored tensor")


def norm_ops(update: AnalysedUpdate) -> list[Op]:
    members = set(update.ops)
    needed = upstream(update.norms, members.__contains__)
    return [op for op in update.ops if op in needed]
