"""Turns a split's one trainer into several parts, once each op of its passes has an owner."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from ...analysis.op_roles import Seed
from ...analysis.reduction import Reduction
from ...errors import InputError
from ...ir.dataflow import written
from ...ir.model import Op, Program, Value
from ...ir.slicing import sliced
from ...passes.pipeline import TrainingProgram
from ..plan import TRAINER, Task
from ..split import Split
from ..startup_parts import Startup
from .cut_plan import Crossing, Cut, CutPlan, Kind, Part
from .cut_split import CutSplit
from .cutter import Cutter, Transfer
from .owners import Owners, own_the_rest

_OVER_THE_BATCH = ("batch_norm", "data_norm")


class PartRequest(NamedTuple):
    name: str
    workers: int
    takes_gpu: bool


class CutRequest(NamedTuple):
    """What a planner has decided. `owners` numbers the parts in the order of `parts`."""

    kind: Kind
    parts: Sequence[PartRequest]
    owners: Owners
    # The ops that start the backward pass.
    seeds: Sequence[Seed]
    micro_batches: int
    reduction: Reduction | None


def cut_trainer(training: TrainingProgram, uncut: Split, request: CutRequest) -> CutSplit:
    """`training.main` is the trainer's program of `uncut`."""
    program, (task,) = training.main, uncut.plan.tasks
    own_the_rest(program, request.owners, {*task.pulls, str(uncut.plan.loss_scale)})
    after_loss = {seed.op: seed.loss for seed in request.seeds}
    cutter = Cutter(program, request.owners, len(request.parts), after_loss)
    loss, *gradients = (value for _, value in program.fetches()[: 1 + len(task.pushes)])
    cutter.cut([loss, *gradients])

    pushers = dict(zip(task.pushes, map(cutter.role_of, gradients), strict=True))
    parts = []
    for role, (part, built) in enumerate(zip(request.parts, cutter.parts, strict=True)):
        own = _task(task, built.program, [name for name in pushers if pushers[name] == role])
        has_loss = cutter.role_of(loss) == role
        parts.append(Part(part.name, part.workers, part.takes_gpu, has_loss, own))
    names = [part.name for part in parts]
    backward = _downstream(program, {seed.value for seed in request.seeds})
    cut = Cut(
        request.kind,
        tuple(parts),
        tuple(_crossing(transfer, names, backward) for transfer in cutter.transfers),
        request.micro_batches,
        request.reduction,
        tuple(feed.name for feed in program.feeds()),
    )
    plan = CutPlan(**structs.asdict(uncut.plan), cut=cut)
    split = CutSplit(plan, _programs(plan, uncut, [built.program for built in cutter.parts]))
    _carry_reasons(training, cutter)
    training.warnings += _check_micro_batches(split)
    return split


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


def _programs(plan: CutPlan, uncut: Split, mains: Sequence[Program]) -> dict[str, Program]:
    """By file name: each part's programs, and the servers' as they were."""
    startup, all_ids = Startup(uncut.startup(TRAINER)), uncut.ids_program(0)
    programs = {}
    for part, main in zip(plan.cut.parts, mains, strict=True):
        stored = [name for name in main.persistables() if name in startup.made]
        programs[plan.file(part.name, "startup")] = startup.part(dict.fromkeys(stored))
        programs[plan.file(part.name, "main")] = main
        if all_ids and part.task.computes_ids:
            programs[plan.file(part.name, "ids")] = _own_ids(all_ids, part.task)
    for server in range(plan.servers):
        for key, program in uncut.server_programs(server).items():
            programs[plan.server_file(server, *key)] = program
    return {file: programs[file] for role in plan.roles for file in plan.files(role.name)}


def _own_ids(all_ids: Program, task: Task) -> Program:
    names = {lookup.ids for lookup in task.lookups}
    fetches = (op for op in all_ids.body.ops if op.kind == "fetch")
    program, _ = sliced(all_ids, [], kept=[op for op in fetches if op.operands()[0].name in names])
    for column, op in enumerate(op for op in program.body.ops if op.kind == "fetch"):
        op.attrs["col"] = column
    return program


def _carry_reasons(training: TrainingProgram, cutter: Cutter) -> None:
    """Gives each copied op the reason for its precision that the original had."""
    reasons = training.reasons
    for part in cutter.parts:
        copies: dict[Op | None, Op] = {
            value.producer: copy.producer
            for value, copy in part.copier.values.items()
            if value.producer and copy.producer and not copy.producer.added
        }
        for op, copy in copies.items():
            if op in reasons and op:
                reasons[copy] = reasons[op]._replace(cause=copies.get(reasons[op].cause))


def _check_micro_batches(split: CutSplit) -> list[str]:
    """Refuses batches that cannot be divided, and warns where dividing them changes the step."""
    cut, warnings = split.plan.cut, []
    lanes = split.plan.trainers * cut.micro_batches
    if idle := [part for part in cut.parts if part.workers > lanes]:
        warnings.append(
            f"{idle[0].name} has {idle[0].workers} workers, and a step has work for {lanes}: "
            "raise --micro-batches"
        )
    if cut.micro_batches == 1:
        return warnings
    for name, feed in split.feeds().items():
        if feed.shape and feed.shape[0] > 1 and -1 not in _batch_sizes(split):
            raise InputError(
                f"the program takes {name} in batches of {feed.shape[0]}, which cannot be divided.",
                "Leave --micro-batches out, or save the program with a batch dimension of -1.",
            )
    if cut.reduction is None:
        warnings.append(
            "the loss is neither a mean nor a sum over the samples, so --micro-batches changes "
            "it to the mean of the micro-batches' losses"
        )
    ops = (op for op in split.mains()[0].walk() if op.kind in _OVER_THE_BATCH)
    kinds = {op.kind for op in ops if not op.attrs.get("use_global_stats")}
    return warnings + [f"{kind} takes its statistics over a micro-batch" for kind in sorted(kinds)]


def _batch_sizes(split: CutSplit) -> set[int]:
    return {feed.shape[0] for feed in split.feeds().values() if feed.shape}
