"""Which model some state belongs to, and which of its tensors go where in another program."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..analysis.op_roles import constant, is_optimizer
from ..errors import InputError, listed
from ..formats.tensors import Array
from ..ir.dataflow import touched, upstream
from ..ir.model import Op, Program, Value
from ..ir.ports import is_gradient
from ..options.transforms import Transforms
from ..partition.hashed.initialisers import initialiser_of
from ..partition.placement import Placement
from ..partition.split import Split
from ..partition.unsplitting import joined_main
from ..passes.masters import master_names
from ..passes.rates import last_values
from ..passes.scaling import VARIABLES
from .lineage import ORIGIN, InputColumns, ModelRecord, Origin, ParameterRecord
from .parameter_files import fused_parts
from .saved_rows import SavedRows

# Begins the names of a job's own state, such as its count of steps and its loss scale.
OWN_PREFIX = "ampify."
# Paddle numbers the layers in the order in which they are made, as in embedding_3.w_0.
_AUTOMATIC_NAME = re.compile(r"\w+_\d+\.w_\d+")
_REARRANGING = ("cast", "concat", "flatten", "reshape", "scale", "squeeze", "stack", "unsqueeze")
_POOLING = ("mean", "sequence_pool", "sum")
_SUMS = ("add", "add_n")


@dataclass(frozen=True)
class Signature:
    """What saved state needs to know of a program, whichever way that is split."""

    parameters: ModelRecord = field(default_factory=dict)
    # Every tensor that the model stores.
    names: frozenset[str] = frozenset()
    # The learning rates and a static loss scale, for which the program's value counts.
    settings: frozenset[str] = frozenset()
    # For each table whose rows are only added to other tensors: the feeds of that sum.
    summed: Mapping[str, frozenset[str]] = field(default_factory=dict)
    startups: Sequence[Program] = ()
    # The master weights, which are made of their parameters.
    masters: frozenset[str] = frozenset()
    transforms: Transforms = field(default_factory=dict)
    # What only saved state can give its right value: the trained parameters, statistics such as
    # batch norm's, and the frozen parameters that the startup program draws at random.
    learned: frozenset[str] = frozenset()
    # For each table whose rows go only into layers: the weights of those.
    layers: Mapping[str, frozenset[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StoredTensors:
    """What a job stores."""

    signature: Signature
    # The whole tensors that may be given a starting value, and the parameters among them.
    stored: Mapping[str, Value]
    parameter_names: Sequence[str] = ()
    # What a checkpoint must hold, and the stored tensors that no step changes.
    weights: Sequence[Placement] = ()
    constants: Collection[str] = ()
    # They are not among `stored`, and are reached through their shards.
    hash_tables: Sequence[Placement] = ()
    # What the files beside the program hold of them, for those that --init lacks.
    saved_rows: Sequence[SavedRows] = ()
    # All the tensors that those files hold.
    beside: Collection[str] = ()
    # The parameters that never leave their trainers.
    private: Sequence[str] = ()
    # Whether they are one party's, which may take its own out of the whole model's state.
    is_one_partys: bool = False
    # In a federated client's own command: its number.
    client: int | None = None

    def clients(self, trainers: int) -> Sequence[int]:
        """Those whose private parameters this command holds."""
        if not self.private:
            return ()
        return range(trainers) if self.client is None else [self.client]

    def learned(self) -> list[str]:
        """Those of the model's learned tensors that this command starts. A client's own command
        gets the shared ones from its server."""
        own = self.parameter_names if self.client is None else self.private
        return [name for name in dict.fromkeys(own) if name in self.signature.learned]


def signature_of(
    main: Program,
    startup: Program | None,
    started: Collection[str],
    transforms: Transforms | None = None,
) -> Signature:
    """Of a program that is not split. Its files give the tensors `started` their first values."""
    owners = {master: name for name, master in master_names(main).items()}
    updated = (v.name for op in main.walk() if is_optimizer(op) for v in op.inputs["param"])
    trained = {owners.get(name, name) for name in updated}
    names, settings = frozenset(main.persistables()), _settings([main]).intersection(started)
    signature = _signature([main], trained, names, settings, [startup] if startup else [])
    return replace(signature, transforms=transforms or {})


def signature_of_split(split: Split) -> Signature:
    plan, startups = split.plan, split.startups()
    mains = [joined_main(split, task) for task in range(len(plan.tasks))]
    trained = {name for task in plan.tasks for name in task.pushes}
    started = {name for startup in startups for name in last_values(startup)}
    names = frozenset(started).union(
        (p.name for p in plan.parameters), *map(Program.persistables, mains)
    )
    steps = split.step_programs()
    signature = _signature(mains, trained, names, _settings(steps) & started, startups)
    return replace(signature, transforms=split.transforms)


def _settings(programs: Sequence[Program]) -> frozenset[str]:
    """A rate or a scale that the program itself changes is state, and no setting."""
    ops = [op for program in programs for op in program.walk()]
    rates = [rate for op in ops if is_optimizer(op) for rate in op.inputs.get("learning_rate", ())]
    sources = [*rates, *(value for op in upstream(rates) for value in op.operands())]
    found = {VARIABLES["scale"], *(v.name for v in sources if v.cell.persistable and v.is_float)}
    return frozenset(found - {value.name for op in ops for value in op.results()})


def _signature(
    mains: Sequence[Program],
    trained: Collection[str],
    names: frozenset[str],
    settings: frozenset[str],
    startups: Sequence[Program],
) -> Signature:
    trace = _ForwardTrace()
    for main in mains:
        trace.follow(main)
    stored = {name: value for main in mains for name, value in main.persistables().items()}
    parameters = {
        name: ParameterRecord(
            stored[name].shape or (),
            name in trained,
            tuple(sorted(trace.table_feeds.get(name, ()))),
            trace.inputs.get(name, ()),
        )
        for name in sorted(stored.keys() & {*trained, *trace.table_feeds, *trace.inputs})
    }
    masters = frozenset(master for main in mains for master in master_names(main).values())
    untrained = trace.parameters.difference(trained, masters, settings, fused_parts(startups))
    learned = {*trained, *trace.statistics, *(untrained - _fixed_by(startups, untrained))}
    return Signature(
        parameters,
        names,
        settings,
        trace.summed_tables(),
        startups,
        masters,
        learned=frozenset(name for name in learned if not name.startswith(OWN_PREFIX)),
        layers=trace.layers_of_tables(),
    )


def _fixed_by(startups: Sequence[Program], names: Collection[str]) -> set[str]:
    """Those whose values a startup program states, such as a table of positions."""
    made = {n: v for startup in startups for n, v in last_values(startup).items() if n in names}
    initialisers = {name: initialiser_of(value) for name, value in made.items()}
    return {n for n, own in initialisers.items() if own and own.kind in ("constant", "listed")}


class _ForwardTrace:
    """Follows the feeds through the forward pass, to the tables and the layers that they reach."""

    def __init__(self) -> None:
        self.table_feeds: dict[str, set[str]] = defaultdict(set)
        self.inputs: dict[str, tuple[InputColumns, ...]] = {}
        # The parameters that it reads, and those of them that it also writes.
        self.parameters, self.statistics = set[str](), set[str]()
        self._feeds: dict[Value, frozenset[str]] = {}
        self._columns: dict[Value, tuple[InputColumns, ...]] = {}
        # The tables whose rows a value still is, and what each table's rows first go into.
        self._rows_of: dict[Value, set[str]] = {}
        self._readers: dict[str, list[Op]] = defaultdict(list)

    def follow(self, main: Program) -> None:
        for feed in main.feeds():
            self._feeds[feed] = frozenset([feed.name])
            self._columns[feed] = (InputColumns(feed.name, _width(feed)),)
        for op in main.walk():
            fed = [value for value in touched(op) if value in self._feeds]
            if is_gradient(op) or is_optimizer(op) or not fed:
                continue
            feeds = frozenset[str]().union(*map(self._feeds.__getitem__, fed))
            self._feeds |= {v: feeds for v in op.results() if not v.cell.persistable}
            self._note_parameters(op)
            out = op.output("out") or next(iter(op.results()), None)
            if out is not None:
                floats = [value for value in fed if value.is_float]
                self._follow_rows(op, floats or fed, out)
                self._columns[out] = self._columns_of(op, floats or fed, out, feeds)

    def summed_tables(self) -> dict[str, frozenset[str]]:
        return {
            table: frozenset[str]().union(*(self._feeds.get(op.results()[0], ()) for op in ops))
            for table, ops in self._readers.items()
            if all(op.kind in _SUMS for op in ops)
        }

    def layers_of_tables(self) -> dict[str, frozenset[str]]:
        weights = {table: list(map(_weight_of, ops)) for table, ops in self._readers.items()}
        return {
            table: frozenset(weight.name for weight in own if weight)
            for table, own in weights.items()
            if None not in own
        }

    def _note_parameters(self, op: Op) -> None:
        stored = filter(None, map(_stored, op.operands()))
        read = {value.name for value in stored if value.cell.is_parameter and value.is_float}
        # PIR does not show that batch norm writes its statistics.
        written = [*op.results(), *op.inputs.get("mean", ()), *op.inputs.get("variance", ())]
        self.parameters |= read
        self.statistics |= read.intersection(value.name for value in written)

    def _follow_rows(self, op: Op, fed: list[Value], out: Value) -> None:
        tables = set[str]().union(*(self._rows_of.get(value, ()) for value in fed))
        if op.kind == "embedding" and (table := _stored(op.input("weight"))):
            self.table_feeds[table.name].update(*map(self._feeds.__getitem__, fed))
            self._rows_of[out] = {table.name}
        elif op.kind in (*_REARRANGING, *_POOLING):
            self._rows_of[out] = tables
        elif out.is_float:
            for name in tables:
                self._readers[name].append(op)

    def _columns_of(
        self, op: Op, fed: list[Value], out: Value, feeds: frozenset[str]
    ) -> tuple[InputColumns, ...]:
        width, parts = _width(out), [self._columns.get(value, ()) for value in fed]
        joined, label = tuple(s for part in parts for s in part), "+".join(sorted(feeds))
        if op.kind == "embedding" and out.shape and out.shape[-1] > 0:
            return (InputColumns(label, out.shape[-1]),) * (width // out.shape[-1])
        weight = _weight_of(op)
        if weight and weight.shape:
            if not op.attrs.get("transpose_y") and _total(parts[0]) == weight.shape[0]:
                self.inputs.setdefault(weight.name, parts[0])
            return (InputColumns(weight.name, width),)
        if _total(joined) == width and _keeps_order(op, fed, out):
            # A bias or a batch norm has a value for each of these columns.
            for stored in filter(None, map(_stored, op.operands())):
                if stored.shape == (width,) and len(joined) > 1:
                    self.inputs.setdefault(stored.name, joined)
            return joined
        if op.kind in _POOLING and len({segment.source for segment in joined}) == 1:
            return (InputColumns(joined[0].source, width),)
        return (InputColumns(f"{op.kind}:{label}", width),)


def _keeps_order(op: Op, fed: list[Value], out: Value) -> bool:
    """Whether a sample's values come out one operand after the other, each in its own order."""
    if op.kind not in ("concat", "stack"):
        return len(fed) == 1 and op.kind != "transpose"
    axis, shape = constant(op, "axis"), out.shape or ()
    return axis is not None and all(size == 1 for size in shape[1 : int(axis) % max(len(shape), 1)])


