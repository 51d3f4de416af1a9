"""Splits one or more training programs between trainers and one set of servers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from msgspec import structs

from ...analysis.graph import AFTER_MINIMIZE, is_training
from ...errors import InputError
from ...ir.build import OPTIMIZE, Builder
from ...ir.edit import empty_like
from ...ir.model import Program, Value
from ...options.convert import SplitOptions
from ...passes.counters import spare_counters
from ...passes.lowering import has_mixed_precision
from ...passes.pipeline import TrainingProgram
from ...passes.plain import plain_form
from ...passes.rates import filled_numbers
from ...passes.scaling import VARIABLES, create_scaler, unless, update_scale
from ...passes.state import State
from ...passes.training import RATES, lower
from ..auto_mode import estimate, not_sgd
from ..embeddings import Embedding, find_tables
from ..hashed.finding import HashTable, check_globs, find_hash_tables, hashing_note, slow_update
from ..hashed.spec import Hashing
from ..placement import Demand, Shard, place
from ..plan import LOCAL, OVERFLOW_FEED, TRAINER, Mode, Placement, SplitPlan, Task, server_role
from ..split import Outcome
from ..startup_parts import Startup
from .cached_tables import plan_cache
from .plain_update import (
    detach_statistics,
    drop_feeds_and_fetches,
    drop_monitors,
    inline_branches,
    move_counters,
    unmerge_optimizers,
)
from .server_programs import Shapes, merge_program, norm_name, norms_program, update_program
from .server_split import ServerSplit
from .trainer_program import densify, localise, return_gradients
from .update import Update, analyse_update, unsound
from .wire_dtypes import with_wires


@dataclass(frozen=True)
class AnalysedMain:
    training: TrainingProgram
    tables: dict[str, Embedding]
    update: Update
    hashed: dict[str, HashTable]

    @property
    def program(self) -> Program:
        return self.training.main


def split_for_servers(trainings: Sequence[TrainingProgram], options: SplitOptions) -> Outcome:
    for training in trainings:
        prepare(training)
    return split_prepared(trainings, options)


def prepare(training: TrainingProgram) -> None:
    training.run(plain_form, drop_feeds_and_fetches, unmerge_optimizers, detach_statistics)
    training.run(_refuse_unsplittable, *RATES, drop_monitors, move_counters)


def split_prepared(
    trainings: Sequence[TrainingProgram],
    options: SplitOptions,
    homes: Mapping[str, int] | None = None,
    arrange: Callable[[SplitPlan, list[AnalysedMain], Startup], ServerSplit] | None = None,
) -> Outcome:
    """`homes` puts each parameter whole on one server: the first, unless it names another.

    `arrange` gives the split without its tasks and the trainer's programs for them.
    """
    warnings = trainings[0].warnings
    mains = _with_tables(trainings, warnings)
    obstacle = "--cache-rows is given" if options.cache.cache_rows else _geo_obstacle(mains)
    guess = estimate([each.graph for each in trainings], options.trainer_memory, obstacle)
    mode = cast(Mode, guess.mode if options.mode == "auto" else options.mode)
    if mode == "geo" and obstacle:
        raise InputError(f"--mode geo does not apply: {obstacle}.", "Use --mode async or sync.")
    startup = Startup(trainings[0].startup)
    parameters, whole = _placed(mains, startup, options)
    if homes is not None:
        parameters, whole = tuple(whole_on(homes.get(p.name, 0), p) for p in parameters), {}
    plan = SplitPlan(
        format=startup.program.format,
        mode=mode,
        servers=options.servers or 1,
        trainers=options.trainers,
        k_steps=options.k_steps if mode in ("geo", "federated") else None,
        loss_scale=VARIABLES["scale"] if trainings[0].scaling.scales else None,
        parameters=with_wires(parameters, trainings, options.cut),
        tasks=(),
        cache=plan_cache(
            options.cache, options.trainers, parameters, [main.update for main in mains], warnings
        ),
    )
    # The servers' programs are copied first, since the trainer's are cut in place.
    split, files = (arrange or _on_servers)(plan, mains, startup), dict[str, Program]()
    tasks = tuple(
        _add_trainer(plan, files, number, main, options) for number, main in enumerate(mains)
    )
    files[plan.file(TRAINER, "startup")] = _trainer_startup(plan, mains, startup)
    split = replace(
        split, plan=structs.replace(split.plan, tasks=tasks), programs=files | split.programs
    )
    if problem := next(split.mismatches(), None):
        raise unsound(f"its shapes do not agree, so that {problem}")
    warnings += _table_warnings(mains, parameters, whole)
    trainings[0].notes += [hashing_note(p.name, p.hashing) for p in parameters if p.hashing]
    return Outcome(split, guess, whole)


def _refuse_unsplittable(training: TrainingProgram) -> None:
    path, program = training.path, training.main
    if not (is_training(program) and training.graph.optimizers):
        raise InputError(
            f"{path} has no optimizer that ampify knows, so servers would have nothing to run.",
            AFTER_MINIMIZE,
        )
    if training.graph.scaling or has_mixed_precision(program, training.graph):
        raise InputError(
            f"{path} has mixed precision or loss scaling already.",
            "Split the float32 original: --servers adds mixed precision in the same step.",
        )
    if not training.graph.seeds:
        raise unsound("its loss was not found")


def _with_tables(trainings: Sequence[TrainingProgram], warnings: list[str]) -> list[AnalysedMain]:
    found = [(each, *find_tables(each.main, each.graph)) for each in trainings]
    refused = {name: why for _, _, reasons in found for name, why in reasons.items()}
    sparse = {name for _, tables, _ in found for name in tables}
    for each, tables, _ in found:
        for name in sparse & each.main.persistables().keys() - tables.keys():
            refused.setdefault(name, "another of the programs reads all of it")
    warnings += [f"every trainer holds all of {n}, since {refused[n]}" for n in sorted(refused)]
    check_globs(globs := trainings[0].update_options.hash_tables, [each.main for each in trainings])
    hashed = [
        find_hash_tables(t.main, t.graph, t.startup, globs, warnings, refused) for t in trainings
    ]
    plain = {
        n for (_, tables, _), own in zip(found, hashed, strict=True) for n in tables.keys() - own
    }
    mains = []
    for (each, tables, _), own in zip(found, hashed, strict=True):
        tables = {name: table for name, table in tables.items() if name not in refused}
        conditions = inline_branches(each)
        update = analyse_update(each.main, each.graph, tables, conditions)
        mains.append(AnalysedMain(each, tables, update, {n: own[n] for n in own if n not in plain}))
    return mains


def _updated_whole(mains: list[AnalysedMain]) -> list[str]:
    """The tables whose update works through all their rows."""
    trained = ((name, m.update) for m in mains for name in m.tables if name in m.update.gradients)
    return sorted({name for name, update in trained if name not in update.tables_by_row()})


def _geo_obstacle(mains: list[AnalysedMain]) -> str | None:
    dense = [f"each step changes every row of {name}" for name in _updated_whole(mains)]
    kept = [
        f"the update keeps {value.name} beside the parameter"
        for main in mains
        for value in main.update.stored().values()
        if main.update.owner.get(value, value.name) != value.name
    ]
    return not_sgd([main.training.graph for main in mains]) or next(iter(dense + kept), None)


def _table_warnings(
    mains: list[AnalysedMain], parameters: Sequence[Placement], whole: dict[str, str]
) -> Iterator[str]:
    yield from map(slow_update, _updated_whole(mains))
    for parameter in parameters:
        if parameter.sparse and parameter.name in whole:
            yield f"one server holds all of {parameter.name}, since {whole[parameter.name]}"


def _placed(
    mains: list[AnalysedMain], startup: Startup, options: SplitOptions
) -> tuple[tuple[Placement, ...], dict[str, str]]:
    values: dict[str, Value] = {}
    state: dict[str, dict[str, Value]] = {}
    whole: dict[str, str] = {}
    for main in mains:
        values |= {name: table.value for name, table in main.tables.items()}
        values |= main.update.parameters
        whole = main.update.whole | whole
        for name, value in main.update.stored().items():
            startup.require(value)
            owner = main.update.owner.get(value, name)
            if owner != name and value.shape == values[owner].shape:
                state.setdefault(owner, {})[name] = value
    values |= startup.unread_parameters([main.program for main in mains])
    tables = {name for main in mains for name in main.tables}
    hashed = {name for main in mains for name in main.hashed}
    demands = []
    for name, value in values.items():
        startup.require(value)
        tensors = [value, *state.get(name, {}).values()]
        if not all(startup.can_slice(tensor.name) for tensor in tensors):
            whole.setdefault(name, "its initialiser makes all of it at once")
        nbytes, shape = sum(tensor.nbytes for tensor in tensors), value.shape or ()
        if name in hashed:
            whole.pop(name, None)
            demands.append(Demand(name, shape, 0, is_table=True, is_hashed=True))
        else:
            demands.append(Demand(name, shape, nbytes, name in tables, name in whole))
    shards = place(demands, options.servers or 1, options.min_block_size)
    parameters = tuple(
        Placement(n, v.shape or (), str(v.dtype), n in tables, (*state.get(n, ()),), (*shards[n],))
        for n, v in values.items()
    )
    return tuple(structs.replace(p, hashing=_hashing(p, mains)) for p in parameters), whole


def _hashing(table: Placement, mains: list[AnalysedMain]) -> Hashing | None:
    """Several programs may each keep state for it, or update all its rows."""
    found = next((main.hashed[table.name] for main in mains if table.name in main.hashed), None)
    if found is None:
        return None
    numbers = filled_numbers(mains[0].training.startup)
    fills = tuple(numbers[name] for name in table.state)
    is_by_row = table.name not in _updated_whole(mains)
    return structs.replace(found.hashing, fills=fills, is_by_row=is_by_row)


def whole_on(server: int, parameter: Placement) -> Placement:
    height = parameter.shape[0] if parameter.shape else 1
    return structs.replace(parameter, shards=(Shard(server, 0, height),))


def _on_servers(plan: SplitPlan, mains: list[AnalysedMain], startup: Startup) -> ServerSplit:
    return ServerSplit(plan, dict(_updaters(plan, mains, startup)))


def _updaters(
    plan: SplitPlan, mains: list[AnalysedMain], startup: Startup
) -> Iterator[tuple[str, Program]]:
    """The servers' programs and those with which a trainer updates its own copy."""
    trained = {name: value for main in mains for name, value in main.update.parameters.items()}
    tables = {parameter.name for parameter in plan.parameters if parameter.sparse}
    for server in range(plan.servers):
        held = [(p, shard) for p in plan.parameters if (shard := p.shard_on(server))]
        shapes = {p.name: p.stored_shape(shard) for p, shard in held if p.name in trained}
        wanted = {n: shard for p, shard in held if not p.hashing for n in (p.name, *p.state)}
        if plan.mode == "geo":
            programs = {("main", 0): merge_program(mains[0].program, trained, shapes, tables)}
            programs["startup", 0] = startup.part(wanted)
        else:
            programs = update_programs(mains, shapes, startup, wanted, server == 0)
        yield from ((plan.file(server_role(server), *key), p) for key, p in programs.items())
    if plan.mode == "geo":
        shapes = {p.name: p.pulled_shape for p in plan.parameters}
        programs = update_programs(mains, shapes, startup, {}, keeps_scale=True)
    elif plan.cache:
        cached = [p for p in plan.parameters if p.name in plan.cache.tables]
        shapes = {p.name: p.pulled_shape for p in cached if p.name in trained}
        programs = update_programs(mains, shapes, startup, {}, keeps_scale=False)
        numbers = programs["startup", 0].persistables().keys() - {
            n for p in cached for n in p.state
        }
        programs["startup", 0] = startup.part(dict.fromkeys(sorted(numbers)))
    else:
        return
    yield from ((plan.file(TRAINER, LOCAL + s, n), p) for (s, n), p in programs.items())


