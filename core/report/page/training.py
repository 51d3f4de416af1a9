"""The page's sections on a training program, and on its split."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...partition.auto_mode import Estimate
from ..sections import (
    Objective,
    PlacedEntry,
    ServerEntry,
    ShardEntry,
    SplitSection,
    StartupEntry,
    TrafficEntry,
    TrainingSection,
    choice_of_auto,
)
from ..units import counted, size
from .markup import Html, facts, folded, joined, listed, meter, section, table, tag
from .opening import roles_in_words
from .roles import roles_drawing

_PARAMETERS_SHOWN = 200
_SHARDS_SHOWN = 8
_SCALING_STATE = {
    "scale": "Loss scale",
    "found_inf": "Overflow flag",
    "good_steps": "Good steps",
    "bad_steps": "Bad steps",
    "stop_update": "Freezes the scale",
}


def training_section(training: TrainingSection) -> Html:
    scaling = {key: str(v) for key, v in (training["loss_scaling"] or {}).items() if v}
    rows = [
        ("Loss", _names([training["loss"]])),
        ("Ops", ", ".join(f"{n:,} {stage}" for stage, n in training["ops"].items() if n)),
        ("Parameters", f"{training['parameters']:,}"),
        ("Sparse gradients", _names(training["sparse_parameters"])),
        ("Master weights", _names([*training["master_weights"].values()])),
        ("Optimizers", _optimizers(training["optimizers"])),
        ("Learning rates", _names(training["learning_rates"])),
        ("Step counter", _names([training["step_counter"]])),
        ("Loss scaling", scaling.get("mode", "none")),
        *((label, _names([scaling.get(key)])) for key, label in _SCALING_STATE.items()),
        ("Startup program", _startup(training.get("startup"))),
        ("Checkpoints", _names(training.get("checkpoints", []))),
    ]
    return section("training", "Training", facts(row for row in rows if row[1]))


def objectives_section(objectives: list[Objective], options: Mapping[str, Any]) -> Html:
    """A split's counterpart of `training_section`, with rows for each main program."""
    if not objectives:
        return Html()
    rows = []
    for objective in objectives:
        rows.append(("Loss", _names([objective["loss"]])))
        rows.append(("Optimizers", _optimizers(objective["optimizers"])))
    rate = options.get("learning_rate")
    rows += [
        ("For the sparse tables instead", _names([options.get("table_optimizer")])),
        ("Learning rate", f"{rate:g}" if rate else ""),
        ("Schedule", _names([options.get("lr_schedule")])),
        ("Loss scaling", options.get("loss_scaling", "none")),
    ]
    return section("training", "Training", facts(row for row in rows if row[1]))


def _optimizers(counts: Mapping[str, int]) -> Html:
    return listed([f"{name} ({count:,})" for name, count in counts.items()])


def _names(names: Iterable[str | None]) -> str:
    known = [name for name in names if name]
    return tag("code", listed(known)) if known else ""


def _startup(startup: StartupEntry | None) -> str:
    if not startup:
        return ""
    caveat = "" if startup["complete"] else " holds only the new state: run it after your own"
    return joined([tag("code", startup["file"]), caveat])


def split_section(split: SplitSection) -> Html:
    mode = split["mode"]
    if split["k_steps"]:
        mode += f", merging every {counted(split['k_steps'], 'step')}"
    if clients := split.get("clients_per_round"):
        mode += f" from {counted(clients, 'trainer')}"
    if split["micro_batches"] > 1:
        mode += f", in {split['micro_batches']} micro-batches"
    has_trainers = any(role["kind"] == "trainer" for role in split["roles"])
    estimate = choice_of_auto(split) if has_trainers else None
    rows = [
        ("Roles", f"{roles_in_words(split)}, on {split['runtime']}"),
        ("Mode", mode),
        ("Traffic", _traffic(split["traffic"]) if split["servers"] else ""),
        ("Trainer's memory", _estimate(estimate) if estimate else ""),
        ("Kept on trainers", _names(split["on_trainers"])),
    ]
    return section(
        "split",
        "Parameter servers" if split["servers"] else "Parties",
        facts(row for row in rows if row[1]),
        roles_drawing(split),
        _servers(split["servers"]) if split["servers"] else "",
        _placement(split["parameters"]),
    )


def _traffic(traffic: TrafficEntry) -> Html:
    when = "step" if traffic["every"] == 1 else counted(traffic["every"], "step")
    moved = f"pulls {size(traffic['pull_bytes'])} and pushes {size(traffic['push_bytes'])}"
    basis = f"At most, at batch {traffic['batch']:,}; it pushes {traffic['gradient_dtype']}."
    return joined([f"a trainer {moved} every {when}", tag("small", basis)])


def _estimate(estimate: Estimate) -> Html:
    need = (
        f"geo would need {size(estimate['needed_bytes'])} of {size(estimate['trainer_memory'])}, "
        f"for {size(estimate['parameter_bytes'])} of parameters "
        f"and {size(estimate['activation_bytes'])} of activations"
    )
    choice = f"So auto mode is {estimate['mode']}: {estimate['reason']}."
    return joined([need, tag("small", choice)])


def _servers(servers: list[ServerEntry]) -> Html:
    total = sum(server["bytes"] for server in servers) or 1
    rows = (
        [str(s["server"]), meter(s["bytes"] / total), f"{s['shards']:,}", size(s["bytes"])]
        for s in servers
    )
    return table(["#Server", "Share of all bytes", "#Shards", "#Size"], rows)


def _placement(parameters: list[PlacedEntry]) -> Html:
    def held(parameter: PlacedEntry) -> int:
        return sum(shard["bytes"] for shard in parameter["shards"])

    shown = sorted(parameters, key=held, reverse=True)[:_PARAMETERS_SHOWN]
    rows = ([tag("code", p["name"]), str(p["shape"]), _shards(p), size(held(p))] for p in shown)
    caption = "Sizes include the optimizer's state."
    if len(shown) < len(parameters):
        caption += f" These are the largest of {len(parameters):,} parameters; report.json has all."
    placed = table(["Parameter", "Shape", "Placement", "#Size"], rows)
    return joined([placed, tag("p", caption, class_="muted")])


def _shards(parameter: PlacedEntry) -> Html:
    if "party" in parameter:
        return tag("div", f"with {parameter['party']}")
    if not parameter["shards"]:
        return tag("div", "private: on each trainer alone")
    unit = parameter.get("unit", "rows")

    def place(shard: ShardEntry) -> str:
        start, stop, step = shard["start"], shard["stop"], shard["step"]
        span = f"{start:,} to {stop - 1:,}" if step == 1 else f"{start}, {start + step}, …"
        return f"{unit} {span} on server {shard['server']}"

    shards = parameter["shards"]
    places = [tag("div", place(shard)) for shard in shards]
    if len(shards) == 1:
        places = [tag("div", f"whole, on server {shards[0]['server']}")]
    rest = places[_SHARDS_SHOWN:]
    remark = "sparse: only a batch's rows travel" if parameter["sparse"] else parameter["whole"]
    if parameter.get("kept") == "averaged":
        remark = "averaged after each round"
    return joined([*places[:_SHARDS_SHOWN], folded(len(rest), *rest), tag("small", remark or "")])
