"""What each role's process asks Ray for: a GPU with `--device gpu`, and its `--resources`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ...errors import InputError, RunError, did_you_mean
from ...options.parsers import byte_size
from ...partition.cut.cut_plan import CutPlan
from ...partition.plan import TRAINER, SplitPlan

# By the name of each process, and then by Ray's name for the resource.
Demands = Mapping[str, Mapping[str, float]]

_SPELLINGS = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_FORM = "Write ROLE=NAME:AMOUNT, as in stage-1=GPU:1,memory:4GB."


def demands_of(plan: SplitPlan, device: str, entries: Sequence[str]) -> Demands:
    parts = plan.cut.parts if isinstance(plan, CutPlan) else ()
    on_gpu = [TRAINER, *(part.name for part in parts if part.takes_gpu)] if device == "gpu" else []
    asked = {role.name: {"GPU": 1.0} if role.name in on_gpu else {} for role in plan.roles}
    for entry in entries:
        role, _, listed = entry.partition("=")
        if role not in asked:
            remedy = f"{did_you_mean(role, asked)}{_FORM} The roles are {', '.join(asked)}."
            raise InputError(f"--resources {entry} names no role.", remedy)
        try:
            asked[role] |= map(_amount, listed.split(","))
        except ValueError:
            raise InputError(f"--resources {entry} is not valid.", _FORM) from None
    return {name: asked[role.name] for role in plan.roles for name in role.processes()}


def _amount(item: str) -> tuple[str, float]:
    name, _, text = item.strip().rpartition(":")
    name = _SPELLINGS.get(name.lower(), name)
    amount = float(byte_size(text) if name == "memory" else text)
    # Ray counts in steps of 0.0001, and divides only a single unit.
    if not (name and 1e-4 <= amount < math.inf and (amount < 1 or amount.is_integer())):
        raise ValueError(item)
    return name, amount


def totals(demands: Demands) -> Mapping[str, float]:
    found = Counter[str]()
    for own in demands.values():
        found.update(own)
    return found


def local_resources(demands: Demands) -> dict[str, object]:
    """A Ray of our own is for trials, so it offers what is asked, but for GPUs and memory."""
    asked = totals(demands)
    named = {name: math.ceil(n) for name, n in asked.items() if name not in _SPELLINGS.values()}
    named = {name: amount for name, amount in named.items() if not name.startswith("node:")}
    return {"num_cpus": len(demands) + math.ceil(asked.get("CPU", 0)), "resources": named}


def actor_options(own: Mapping[str, float]) -> dict[str, object]:
    keywords = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    named = {name: amount for name, amount in own.items() if name not in keywords}
    return {keywords[name]: own[name] for name in own if name in keywords} | {"resources": named}


def check_offered(demands: Demands, nodes: Sequence[Mapping[str, float]]) -> None:
    """Ray itself would wait for ever for a node that has enough."""
    for name, amount in totals(demands).items():
        if (offered := sum(node.get(name, 0) for node in nodes)) < amount - 1e-6:
            asking = [process for process, own in demands.items() if name in own]
            who = asking[0] + (f" and {len(asking) - 1} more ask" if asking[1:] else " asks")
            remedy = "Add nodes that have it, or ask for less with --resources."
            if name == "GPU":
                remedy += " Without --device gpu, low precision is emulated on the CPU."
            raise RunError(f"{who} for {amount:g} {name}, and Ray has {offered:g}.", remedy)
    for process, own in demands.items():
        if not any(all(node.get(name, 0) >= own[name] for name in own) for node in nodes):
            cause = f"no one node of Ray has all that {process} asks for: {', '.join(own)}."
            raise RunError(cause, "Ask for less with --resources.")
