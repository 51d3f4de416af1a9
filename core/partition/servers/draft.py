"""The steps that every planner for ampify's own servers takes, whatever its mode."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from ...ir.build import OPTIMIZE, Builder
from ...ir.edit import empty_like
from ...ir.model import Program, Value
from ...options.convert import SplitOptions
from ...passes.counters import spare_counters
from ...passes.pipeline import TrainingProgram
from ...passes.rates import filled_numbers
from ...passes.scaling import VARIABLES, create_scaler, unless, update_scale
from ...passes.state import State
from ...passes.training_passes import lower
from ..auto_mode import estimate, not_sgd
from ..embeddings import Embedding, find_tables
from ..hashed.finding import (
    FoundHashTable,
    check_globs,
    find_hash_tables,
    hashing_note,
    slow_update,
)
from ..hashed.spec import Hashing
from ..placement import Demand, Placement, Shard, arrays_of, hashings_of, place
from ..plan import OVERFLOW_FEED, TRAINER, Mode, ProgramKey, SplitPlan, Task
from ..split import PlannedSplit
from ..startup_parts import Startup
from .plain_update import inline_branches
from .server_programs import Shapes, merge_program, norm_name, norms_program, update_program
from .server_split import ServerSplit
from .trainer_program import densify, localise, return_gradients
from .update import AnalysedUpdate, analyse_update, unsound
from .wire_dtypes import with_wires


@dataclass(frozen=True)
class AnalysedMain:
    training: TrainingProgram
    # The tables that are pulled by row, and the hash tables among them.
    tables: dict[str, Embedding]
    hashed: dict[str, FoundHashTable]
    update: AnalysedUpdate

    @property
    def program(self) -> Program:
        return self.training.main


class SplitDraft:
    """Training programs, each after `prepare`, on their way to a split.

    A planner asks for a `plan`, then for the programs that update the parameters, wherever its
    mode runs them. `finish` comes last, since it cuts the update out of the main programs.
    """

    def __init__(self, trainings: Sequence[TrainingProgram], options: SplitOptions) -> None:
        self._trainings, self._options = trainings, options
        self.notes, self.warnings = trainings[0].notes, trainings[0].warnings
        self.mains = _analysed(trainings, self.warnings)
        self.startup = Startup(trainings[0].startup)
        self.trained = {n: v for main in self.mains for n, v in main.update.parameters.items()}
        self._tables = {name for main in self.mains for name in main.tables}
        # The tables whose update works through all their rows.
        self._updated_whole = sorted(
            {
                name
                for main in self.mains
                for name in main.tables
                if name in main.update.gradients and name not in main.update.tables_by_row()
            }
        )
        # What `plan` finds: why a parameter cannot be cut into shards, and the hash tables.
        self._whole: dict[str, str] = {}
        self._hashings: dict[str, Hashing] = {}
        self.geo_obstacle = self._geo_obstacle()
        graphs = [training.graph for training in trainings]
        self.estimate = estimate(graphs, options.trainer_memory, self.geo_obstacle)

    def _geo_obstacle(self) -> str | None:
        if self._options.cache.cache_rows:
            return "--cache-rows is given"
        if why := not_sgd([training.graph for training in self._trainings]):
            return why
        if self._updated_whole:
            return f"each step changes every row of {self._updated_whole[0]}"
        for update in (main.update for main in self.mains):
            for name, value in update.stored().items():
                if update.owner.get(value, name) != name:
                    return f"the update keeps {name} beside the parameter"
        return None

    def plan(
        self, mode: Mode, servers: int, trainers: int, homes: Mapping[str, int] | None = None
    ) -> SplitPlan:
        """A plan with every parameter placed. `finish` adds its tasks.

        With `homes`, each parameter lies whole on the server named there, or else on the first.
        """
        parameters = self._placed(servers)
        if homes is not None:
            parameters = [p.whole_on(homes.get(p.name, 0)) for p in parameters]
            self._whole.clear()
        return SplitPlan(
            format=self.startup.program.format,
            mode=mode,
            servers=servers,
            trainers=trainers,
            k_steps=self._options.k_steps if mode in ("geo", "federated") else None,
            loss_scale=VARIABLES["scale"] if self._trainings[0].scaling.scales else None,
            parameters=with_wires(parameters, self._trainings, self._options.cut),
            tasks=(),
        )

    def _placed(self, servers: int) -> list[Placement]:
        values, state = self._parameters_and_state()
        demands = [self._demand(value, state.get(name, {})) for name, value in values.items()]
        shards = place(demands, servers, self._options.min_block_size)
        placements = []
        for name, value in values.items():
            own_state = tuple(state.get(name, ()))
            placement = Placement(
                name,
                value.shape or (),
                str(value.dtype),
                sparse=name in self._tables,
                state=own_state,
                shards=tuple(shards[name]),
                hashing=self._hashing(name, own_state),
            )
            placements.append(placement)
        self._hashings = hashings_of(placements)
        return placements

    def _parameters_and_state(self) -> tuple[dict[str, Value], dict[str, dict[str, Value]]]:
        """What the servers hold, and for each the optimizer's tensors of the same shape."""
        values: dict[str, Value] = {}
        state: dict[str, dict[str, Value]] = {}
        for main in self.mains:
            values |= {name: table.value for name, table in main.tables.items()}
            values |= main.update.parameters
            self._whole = main.update.whole | self._whole
            for name, value in main.update.stored().items():
                self.startup.require(value)
                owner = main.update.owner.get(value, name)
                if owner != name and value.shape == values[owner].shape:
                    state.setdefault(owner, {})[name] = value
        values |= self.startup.unread_parameters([main.program for main in self.mains])
        return values, state

    def _demand(self, value: Value, state: Mapping[str, Value]) -> Demand:
        name, shape, tensors = value.name, value.shape or (), [value, *state.values()]
        self.startup.require(value)
        if any(name in main.hashed for main in self.mains):
            self._whole.pop(name, None)
            return Demand(name, shape, 0, is_table=True, is_hashed=True)
        if not all(self.startup.can_slice(tensor.name) for tensor in tensors):
            self._whole.setdefault(name, "its initialiser makes all of it at once")
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return Demand(name, shape, nbytes, name in self._tables, name in self._whole)

    def _hashing(self, name: str, state: Sequence[str]) -> Hashing | None:
        """Several programs may each keep state for a hash table, or update all its rows."""
        found = next((main.hashed[name] for main in self.mains if name in main.hashed), None)
        if found is None:
            return None
        numbers = filled_numbers(self.startup.program)
        fills = tuple(numbers[tensor] for tensor in state)
        is_by_row = name not in self._updated_whole
        return structs.replace(found.hashing, fills=fills, is_by_row=is_by_row)

    def merge_program(self, shapes: Shapes) -> Program:
        """Adds fed deltas to the parameters in `shapes`."""
        return merge_program(self.mains[0].program, self.trained, shapes, self._tables)

    def update_programs(
        self, shapes: Shapes, shards: Mapping[str, Shard], keeps_scale: bool
    ) -> dict[ProgramKey, Program]:
        """Each task's update of the parameters in `shapes`, and a startup program for them all.

        That makes the `shards` and whatever else the updates store. With `keeps_scale`, the
        updates also adjust the loss scale.
        """
        programs = {}
        for task, main in enumerate(self.mains):
            programs["main", task] = update_program(main.program, main.update, shapes)
            if main.update.norms:
                programs["norms", task] = norms_program(main.program, main.update, shapes)
        stored = (name for program in programs.values() for name in program.persistables())
        # A hash table lends its rows and their state to each step, so no program makes them.
        lent = {n for main in self.mains for table in main.hashed.values() for n in table.state}
        others = [name for name in stored if name not in shapes and name not in lent]
        startup = self.startup.part({**dict.fromkeys(others), **shards})
        if self._trainings[0].scaling.scales:
            for task in range(len(self.mains)):
                # Every task's program has the same scale, which is created once.
                creates = empty_like(startup) if task else startup
                self._skip_overflows(programs["main", task], creates if keeps_scale else None)
        return programs | {("startup", 0): startup}

    def _skip_overflows(self, program: Program, startup_of_scale: Program | None) -> None:
        builder, scaling = Builder(program, OPTIMIZE), self._trainings[0].scaling
        update = builder.ops[:]
        builder.ops.clear()
        overflow = builder.input(OVERFLOW_FEED, "bool", [1])
        if startup_of_scale is not None:
            scaler = create_scaler(State(builder, startup_of_scale), scaling)
            update_scale(builder, scaler, overflow, scaling)
        if update:
            unless(builder, overflow, update)

    def finish(
        self, split: ServerSplit, *, narrows: bool, checks_overflow: bool = True
    ) -> PlannedSplit:
        """Adds the trainer's programs, and their tasks, to a split that has all the others.

        With `narrows`, gradients leave the trainer in the low dtype. Without `checks_overflow`,
        it is left to the roles to look for an overflow in them.
        """
        plan, tasks, programs = split.plan, [], dict[ProgramKey, Program]()
        for number, main in enumerate(self.mains):
            task, ids = _cut_to_trainer(main, plan, narrows, checks_overflow)
            tasks.append(task)
            programs["main", number] = main.program
            if ids:
                programs["ids", number] = ids
        programs["startup", 0] = self._trainer_startup(plan)
        plan = structs.replace(plan, tasks=tuple(tasks))
        split = replace(split, plan=plan, programs=plan.filed(TRAINER, programs) | split.programs)
        if problem := next(split.mismatches(), None):
            raise unsound(f"its shapes do not agree, so that {problem}")
        self.warnings += self._table_warnings(plan)
        self.notes += [hashing_note(name, hashing) for name, hashing in self._hashings.items()]
        return PlannedSplit(split, self.estimate, self._whole)

    def _trainer_startup(self, plan: SplitPlan) -> Program:
        pulled = {plan.loss_scale, *(parameter.name for parameter in plan.parameters)}
        inputs = (value for main in self.mains for value in main.program.inputs)
        own = [value for value in inputs if value.cell.persistable and value.name not in pulled]
        for value in own:
            self.startup.require(value)
        return self.startup.part({value.name: None for value in own})

    def _table_warnings(self, plan: SplitPlan) -> Iterator[str]:
        yield from map(slow_update, self._updated_whole)
        for table in plan.parameters:
            if table.sparse and (why := self._whole.get(table.name)):
                yield f"one server holds all of {table.name}, since {why}"


