"""Splits a training program for Ray as usual, and then cuts its trainer into stages or parties."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from ...analysis.reduction import loss_reduction
from ...errors import InputError
from ...ir.dataflow import upstream, written
from ...ir.edit import Copier, drop_unread_inputs
from ...ir.model import Op, Program, Value
from ...options.convert import SplitOptions
from ...passes.pipeline import TrainingProgram
from ..embeddings import find_tables
from ..parties.party_ops import own_by_party
from ..parties.secrecy import forget_others
from ..pipeline.micro_batches import check_micro_batches
from ..pipeline.stages import named_stages, own_by_stage
from ..plan import TRAINER, Task
from ..servers.planner import prepare, split_prepared
from ..split import Outcome, Split
from ..startup_parts import Startup
from .cut_plan import Crossing, Cut, CutPlan, Part
from .cut_split import CutSplit
from .cutter import Cutter, Transfer
from .owners import Owners, own_backward, own_the_rest


def split_and_cut(trainings: Sequence[TrainingProgram], options: SplitOptions) -> Outcome:
    training = trainings[0]
    program, named = training.main, named_stages(training.main, training.precision.region)
    prepare(training)
    graph, homes = training.graph, None
    reduction = loss_reduction(program, graph.seeds[0].loss)
    if options.cut.party:
        owners, parties = own_by_party(program, graph, options.cut.party)
        names, takes_gpu = [f"party-{name}" for name in parties], [True] * len(parties)
        workers, homes = [1] * len(names), _homes(owners, training.startup)
        options = replace(options, servers=len(names))
    else:
        owners, takes_gpu = own_by_stage(program, graph, find_tables(program, graph)[0], named)
        names = [f"stage-{number}" for number in range(len(takes_gpu))]
        workers = _workers(options, len(names))
        mode = "async" if options.mode == "auto" else options.mode
        options = replace(options, trainers=workers[0], mode=mode)
    own_backward(program, graph, owners)
    uncut, estimate, whole = split_prepared(trainings, options, homes)
    plan = uncut.plan
    own_the_rest(program, owners, {*plan.tasks[0].pulls, str(plan.loss_scale)})
    cutter = Cutter(program, owners, len(names), {seed.op: seed.loss for seed in graph.seeds})
    loss, *gradients = (value for _, value in program.fetches()[: 1 + len(plan.tasks[0].pushes)])
    cutter.cut([loss, *gradients])
    pushers = dict(zip(plan.tasks[0].pushes, map(cutter.role_of, gradients), strict=True))
    parts = tuple(
        Part(
            name,
            workers[role],
            takes_gpu[role],
            has_loss=cutter.role_of(loss) == role,
            task=_task(plan.tasks[0], side.program, [n for n in pushers if pushers[n] == role]),
        )
        for role, (name, side) in enumerate(zip(names, cutter.sides, strict=True))
    )
    backward = _downstream(program, {seed.value for seed in graph.seeds})
    cut = Cut(
        "party" if options.cut.party else "stage",
        parts,
        tuple(_crossing(transfer, names, backward) for transfer in cutter.transfers),
        options.cut.micro_batches or 1,
        reduction,
        tuple(feed.name for feed in program.feeds()),
    )
    cut_plan = CutPlan(**structs.asdict(plan), cut=cut)
    split = CutSplit(cut_plan, dict(_files(cut_plan, uncut, cutter)))
    if options.cut.party:
        forget_others(split, cutter)
    _carry_reasons(training, cutter)
    training.warnings += check_micro_batches(split)
    training.notes += _notes(cut_plan)
    return Outcome(split, estimate, whole)


def _workers(options: SplitOptions, stages: int) -> list[int]:
    workers = list(options.cut.stage_workers or [options.trainers] * stages)
    if len(workers) != stages:
        cause = f"--stage-workers lists {len(workers)} numbers, and there are {stages} stages."
        raise InputError(cause, "Give a number for each stage.")
    return workers


def _homes(owners: Owners, startup: Program) -> dict[str, int]:
    """A parameter that no op reads, as an LSTM's fused one, goes with those that it is made of."""
    homes = {value.name: role for value, role in owners.inputs.items() if value.cell.persistable}
    for op in startup.body.ops:
        stored = [v.name for v in (*op.operands(), *op.results()) if v.cell.persistable]
        if roles := [homes[name] for name in stored if name in homes]:
            homes = dict.fromkeys(stored, roles[0]) | homes
    return homes


def _task(whole: Task, main: Program, pushed: list[str]) -> Task:
    stored, feeds = main.persistables(), {feed.name for feed in main.feeds()}
    lookups = tuple(lookup for lookup in whole.lookups if lookup.slots in feeds)
    return structs.replace(
        whole,
        pulls={name: dtype for name, dtype in whole.pulls.items() if name in stored},
        pushes={name: whole.pushes[name] for name in pushed},
        lookups=lookups,
        computes_ids=whole.computes_ids and bool(lookups),
        by_row=tuple(name for name in whole.by_row if name in pushed),
    )


def _downstream(program: Program, values: set[Value]) -> set[Value]:
    for op in program.body.ops:
        if not values.isdisjoint(op.operands()):
            values.update(written(op))
    return values


def _crossing(transfer: Transfer, names: list[str], backward: set[Value]) -> Crossing:
    value, ends = transfer.value, (names[transfer.source], names[transfer.target])
    shape = value.shape or ()
    return Crossing(transfer.name, value.name, *ends, str(value.dtype), shape, value in backward)


def _files(plan: CutPlan, uncut: Split, cutter: Cutter) -> Iterator[tuple[str, Program]]:
    startup = Startup(uncut.startup(TRAINER))
    for part, side in zip(plan.cut.parts, cutter.sides, strict=True):
        own = [name for name in side.program.persistables() if name in startup.made]
        programs = {"main": side.program, "startup": startup.part(dict.fromkeys(own))}
        if part.task.computes_ids:
            programs["ids"] = _own_ids(uncut.program(TRAINER, "ids"), part.task)
        files = uncut.programs | {plan.file(TRAINER, stem): p for stem, p in programs.items()}
        yield from ((file, files[name]) for name, file in plan.uncut_files(part.name).items())
    for role in plan.roles[len(plan.cut.parts) :]:
        yield from ((file, uncut.programs[file]) for file in plan.files(role.name))


def _own_ids(whole: Program, task: Task) -> Program:
    program, names = Copier().program(whole), {lookup.ids for lookup in task.lookups}
    fetches = [
        op for op in program.body.ops if op.kind == "fetch" and op.operands()[0].name in names
    ]
    needed = upstream(value for op in fetches for value in op.operands()).union(fetches)
    program.body.ops[:] = [op for op in program.body.ops if op in needed]
    for column, op in enumerate(fetches):
        op.attrs["col"] = column
    drop_unread_inputs(program)
    return program


def _carry_reasons(training: TrainingProgram, cutter: Cutter) -> None:
    reasons = training.reasons
    for side in cutter.sides:
        copies: dict[Op | None, Op] = {
            value.producer: copy.producer
            for value, copy in side.copier.values.items()
            if value.producer and copy.producer and not copy.producer.added
        }
        for op, copy in copies.items():
            if op in reasons and op:
                reasons[copy] = reasons[op]._replace(cause=copies.get(reasons[op].cause))


def _notes(plan: CutPlan) -> Iterator[str]:
    if plan.has_parties:
        yield "nothing is encrypted, and the activations and gradients that cross can leak data"
    if plan.has_parties and plan.tasks[0].norms:
        yield "for the global norm, the parties also share the norms of their gradients"
