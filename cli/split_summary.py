"""A split in a few lines: the roles, the placement and the traffic."""

from collections import Counter

from ampify.core.report.sections import PlacedEntry, SplitSection, Traffic, choice_of_auto
from ampify.core.report.units import counted, size

from .console import labelled

_PARAMETERS_SHOWN = _TENSORS_SHOWN = 8


def split_rows(split: SplitSection) -> list[tuple[str, str]]:
    kinds = Counter(role["kind"] for role in split["roles"])
    if kinds["party"]:
        return [("split", f"{kinds['party']} parties on ray{_pipelining(split)}"), *_parties(split)]
    workers = (
        counted(kinds["stage"], "stage")
        if kinds["stage"]
        else counted(split["trainers"], "trainer")
    )
    roles = f"{workers} and {counted(len(split['servers']), 'server')}"
    merges = f", merging every {counted(split['k_steps'], 'step')}" if split["k_steps"] else ""
    rows = [
        ("split", f"{roles} on {split['runtime']}, {split['mode']}{merges}{_pipelining(split)}")
    ]
    if clients := split.get("clients_per_round"):
        rows.append(("rounds", f"each averages {clients} of the {split['trainers']} trainers"))
    for kept in ("private", "remote"):
        names = [p["name"] for p in split["parameters"] if p.get("kept") == kept]
        rows += labelled(kept, names[:_PARAMETERS_SHOWN], len(names))
    if (estimate := choice_of_auto(split)) and not kinds["stage"]:
        needed, memory = size(estimate["needed_bytes"]), size(estimate["trainer_memory"])
        rows.append(("auto mode", f"{estimate['mode']}: {estimate['reason']}"))
        rows.append(("", f"geo would need {needed} of {memory}"))
    rows += [
        (r["name"], counted(r["workers"], "worker")) for r in split["roles"] if r["kind"] == "stage"
    ]
    rows += [
        (
            f"server-{server['server']}",
            f"{size(server['bytes'])} in {counted(server['shards'], 'shard')}",
        )
        for server in split["servers"]
    ]
    rows += [*_placement(split["parameters"]), ("traffic", _traffic(split["traffic"]))]
    return rows + _channels(split)


def _pipelining(split: SplitSection) -> str:
    return f", in {split['micro_batches']} micro-batches" if split["micro_batches"] > 1 else ""


def _parties(split: SplitSection) -> list[tuple[str, str]]:
    rows: list[tuple[str, str]] = []
    for name in (role["name"] for role in split["roles"]):
        own = [p["shards"][0]["bytes"] for p in split["parameters"] if p.get("party") == name]
        label = "" if rows else ", and the label"
        rows.append((name, f"{size(sum(own))} in {counted(len(own), 'parameter')}{label}"))
    return rows + _channels(split)


def _channels(split: SplitSection) -> list[tuple[str, str]]:
    """Those of a plain split say no more than its traffic does."""
    kinds = {role["name"]: role["kind"] for role in split["roles"]}
    lines, width = [], max(map(len, kinds))
    for channel in (
        split["channels"] if "trainer" not in kinds or "clients_per_round" in split else ()
    ):
        source, target, tensors = channel["source"], channel["target"], channel["tensors"]
        arrow = f"{source:<{width}} --> {target:<{width}}"
        lines.append(f"{arrow}  {size(channel['bytes'])} in {counted(len(tensors), 'tensor')}")
        shown = tensors[:_TENSORS_SHOWN] if "server" not in (kinds[source], kinds[target]) else []
        lines += [
            f"  {t['name']} {t['dtype']} {t['shape']}{', a gradient' * t.get('is_gradient', False)}"
            f": {size(t['bytes'])}"
            for t in shown
        ]
        lines += (
            [f"  and {len(tensors) - len(shown)} more"] if 0 < len(shown) < len(tensors) else []
        )
    when = "a round" if split["k_steps"] else "a step"
    head = [f"in {when}, at batch {split['traffic']['batch']:,}"] if lines else []
    return labelled("channels", head + lines, len(head + lines))


def _placement(parameters: list[PlacedEntry]) -> list[tuple[str, str]]:
    largest = sorted(parameters, key=lambda p: -sum(shard["bytes"] for shard in p["shards"]))
    lines = [f"{p['name']} {p['shape']}: {_where(p)}" for p in largest[:_PARAMETERS_SHOWN]]
    return labelled("placement", lines, len(largest))


def _where(parameter: PlacedEntry) -> str:
    shards = parameter["shards"]
    if not shards:
        return "on each trainer alone"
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
