"""Makes the programs and the plan of a split for Paddle's own servers."""

from collections.abc import Sequence
from typing import cast

from ...analysis.graph import AFTER_MINIMIZE, Parameter, TrainingGraph
from ...errors import InputError
from ...ir.build import LR_SCHEDULE, Builder
from ...ir.conventions import conventions
from ...ir.dataflow import touched, written
from ...ir.dtypes import FP32, ITEM_SIZE, LOW
from ...ir.edit import empty_like
from ...ir.model import Program, Value
from ...options.convert import SplitOptions
from ...passes.pipeline import TrainingProgram
from ...passes.plain import plain_form
from ...passes.rates import filled_numbers, refuse_zero_rate
from ...passes.schedule import COUNTER, Schedule, parse_schedule, scheduled_rate
from ...passes.state import State
from .. import auto_mode
from ..embeddings import Embedding, find_tables
from ..plan import TRAINER, Mode, ProgramKey, server_role
from ..split import PlannedSplit
from ..startup_parts import Startup
from .fleet_plan import SHARE, FleetPlan, FleetTable, Rule, default_endpoints, parse_endpoints
from .fleet_split import FleetSplit
from .remote_lookups import check_complete, unhonoured
from .remote_ops import listen
from .server_rules import check_commutes_with_mean, clipping_and_decay, refusal, rule_for
from .table_config import MOST_MESSAGE_BYTES
from .trainer_rewrite import TrainerRewrite

# The servers count updates by descending along -1 at this rate.
_COUNTING = Rule("sgd", 1.0)
_FROZEN = Rule("sgd", 0.0)

_ADAM_WARNING = (
    "the Adam of Paddle's servers is not the one in this program, so the weights will differ: "
    "for dense parameters it corrects the bias as if each step were ten, which makes the first "
    "step 0.6 times as large and the tenth twice; for a sparse table it moves only the rows looked "
    "up, counts each row's steps apart, and takes each trainer's gradient as a step of its own. "
    "--runtime ray runs the program's own Adam"
)


