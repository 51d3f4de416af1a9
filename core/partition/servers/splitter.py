"""Splits one or more training programs between trainers and one set of servers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ...amp.plan import Plan
from ...analysis.anatomy import AFTER_MINIMIZE, Anatomy, analyse
from ...errors import InputError
from ...ir.build import OPTIMIZE, Builder
from ...ir.edit import empty_like, feeds_as_inputs, remove_ops
from ...ir.model import Program, Value
from ...options import ConvertOptions
from ...passes.lowering import has_mixed_precision
from ...passes.scaling import VARIABLES, create_scaler, unless, update_scale
from ...passes.state import State
from ..cluster import TRAINER, Mode, server_role
from ..modes import Estimate, estimate, not_sgd
from ..placement import Demand, Shard, place
from ..startup import Startup
from ..tables import Embedding, find_tables, store_densely
from .folder import LOCAL, Split, mismatches
from .layout import OVERFLOW_FEED, Cluster, Placed, Task
from .merged import unmerge_optimizers
from .server import Shapes, merge_program, norm_name, norms_program, update_program
from .trainer import cut_trainer, densify, localise
from .update import Update, analyse_update, unsound


@dataclass
class Outcome:
    split: Split
    # With the mode that `auto` chose.
    options: ConvertOptions
    estimate: Estimate
    whole: dict[str, str]
    plans: list[Plan] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Main:
    program: Program
    anatomy: Anatomy
    tables: dict[str, Embedding]
    update: Update


def split_programs(
    programs: Sequence[Program], startup: Program, options: ConvertOptions
) -> Outcome:
    """The main programs, each prepared, become the trainer's. `options` must be resolved."""
    warnings: list[str] = []
    mains = _analysed(programs, warnings)
    obstacle = _geo_obstacle(mains)
    guess = estimate([main.anatomy for main in mains], options.trainer_memory, obstacle)
    options = replace(options, mode=guess.mode if options.mode == "auto" else options.mode)
    if options.mode == "geo" and obstacle:
        raise InputError(f"--mode geo does not apply: {obstacle}.", "Use --mode async or sync.")
    starter = Startup(startup)
    parameters, whole = _placed(mains, starter, options)
    mode = cast(Mode, options.mode)
    cluster = Cluster(
        startup.format,
        mode,
        options.servers or 1,
        options.trainers,
        options.k_steps if mode == "geo" else None,
        VARIABLES["scale"] if options.loss_scaling != "none" else None,
        parameters,
        (),
    )
    warnings += _table_warnings(mains, parameters, whole)
    # The servers' programs are copied first, since the trainer's are cut in place.
    updaters = dict(_updaters(cluster, mains, starter, options))
    outcome = Outcome(Split(cluster, {}), options, guess, whole, warnings=warnings)
    tasks = tuple(_add_trainer(outcome, number, main) for number, main in enumerate(mains))
    files = outcome.split.programs
    files[cluster.file(TRAINER, "startup")] = _trainer_startup(cluster, mains, starter)
    outcome.split = Split(replace(cluster, tasks=tasks), files | updaters)
    if problem := next(mismatches(outcome.split), None):
        raise unsound(f"its shapes do not agree, so that {problem}")
    return outcome


def prepare(path: Path, program: Program) -> None:
    """Refuses a program that is not one to split, and brings any other into a plain form."""
    # A split adds feeds, and chooses its own outputs.
    feeds_as_inputs(program)
    remove_ops(program, [op for op in program.body.ops if op.kind == "fetch"])
    unmerge_optimizers(program)
    store_densely(program)
    anatomy = analyse(program)
    if anatomy is None or not anatomy.optimizers:
        raise InputError(
            f"{path} has no optimizer that ampify knows, so servers would have nothing to run.",
            AFTER_MINIMIZE,
        )
    if anatomy.scaling or has_mixed_precision(program, anatomy):
        raise InputError(
            f"{path} has mixed precision or loss scaling already.",
            "Split the float32 original: --servers adds mixed precision in the same step.",
        )
    if not anatomy.seeds:
        raise unsound("its loss was not found")


def _analysed(programs: Sequence[Program], warnings: list[str]) -> list[_Main]:
    anatomies = [anatomy for anatomy in map(analyse, programs) if anatomy]
    found = [find_tables(*pair) for pair in zip(programs, anatomies, strict=True)]
    refused = {name: why for _, reasons in found for name, why in reasons.items()}
    sparse = {name for tables, _ in found for name in tables}
    for program, (tables, _) in zip(programs, found, strict=True):
        for name in sparse & program.persistables().keys() - tables.keys():
            refused.setdefault(name, "another of the programs reads all of it")
    warnings += [
        f"every trainer holds all of {n}, since {why}" for n, why in sorted(refused.items())
    ]
    mains = []
    for program, anatomy, (tables, _) in zip(programs, anatomies, found, strict=True):
        tables = {name: table for name, table in tables.items() if name not in refused}
        mains.append(_Main(program, anatomy, tables, analyse_update(program, anatomy, tables)))
    return mains


def _updated_whole(mains: list[_Main]) -> list[str]:
    """The tables whose update works through all their rows."""
    trained = ((name, m.update) for m in mains for name in m.tables if name in m.update.gradients)
    return sorted({name for name, update in trained if name not in update.tables_by_row()})


