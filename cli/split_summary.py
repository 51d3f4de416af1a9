"""A split in a few lines: the roles, the placement and the traffic."""

from ampify.core.report.sections import PlacedEntry, SplitSection, Traffic, choice_of_auto
from ampify.core.report.units import counted, size

from .console import labelled

_PARAMETERS_SHOWN = 8


def split_rows(split: SplitSection) -> list[tuple[str, str]]:
    roles = (
        f"{counted(split['trainers'], 'trainer')} and {counted(len(split['servers']), 'server')}"
    )
    merges = f", merging every {counted(split['k_steps'], 'step')}" if split["k_steps"] else ""
    rows = [("split", f"{roles} on {split['runtime']}, {split['mode']}{merges}")]
    if estimate := choice_of_auto(split):
        needed, memory = size(estimate["needed_bytes"]), size(estimate["trainer_memory"])
        rows.append(("auto mode", f"{estimate['mode']}: {estimate['reason']}"))
        rows.append(("", f"geo would need {needed} of {memory}"))
    rows += [
        (
            f"server-{server['server']}",
            f"{size(server['bytes'])} in {counted(server['shards'], 'shard')}",
        )
        for server in split["servers"]
    ]
    return [*rows, *_placement(split["parameters"]), ("traffic", _traffic(split["traffic"]))]


def _placement(parameters: list[PlacedEntry]) -> list[tuple[str, str]]:
    largest = sorted(parameters, key=lambda p: -sum(shard["bytes"] for shard in p["shards"]))
    lines = [f"{p['name']} {p['shape']}: {_where(p)}" for p in largest[:_PARAMETERS_SHOWN]]
    return labelled("placement", lines, len(largest))


def _where(parameter: PlacedEntry) -> str:
    shards = parameter["shards"]
    if len(shards) == 1:
        why = f" ({parameter['whole']})" if parameter["whole"] else ""
        return f"on server-{shards[0]['server']}{why}"
    if parameter["sparse"]:
        return f"row i on server-(i % {len(shards)})"
    return ", ".join(f"{s['start']}:{s['stop']} on server-{s['server']}" for s in shards)


def _traffic(traffic: Traffic) -> str:
    when = "a step" if traffic["every"] == 1 else f"in {counted(traffic['every'], 'step')}"
    pushed = f"{size(traffic['push_bytes'])} of {traffic['gradient_dtype']}"
    return (
        f"a trainer pulls at most {size(traffic['pull_bytes'])} and pushes {pushed} {when}, "
        f"at batch {traffic['batch']:,}"
    )