def update_programs(
    mains: list[AnalysedMain],
    shapes: Shapes,
    startup: Startup,
    shards: dict[str, Shard],
    keeps_scale: bool,
) -> dict[tuple[str, int], Program]:
    programs, options = {}, mains[0].training.scaling
    for number, main in enumerate(mains):
        programs["main", number] = update_program(main.program, main.update, shapes)
        if main.update.norms:
            programs["norms", number] = norms_program(main.program, main.update, shapes)
    stored = (name for program in programs.values() for name in program.persistables())
    lent = {name for main in mains for table in main.hashed.values() for name in table.state}
    part = startup.part({n: None for n in stored if n not in shapes and n not in lent} | shards)
    for number in range(len(mains) if options.scales else 0):
        builder = Builder(programs["main", number], OPTIMIZE)
        update = builder.ops[:]
        builder.ops.clear()
        overflow = builder.input(OVERFLOW_FEED, "bool", [1])
        if keeps_scale:
            # Every task's program has the same scale, which is created once.
            scaler = create_scaler(State(builder, empty_like(part) if number else part), options)
            update_scale(builder, scaler, overflow, options)
        if update:
            unless(builder, overflow, update)
    return programs | {("startup", 0): part}


def _add_trainer(
    plan: SplitPlan,
    files: dict[str, Program],
    number: int,
    main: AnalysedMain,
    options: SplitOptions,
) -> Task:
    training, update = main.training, main.update
    by_row = tuple(update.tables_by_row())
    spare_counters(main.program, {n: table.embedding.lookups for n, table in main.hashed.items()})
    lookups = localise(main.program, main.tables)
    for name, gradient in update.gradients.items():
        densify(name, gradient)
    training.sent = sent = dict(update.gradients)
    # A trainer that is merged applies its own gradients, so that they do not travel.
    narrows = not plan.merges and not options.cut.party
    training.run(
        lower, partial(return_gradients, narrows=narrows, checks_overflow=not options.cuts)
    )
    pushes = {name: str(gradient.dtype) for name, gradient in sent.items()}
    files[plan.file(TRAINER, "main", number)] = main.program
    if lookups.program:
        files[plan.file(TRAINER, "ids", number)] = lookups.program
    stored = main.program.persistables()
    pulls = {p.name: str(stored[p.name].dtype) for p in plan.parameters if p.name in stored}
    norms = tuple(map(norm_name, range(len(update.norms))))
    return Task(pulls, pushes, lookups.entries, lookups.program is not None, norms, by_row)


def _trainer_startup(plan: SplitPlan, mains: list[AnalysedMain], startup: Startup) -> Program:
    pulled = {plan.loss_scale, *(parameter.name for parameter in plan.parameters)}
    inputs = (value for main in mains for value in main.program.inputs)
    own = [value for value in inputs if value.cell.persistable and value.name not in pulled]
    for value in own:
        startup.require(value)
    return startup.part({value.name: None for value in own})