def _stored(value: Value | None) -> Value | None:
    """The stored tensor that this is, or was cast from."""
    while value and not value.cell.persistable and value.producer and value.producer.kind == "cast":
        value = value.producer.input("x")
    return value if value and value.cell.persistable else None


def _weight_of(op: Op) -> Value | None:
    return _stored(op.input("y")) if op.kind in ("matmul", "mul") else None


def _width(value: Value) -> int:
    """How many values a sample has, or each item of a sample's sequence."""
    return math.prod(size for size in (value.shape or ())[1:] if size >= 0)


def _total(segments: Iterable[InputColumns]) -> int:
    return sum(segment.width for segment in segments)


class TensorMatching:
    """Where each tensor of some saved state belongs in a program.

    A table goes to the table that the same feeds look up, since Paddle's automatic names shift
    when a slot is added. Every other tensor keeps its name, as do all where nothing was recorded.
    """

    def __init__(self, saved: ModelRecord | None, signature: Signature, path: Path) -> None:
        self.path, self._own = path, signature.parameters
        self.saved = saved or {}
        old, new = _movable(self.saved, self._own), _movable(self._own, self.saved)
        names = signature.names
        # The program's name for each saved parameter that it has.
        self.places = {n: n for n in self.saved if n in names and n not in old and n not in new}
        for key in (lambda p: (p.feeds, p.shape[1:]), lambda p: p.feeds):
            self._pair(old, new, key)
        self._pair_overlapping(old, new)

    def _pair(
        self, old: ModelRecord, new: ModelRecord, key: Callable[[ParameterRecord], Hashable]
    ) -> None:
        """Tables that are alike are paired in the order in which they were made."""
        for kind in {key(table) for table in old.values()}:
            before, after = (
                sorted((n for n in tables if key(tables[n]) == kind), key=lambda n: (len(n), n))
                for tables in (old, new)
            )
            if len(before) == len(after):
                for saved, own in zip(before, after, strict=True):
                    self.places[saved] = own
                    del old[saved], new[own]

    def _pair_overlapping(self, old: ModelRecord, new: ModelRecord) -> None:
        """A table that several slots share may have gained or lost one."""
        for name, table in old.items():
            found = [n for n in new if not set(new[n].feeds).isdisjoint(table.feeds)]
            if len(found) > 1 or (found and found[0] in self.places.values()):
                raise InputError(
                    f"{self.path} and this program differ in how many tables {listed(table.feeds)} "
                    f"looks up, so it cannot be told which of them is its {name}.",
                    "Give those tables, with ParamAttr, the names that they have in that state.",
                )
            if found:
                self.places[name] = found[0]

    def owner(self, tensor: str) -> str | None:
        """The saved parameter that this is, or whose name it extends, as optimizers' state does."""
        ends = [len(tensor), *(m.start() for m in reversed([*re.finditer(r"[\W_]", tensor)]))]
        return next((tensor[:end] for end in ends if tensor[:end] in self.saved), None)

    def name_of(self, tensor: str) -> str | None:
        """What the program calls a saved tensor. None if it lacks that parameter."""
        if (owner := self.owner(tensor)) is None:
            return tensor
        return self.places[owner] + tensor[len(owner) :] if owner in self.places else None

    def left_over(self, is_held: Callable[[str], bool]) -> list[str]:
        """The trained parameters that the state holds and the program lacks, for a message."""
        return [
            f"{name}, the table of {listed(record.feeds, 3)}" if record.feeds else name
            for name, record in self.saved.items()
            if record.trained and name not in self.places and is_held(name)
        ]

    def check(self, is_held: Callable[[str], bool], takes_a_part: bool = False) -> None:
        """Refuses state that the program could take only in part, or in the wrong order."""
        remedy = "Give the program that it was trained with, or start from it with --init --grow."
        if not takes_a_part and (left := self.left_over(is_held)):
            more = f" (and {len(left) - 1} more)" if len(left) > 1 else ""
            cause = f"{self.path} is another model's: this program lacks its {left[0]}{more}."
            raise InputError(cause, remedy)
        for saved, own in self.places.items():
            before = self.saved[saved].inputs
            after = self._own[own].inputs if own in self._own else ()
            if before != after and set(before) == set(after) and is_held(saved):
                cause = f"{self.path} is another model's: {own} reads its inputs in another order."
                raise InputError(cause, remedy)

    def notes(self) -> Iterator[str]:
        if moved := [f"{saved} is {own}" for saved, own in self.places.items() if saved != own]:
            yield f"the tables of {self.path.name} followed their feeds, so its {listed(moved, 3)}"