def split_for_fleet(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    (training,) = trainings
    training.run(plain_form)
    main, graph, update = training.main, training.graph, training.update_options
    _check_program(main, graph)
    startup = Startup(training.startup)
    schedule = parse_schedule(update.lr_schedule) if update.lr_schedule else None
    parameters = _trained(graph)
    rates = _stored_rates(graph, training.startup, update.learning_rate)
    rules = {name: rule_for(parameter, rates) for name, parameter in parameters.items()}
    estimate = auto_mode.estimate([graph], options.trainer_memory)
    mode = estimate["mode"] if options.mode == "auto" else options.mode
    kept_ops = clipping_and_decay(graph, list(parameters.values()))
    if mode == "sync" and options.trainers > 1:
        check_commutes_with_mean(kept_ops, graph)
    warnings = training.warnings
    warnings += _adam_warnings(rules, mode, schedule)
    embeddings, whole = _embeddings(main, graph, startup)
    warnings += [f"each trainer holds all of {name}, since {why}" for name, why in whole.items()]
    warnings += unhonoured(main)

    stored = _model_tensors(graph) | startup.unread_parameters([main])
    plan = FleetPlan(
        mode=cast(Mode, mode),
        servers=options.servers or 1,
        trainers=options.trainers,
        endpoints=_endpoints(options),
        k_steps=options.k_steps,
        loss=graph.loss.name if graph.loss else "",
        tables=_tables(stored, rules, embeddings, counts=schedule is not None),
        statistics=_statistics(graph),
        shapes={name: value.shape or () for name, value in stored.items()},
    ).checked()
    _check_sizes(plan)
    for value in stored.values():
        startup.require(value)
    own = startup.part({name: None for name in stored if name not in embeddings})
    state = State(Builder(main), own)
    rewrite = TrainerRewrite(state.main, graph, plan)
    rewrite.cut(embeddings, kept_ops)
    base = _base_rate({rates[rate.name] for rate in graph.rates}, schedule)
    _push(rewrite, state, plan, update.lr_schedule, base)
    programs = plan.filed(TRAINER, {("main", 0): main, ("startup", 0): own})
    for server in range(plan.servers):
        programs |= plan.filed(server_role(server), _server(startup, plan, server))
    return PlannedSplit(FleetSplit(plan, programs), estimate, {})


def _check_program(main: Program, graph: TrainingGraph) -> None:
    if not conventions(main).runs_on_fleet:
        raise refusal("split a PIR program", "Paddle's servers work only with ProgramDesc")
    if graph.scaling or any(value.dtype in LOW for value in main.values()):
        why = "Paddle's servers can neither share a loss scale nor skip an overflowing step"
        raise refusal("train a program that is already in mixed precision", why)


def _endpoints(options: SplitOptions) -> tuple[str, ...]:
    servers = options.servers or 1
    if not options.endpoints:
        return default_endpoints(servers)
    try:
        return parse_endpoints(options.endpoints, servers)
    except ValueError as error:
        remedy = "Name each server once, as in 10.0.0.1:6170,10.0.0.2:6170."
        raise InputError(f"--endpoints cannot be used: {error}.", remedy) from None


def _trained(graph: TrainingGraph) -> dict[str, Parameter]:
    trained = [parameter for parameter in graph.parameters if parameter.optimizer]
    if not trained or graph.loss is None or graph.loss.producer not in graph.forward:
        raise InputError(
            f"the program has no {'loss' if trained else 'optimizer'}, so it cannot be split.",
            AFTER_MINIMIZE,
        )
    found = {parameter.name: parameter for parameter in trained}
    if len(found) < len(trained):
        raise refusal("update a parameter twice in a step", "each table has one optimizer")
    return found


def _stored_rates(
    graph: TrainingGraph, started: Program, learning_rate: float | None
) -> dict[str, float]:
    if learning_rate is not None:
        return {rate.name: learning_rate for rate in graph.rates}
    saved = filled_numbers(started)
    refuse_zero_rate(graph.rates, saved)
    if missing := [rate.name for rate in graph.rates if rate.name not in saved]:
        raise InputError(
            f"the startup program does not fill {missing[0]} with a learning rate.",
            "Give --startup the one that was saved with the main program, or --learning-rate.",
        )
    return saved


def _adam_warnings(rules: dict[str, Rule], mode: str, schedule: Schedule | None) -> list[str]:
    if all(rule.optimizer == "sgd" for rule in rules.values()):
        return []
    if schedule:
        why = "the servers' rate is fixed, and Adam undoes any scaling of the gradient"
        raise refusal("follow --lr-schedule with Adam", why)
    if mode == "geo":
        raise InputError("geo mode needs SGD, and the optimizer is Adam.", "Use --mode async.")
    return [_ADAM_WARNING]


def _embeddings(
    main: Program, graph: TrainingGraph, startup: Startup
) -> tuple[dict[str, Embedding], dict[str, str]]:
    """The tables to shard by row, and why the other sparse ones are treated as dense."""
    found, whole = find_tables(main, graph)
    decayed = {value.name for op in graph.decay for value in op.operands()}
    for name, embedding in found.items():
        startup.require(embedding.value)
        check_complete(embedding)
        if name in decayed:
            whole[name] = "weight decay changes every row of it at every step"
        elif not startup.can_slice(name):
            whole[name] = "its initialiser cannot make one server's rows alone"
        elif embedding.value.dtype != FP32:
            whole[name] = "Paddle's tables are float32"
    return {name: table for name, table in found.items() if name not in whole}, whole


def _model_tensors(graph: TrainingGraph) -> dict[str, Value]:
    """What the model stores, as opposed to its optimizer."""
    ops = (*graph.forward, *graph.backward, *graph.clipping, *graph.decay)
    read = (value for op in ops for value in touched(op))
    found = {v.name: v for v in read if v.cell.persistable and v.producer is None}
    return {name: found[name] for name in sorted(found) if found[name].form in ("dense", "rows")}


def _statistics(graph: TrainingGraph) -> dict[str, int]:
    changed = (value for op in graph.forward + graph.backward for value in written(op))
    stored = _model_tensors(graph)
    return {v.name: v.size for v in changed if v.name in stored and v.is_float and v.size}


def _tables(
    stored: dict[str, Value], rules: dict[str, Rule], embeddings: dict[str, Embedding], counts: bool
) -> tuple[FleetTable, ...]:
    """A table for each embedding, and one for all dense parameters that have the same rule."""
    shapes = {name: value.shape or () for name, value in stored.items()}
    contents = [(True, rules.get(n, _FROZEN), {n: shapes[n]}) for n in sorted(embeddings)]
    dense: dict[Rule, dict[str, tuple[int, ...]]] = {}
    for name in (name for name in shapes if name in rules and name not in embeddings):
        dense.setdefault(rules[name], {})[name] = shapes[name]
    contents += [(False, rule, tensors) for rule, tensors in dense.items()]
    if counts:
        contents.append((False, _COUNTING, {COUNTER: (1,)}))
    return tuple(FleetTable(n, *content) for n, content in enumerate(contents))


def _check_sizes(plan: FleetPlan) -> None:
    for table in plan.dense:
        part = ITEM_SIZE[FP32] * plan.dense_part(table.size)
        if part >= MOST_MESSAGE_BYTES or table.size >= 2**31:
            why = "Paddle counts them in 32 bits, and sends each server its part in one message"
            raise refusal(f"hold {table.size:,} dense values on {plan.servers} servers", why)


def _base_rate(rates: set[float], schedule: Schedule | None) -> float:
    if schedule and not schedule.is_proportional and len(rates) != 1:
        why = "the servers' rates are fixed, and one factor scales all gradients"
        raise refusal(f"follow this --lr-schedule from {len(rates)} stored rates", why)
    return min(rates, default=1.0)


def _push(
    rewrite: TrainerRewrite, state: State, plan: FleetPlan, schedule: str | None, base: float
) -> None:
    """The servers' rates are fixed, so a schedule scales the gradients that are pushed."""
    builder = state.main
    factor, share, extra = None, None, {}
    if taken := {COUNTER, SHARE}.intersection(plan.shapes):
        cause = f"the program already stores {min(taken)}, so it was converted before."
        raise InputError(cause, "Split the original program.")
    if schedule:
        with builder.in_role(LR_SCHEDULE):
            counter = state.create(COUNTER, FP32, 0)
            applied = builder.cast(counter, "int64")
            rate = scheduled_rate(builder, schedule, builder.full(base), applied)
            factor = builder.scale(rate, 1 / base)
            extra[COUNTER] = builder.full(-1)
    if plan.mode == "sync" and plan.sparse:
        # A dense table takes the mean by itself; a sparse one applies whatever arrives.
        share = state.create(SHARE, FP32, 1 / plan.trainers)
    rewrite.push(factor, share, extra)


def _server(startup: Startup, plan: FleetPlan, index: int) -> dict[ProgramKey, Program]:
    main = empty_like(startup.program)
    listen(Builder(main), plan, index)
    shards = {table.name: shard for table, shard in plan.shards_on(index)}
    return {("main", 0): main, ("startup", 0): startup.part(shards)}