def shapes_on(server: int, parameters: Iterable[Placement]) -> Shapes:
    """The shape in which a server's programs see each of the parameters that it has a shard of."""
    return {p.name: p.stored_shape(shard) for p in parameters if (shard := p.shard_on(server))}


def shards_made_on(server: int, parameters: Iterable[Placement]) -> dict[str, Shard]:
    """What a server's startup program makes of the parameters and their state."""
    held = ((p, p.shard_on(server)) for p in arrays_of(parameters))
    return {name: shard for p, shard in held if shard for name in p.tensors}


def _analysed(trainings: Sequence[TrainingProgram], warnings: list[str]) -> list[AnalysedMain]:
    """A table is pulled by row, or hashed, only if every program that reads it allows that."""
    found: list[dict[str, Embedding]] = []
    refused: dict[str, str] = {}
    for training in trainings:
        tables, reasons = find_tables(training.main, training.graph)
        found.append(tables)
        refused |= reasons
    sparse = {name for tables in found for name in tables}
    for training, tables in zip(trainings, found, strict=True):
        for name in sparse & (training.main.persistables().keys() - tables.keys()):
            refused.setdefault(name, "another of the programs reads all of it")
    warnings += [f"every trainer holds all of {n}, since {refused[n]}" for n in sorted(refused)]

    globs = trainings[0].update_options.hash_tables
    check_globs(globs, [training.main for training in trainings])
    hashed = [
        find_hash_tables(t.main, t.graph, t.startup, globs, warnings, refused) for t in trainings
    ]
    unhashed = {n for tables, own in zip(found, hashed, strict=True) for n in tables.keys() - own}

    mains = []
    for training, tables, own in zip(trainings, found, hashed, strict=True):
        tables = {name: table for name, table in tables.items() if name not in refused}
        own = {name: table for name, table in own.items() if name not in unhashed}
        conditions = inline_branches(training)
        update = analyse_update(training.main, training.graph, tables, conditions)
        mains.append(AnalysedMain(training, tables, own, update))
    return mains


def _cut_to_trainer(
    main: AnalysedMain, plan: SplitPlan, narrows: bool, checks_overflow: bool
) -> tuple[Task, Program | None]:
    """Rewrites the main program. Returns what it exchanges, and the program of its ids, if any."""
    training, update = main.training, main.update
    by_row = tuple(update.tables_by_row())
    spare_counters(main.program, {n: table.embedding.lookups for n, table in main.hashed.items()})
    lookups = localise(main.program, main.tables)
    for name, gradient in update.gradients.items():
        densify(name, gradient)
    training.sent = sent = dict(update.gradients)
    training.run(lower, partial(return_gradients, narrows=narrows, checks_overflow=checks_overflow))
    stored = main.program.persistables()
    task = Task(
        pulls={p.name: str(stored[p.name].dtype) for p in plan.parameters if p.name in stored},
        pushes={name: str(gradient.dtype) for name, gradient in sent.items()},
        lookups=lookups.entries,
        computes_ids=lookups.program is not None,
        norms=tuple(map(norm_name, range(len(update.norms)))),
        by_row=by_row,
    )
    return task, lookups.program