def _geo_obstacle(mains: list[_Main]) -> str | None:
    dense = [f"each step changes every row of {name}" for name in _updated_whole(mains)]
    kept = [
        f"the update keeps {value.name} beside the parameter"
        for main in mains
        for value in main.update.stored().values()
        if main.update.owner.get(value, value.name) != value.name
    ]
    return not_sgd([main.anatomy for main in mains]) or next(iter(dense + kept), None)


def _table_warnings(
    mains: list[_Main], parameters: Sequence[Placed], whole: dict[str, str]
) -> Iterator[str]:
    for name in _updated_whole(mains):
        yield f"the update changes every row of {name} in each step, so it slows as the table grows"
    for parameter in parameters:
        if parameter.sparse and parameter.name in whole:
            yield f"one server holds all of {parameter.name}, since {whole[parameter.name]}"


def _placed(
    mains: list[_Main], startup: Startup, options: ConvertOptions
) -> tuple[tuple[Placed, ...], dict[str, str]]:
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
    demands = []
    for name, value in values.items():
        startup.require(value)
        tensors = [value, *state.get(name, {}).values()]
        if not all(startup.can_slice(tensor.name) for tensor in tensors):
            whole.setdefault(name, "its initialiser makes all of it at once")
        nbytes = sum(tensor.nbytes for tensor in tensors)
        demands.append(Demand(name, value.shape or (), nbytes, name in tables, name in whole))
    shards = place(demands, options.servers or 1, options.min_block_size)
    parameters = tuple(
        Placed(n, v.shape or (), str(v.dtype), n in tables, (*state.get(n, ()),), (*shards[n],))
        for n, v in values.items()
    )
    return parameters, whole


def _updaters(
    cluster: Cluster, mains: list[_Main], startup: Startup, options: ConvertOptions
) -> Iterator[tuple[str, Program]]:
    """The servers' programs and, in geo mode, those with which a trainer updates its own copy."""
    trained = {name: value for main in mains for name, value in main.update.parameters.items()}
    tables = {parameter.name for parameter in cluster.parameters if parameter.sparse}
    for server in range(cluster.servers):
        held = [(p, shard) for p in cluster.parameters if (shard := p.shard_on(server))]
        shapes = {p.name: shard.shape(p.shape) for p, shard in held if p.name in trained}
        wanted = {name: shard for p, shard in held for name in (p.name, *p.state)}
        if cluster.mode == "geo":
            programs = {("main", 0): merge_program(mains[0].program, trained, shapes, tables)}
            programs["startup", 0] = startup.part(wanted)
        else:
            programs = _update_programs(mains, shapes, startup, wanted, options, server == 0)
        yield from ((cluster.file(server_role(server), *key), p) for key, p in programs.items())
    if cluster.mode == "geo":
        shapes = {p.name: (-1, *p.shape[1:]) if p.sparse else p.shape for p in cluster.parameters}
        programs = _update_programs(mains, shapes, startup, {}, options, keeps_scale=True)
        yield from ((cluster.file(TRAINER, LOCAL + s, n), p) for (s, n), p in programs.items())


def _update_programs(
    mains: list[_Main],
    shapes: Shapes,
    startup: Startup,
    shards: dict[str, Shard],
    options: ConvertOptions,
    keeps_scale: bool,
) -> dict[tuple[str, int], Program]:
    programs = {}
    for number, main in enumerate(mains):
        programs["main", number] = update_program(main.program, main.update, shapes)
        if main.update.norms:
            programs["norms", number] = norms_program(main.program, main.update, shapes)
    stored = (name for program in programs.values() for name in program.persistables())
    part = startup.part({name: None for name in stored if name not in shapes} | shards)
    for number in range(len(mains) if options.loss_scaling != "none" else 0):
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


def _add_trainer(outcome: Outcome, number: int, main: _Main) -> Task:
    cluster, files, update = outcome.split.cluster, outcome.split.programs, main.update
    by_row = tuple(update.tables_by_row())
    lookups = localise(main.program, main.tables)
    for name, gradient in update.gradients.items():
        densify(name, gradient)
    plan, pushes = cut_trainer(main.program, main.anatomy, update.gradients, outcome.options)
    outcome.plans.append(plan)
    files[cluster.file(TRAINER, "main", number)] = main.program
    if lookups.program:
        files[cluster.file(TRAINER, "ids", number)] = lookups.program
    stored = main.program.persistables()
    pulls = {p.name: str(stored[p.name].dtype) for p in cluster.parameters if p.name in stored}
    norms = tuple(map(norm_name, range(len(update.norms))))
    return Task(pulls, pushes, lookups.entries, lookups.program is not None, norms, by_row)


def _trainer_startup(cluster: Cluster, mains: list[_Main], startup: Startup) -> Program:
    pulled = {cluster.loss_scale, *(parameter.name for parameter in cluster.parameters)}
    inputs = (value for main in mains for value in main.program.inputs)
    own = [value for value in inputs if value.cell.persistable and value.name not in pulled]
    for value in own:
        startup.require(value)
    return startup.part({value.name: None for value in own})
