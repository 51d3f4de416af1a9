"""A split in a few lines: the roles, the placement and the traffic."""

from ampify.core.report.sections import (
    ChannelEntry,
    PlacedEntry,
    SplitSection,
    TrafficEntry,
    choice_of_auto,
)
from ampify.core.report.units import counted, size

from .console import labelled

Rows = list[tuple[str, str]]

_PARAMETERS_SHOWN = 8
_TENSORS_SHOWN = 8


def split_rows(split: SplitSection) -> Rows:
    if any(role["kind"] == "party" for role in split["roles"]):
        return [*_parties(split), *_channels(split)]
    stages = [role for role in split["roles"] if role["kind"] == "stage"]
    is_federated = "clients_per_round" in split
    rows = [("split", _headline(split, len(stages)))]
    if is_federated:
        rows += _federation(split)
    if not stages:
        rows += _auto_mode(split)
    for stage in stages:
        rows.append((stage["name"], counted(stage["workers"], "worker")))
    for server in split["servers"]:
        held = f"{size(server['bytes'])} in {counted(server['shards'], 'shard')}"
        rows.append((f"server-{server['server']}", held))
    rows += _placement(split["parameters"])
    rows.append(("traffic", _traffic(split["traffic"])))
    # The channels of a plain split say no more than its traffic does.
    if stages or is_federated:
        rows += _channels(split)
    return rows


def _headline(split: SplitSection, stages: int) -> str:
    workers = counted(stages, "stage") if stages else counted(split["trainers"], "trainer")
    servers = counted(len(split["servers"]), "server")
    line = f"{workers} and {servers} on {split['runtime']}, {split['mode']}"
    if split["k_steps"]:
        line += f", merging every {counted(split['k_steps'], 'step')}"
    return line + _micro_batches(split)


def _micro_batches(split: SplitSection) -> str:
    return f", in {split['micro_batches']} micro-batches" if split["micro_batches"] > 1 else ""


def _federation(split: SplitSection) -> Rows:
    clients = split["clients_per_round"]
    rows = [("rounds", f"each averages {clients} of the {split['trainers']} trainers")]
    for kept in ("private", "remote"):
        names = [p["name"] for p in split["parameters"] if p.get("kept") == kept]
        rows += labelled(kept, names[:_PARAMETERS_SHOWN], len(names))
    return rows


def _auto_mode(split: SplitSection) -> Rows:
    estimate = choice_of_auto(split)
    if not estimate:
        return []
    needed, memory = size(estimate["needed_bytes"]), size(estimate["trainer_memory"])
    return [
        ("auto mode", f"{estimate['mode']}: {estimate['reason']}"),
        ("", f"geo would need {needed} of {memory}"),
    ]


def _parties(split: SplitSection) -> Rows:
    names = [role["name"] for role in split["roles"]]
    rows = [("split", f"{len(names)} parties{_micro_batches(split)}")]
    for name in names:
        own = [p["shards"][0]["bytes"] for p in split["parameters"] if p.get("party") == name]
        label = ", and the label" if name == names[0] else ""
        rows.append((name, f"{size(sum(own))} in {counted(len(own), 'parameter')}{label}"))
    return rows


def _channels(split: SplitSection) -> Rows:
    if not split["channels"]:
        return []
    servers = {role["name"] for role in split["roles"] if role["kind"] == "server"}
    width = max(len(role["name"]) for role in split["roles"])
    when = "a round" if split["k_steps"] else "a step"
    lines = [f"in {when}, at batch {split['traffic']['batch']:,}"]
    for channel in split["channels"]:
        source, target = channel["source"], channel["target"]
        carried = f"{size(channel['bytes'])} in {counted(len(channel['tensors']), 'tensor')}"
        lines.append(f"{source:<{width}} --> {target:<{width}}  {carried}")
        if servers.isdisjoint((source, target)):
            lines += _tensors(channel)
    return labelled("channels", lines)


def _tensors(channel: ChannelEntry) -> list[str]:
    lines = []
    for tensor in channel["tensors"][:_TENSORS_SHOWN]:
        kind = ", a gradient" if tensor.get("is_gradient") else ""
        described = f"{tensor['name']} {tensor['dtype']} {tensor['shape']}{kind}"
        lines.append(f"  {described}: {size(tensor['bytes'])}")
    if (more := len(channel["tensors"]) - _TENSORS_SHOWN) > 0:
        lines.append(f"  and {more} more")
    return lines


def _placement(parameters: list[PlacedEntry]) -> Rows:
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


def _traffic(traffic: TrafficEntry) -> str:
    when = "a step" if traffic["every"] == 1 else f"in {counted(traffic['every'], 'step')}"
    pushed = f"{size(traffic['push_bytes'])} of {traffic['gradient_dtype']}"
    return (
        f"a trainer pulls at most {size(traffic['pull_bytes'])} and pushes {pushed} {when}, "
        f"at batch {traffic['batch']:,}"
    )
