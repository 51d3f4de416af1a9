"""Plans a split between trainers and parameter servers, in sync, async or geo mode."""

from collections.abc import Sequence
from typing import cast

from msgspec import structs

from ...errors import InputError
from ...ir.model import Program
from ...options.convert import SplitOptions
from ...passes.pipeline import TrainingProgram
from ..plan import LOCAL, TRAINER, Caching, Mode, ProgramKey, SplitPlan, server_role
from ..split import PlannedSplit
from .cached_tables import plan_cache
from .draft import SplitDraft, shapes_on, shards_made_on
from .plain_update import prepare
from .server_split import ServerSplit


def split_for_servers(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    for training in trainings:
        prepare(training)
    draft = SplitDraft(trainings, options)
    mode = cast(Mode, draft.estimate["mode"] if options.mode == "auto" else options.mode)
    if mode == "geo" and draft.geo_obstacle:
        cause = f"--mode geo does not apply: {draft.geo_obstacle}."
        raise InputError(cause, "Use --mode async or sync.")
    plan = draft.plan(mode, options.servers or 1, options.trainers)
    updates = [main.update for main in draft.mains]
    cache = plan_cache(options.cache, options.trainers, plan.parameters, updates, draft.warnings)
    plan = structs.replace(plan, cache=cache)
    programs = server_programs(draft, plan)
    if mode == "geo":
        programs |= plan.filed(TRAINER, _geo_update(draft, plan), LOCAL)
    elif cache:
        programs |= plan.filed(TRAINER, _cache_update(draft, plan, cache), LOCAL)
    return draft.finish(ServerSplit(plan, programs), narrows=not plan.merges)


def server_programs(draft: SplitDraft, plan: SplitPlan) -> dict[str, Program]:
    """By file name. Each server updates its own shards or, in geo mode, adds deltas to them."""
    files: dict[str, Program] = {}
    for server in range(plan.servers):
        trained = [p for p in plan.parameters if p.name in draft.trained]
        shapes = shapes_on(server, trained)
        shards = shards_made_on(server, plan.parameters)
        if plan.merges:
            programs = {("main", 0): draft.merge_program(shapes)}
            programs["startup", 0] = draft.startup.part(shards)
        else:
            programs = draft.update_programs(shapes, shards, keeps_scale=server == 0)
        files |= plan.filed(server_role(server), programs)
    return files


def _geo_update(draft: SplitDraft, plan: SplitPlan) -> dict[ProgramKey, Program]:
    """The programs with which a trainer updates its own copy of every parameter."""
    shapes = {parameter.name: parameter.pulled_shape for parameter in plan.parameters}
    return draft.update_programs(shapes, {}, keeps_scale=True)


def _cache_update(draft: SplitDraft, plan: SplitPlan, cache: Caching) -> dict[ProgramKey, Program]:
    """The programs with which a trainer updates the rows in its cache."""
    cached = [p for p in plan.parameters if p.name in cache.tables]
    shapes = {p.name: p.pulled_shape for p in cached if p.name in draft.trained}
    programs = draft.update_programs(shapes, {}, keeps_scale=False)
    # The rows' state comes from the servers, so the trainer makes only rates and counters.
    row_state = {name for table in cached for name in table.state}
    scalars = programs["startup", 0].persistables().keys() - row_state
    programs["startup", 0] = draft.startup.part(dict.fromkeys(sorted(scalars)))
    return programs