def check_transforms(
    saved: Transforms, model: ModelRecord | None, signature: Signature, path: Path
) -> None:
    """Refuses state that was trained on other values of a feed. A feed may be new, or gone."""
    own, before, after = signature.transforms, _feeds_in(model), _feeds_in(signature.parameters)
    for feed in (*own, *saved):
        is_new = model and feed not in saved and feed in after - before
        is_gone = feed not in own and feed in before - after
        if saved.get(feed) != own.get(feed) and not (is_new or is_gone):
            raise InputError(
                f"{path} was trained with another --feature for {feed}: "
                f"{saved.get(feed, 'none')}. This program has {own.get(feed, 'none')}.",
                "Convert with the transform that it was trained with, or train from the start. "
                "A table that has grown keeps its ids with hash:rows=N, where N is its old height.",
            )


def _feeds_in(model: ModelRecord | None) -> set[str]:
    """The feeds that its tables and layers read, among the names of some layers."""
    records = (model or {}).values()
    sources = (segment.source.rpartition(":")[2] for own in records for segment in own.inputs)
    return set[str]().union(*(own.feeds for own in records), *(s.split("+") for s in sources))


def _movable(model: ModelRecord, other: ModelRecord) -> ModelRecord:
    """The tables whose names do not say which of the other model's they are."""

    def is_movable(name: str) -> bool:
        if name not in other:
            return True
        return bool(other[name].feeds and _AUTOMATIC_NAME.fullmatch(name))

    return {name: record for name, record in model.items() if record.feeds and is_movable(name)}


def placed_arrays(
    arrays: Mapping[str, Array], signature: Callable[[], Signature], path: Path
) -> dict[str, Array]:
    """The arrays of a file beside a program, under that program's names.

    The `signature` is asked for only if --save wrote the file.
    """
    origin = Origin.from_array(arrays[ORIGIN]) if ORIGIN in arrays else None
    if origin is None:
        return dict(arrays)
    check_transforms(origin.features, origin.model, own := signature(), path)
    places = TensorMatching(origin.model, own, path)
    places.check(arrays.__contains__)
    names = {name: places.name_of(name) for name in arrays if name != ORIGIN}
    return {own: arrays[name] for name, own in names.items() if own}
