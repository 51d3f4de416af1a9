"""Plans a pipeline: parameter servers as usual, and a trainer that is cut into stages."""

from collections.abc import Sequence
from typing import cast

from ...analysis.reduction import loss_reduction
from ...errors import InputError
from ...options.convert import SplitOptions
from ...passes.pipeline import TrainingProgram
from ..cut.cutting import CutRequest, PartRequest, cut_trainer
from ..cut.owners import own_backward
from ..embeddings import find_tables
from ..plan import Mode
from ..servers.draft import SplitDraft
from ..servers.plain_update import prepare
from ..servers.planner import server_programs
from ..servers.server_split import ServerSplit
from ..split import PlannedSplit
from .stages import named_stages, own_by_stage


def split_into_stages(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    (training,) = trainings
    named = named_stages(training.main, training.precision.region)
    prepare(training)
    program, graph = training.main, training.graph
    reduction = loss_reduction(program, graph.seeds[0].loss)
    tables, _ = find_tables(program, graph)
    owners, takes_gpu = own_by_stage(program, graph, tables, named)
    own_backward(program, graph, owners)
    workers = _workers(options, len(takes_gpu))

    draft = SplitDraft(trainings, options)
    mode = cast(Mode, "async" if options.mode == "auto" else options.mode)
    plan = draft.plan(mode, options.servers or 1, trainers=workers[0])
    servers = ServerSplit(plan, server_programs(draft, plan))
    uncut = draft.finish(servers, narrows=True, checks_overflow=False)

    stages = [PartRequest(f"stage-{n}", count, takes_gpu[n]) for n, count in enumerate(workers)]
    request = CutRequest(
        "stage", stages, owners, graph.seeds, options.cut.micro_batches or 1, reduction
    )
    return uncut._replace(split=cut_trainer(training, uncut.split, request))


def _workers(options: SplitOptions, stages: int) -> list[int]:
    workers = list(options.cut.stage_workers or [options.trainers] * stages)
    if len(workers) != stages:
        cause = f"--stage-workers lists {len(workers)} numbers, and there are {stages} stages."
        raise InputError(cause, "Give a number for each stage.")
    return workers
