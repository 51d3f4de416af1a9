"""`--cache-rows`: which tables a trainer can update in a cache of its own, and why not others."""

from collections.abc import Sequence

from ...errors import InputError
from ...ir.dataflow import touched, upstream
from ...options.convert import CacheOptions
from ..placement import Placement
from ..plan import Caching
from .update import AnalysedUpdate

_STALENESS = 100


def plan_cache(
    options: CacheOptions,
    trainers: int,
    parameters: Sequence[Placement],
    updates: Sequence[AnalysedUpdate],
    warnings: list[str],
) -> Caching | None:
    if not options.cache_rows:
        return None
    is_shared = trainers > 1
    obstacles = {p.name: _obstacle(p, updates, is_shared) for p in parameters if p.sparse}
    refused = {name: why for name, why in obstacles.items() if why}
    if len(refused) == len(obstacles):
        reasons = [f"{name} cannot be cached, since {why}" for name, why in refused.items()]
        cause = next(iter(reasons), "the program has no sparse table that is pulled by row")
        raise InputError(f"--cache-rows does not apply: {cause}.", "Leave it out.")
    warnings += [f"{name} is not cached, since {why}" for name, why in refused.items()]
    tables = tuple(name for name in obstacles if name not in refused)
    staleness = options.cache_staleness or _STALENESS
    return Caching(options.cache_rows, tables, staleness if is_shared else None)


def _obstacle(table: Placement, updates: Sequence[AnalysedUpdate], is_shared: bool) -> str | None:
    name, hashing = table.name, table.hashing
    if hashing and (hashing.filters or hashing.has_counters):
        return "what a key reads depends on the counts that its server keeps"
    for update in (update for update in updates if name in update.gradients):
        if why := update.whole.get(name) or _norm_of_rows(table, update):
            return why
        if name not in update.tables_by_row() and (is_shared or hashing):
            why = (
                "which each trainer would repeat" if is_shared else "whether it is admitted or not"
            )
            return f"each step changes every row of it, {why}"
    # Server 0 hands out the rate and the optimizer's counters.
    return None if table.shard_on(0) else "its initialiser keeps all of it on another server than 0"


def _norm_of_rows(table: Placement, update: AnalysedUpdate) -> str | None:
    """A server would take its part of the norm from rows that are out of date."""
    norms = [norm for norm in update.norms if update.owner[norm] == table.name]
    read = {v.name for op in upstream(norms, set(update.ops).__contains__) for v in touched(op)}
    is_read = not read.isdisjoint(table.tensors)
    return "the update takes a norm over all its rows" if is_read else None
