"""What each role's process asks Ray for, and whether a cluster has that or can grow to it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import InputError, RunError, did_you_mean
from ...options.parsers import byte_size
from ...partition.cut.cut_plan import CutPlan
from ...partition.plan import TRAINER, SplitPlan

# By Ray's name for each resource.
Resources = Mapping[str, float]
# By the name of each process.
Demands = Mapping[str, Resources]

# Reserving this much keeps a role off the nodes that offer no CPU, and crowds out nobody.
_TOKEN_CPUS = 0.001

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


def totals(demands: Demands) -> Resources:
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


def actor_options(own: Resources) -> dict[str, object]:
    keywords = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    named = {name: amount for name, amount in own.items() if name not in keywords}
    return {keywords[name]: own[name] for name in own if name in keywords} | {"resources": named}


@dataclass(frozen=True)
class Offer:
    """A cluster's nodes, and all those that its autoscaler may run, where that is known."""

    nodes: Sequence[Resources]
    possible: Sequence[Resources]
    free_cpus: float

    @property
    def may_grow(self) -> bool:
        """A cluster without any CPU is taken to have its workers at zero."""
        return not _cpus(self.nodes) or _cpus(self.possible) > _cpus(self.nodes)

    def cpus_for_each(self, demands: Demands) -> float:
        """What a role reserves unless `--resources` names its CPUs.

        An autoscaler adds nodes only for what is reserved, so where it can, each role asks for a
        whole CPU, or for an even share of one. A cluster that cannot grow is shared as it is.
        """
        if not self.may_grow:
            return _TOKEN_CPUS if self.free_cpus else 0
        unnamed = sum("CPU" not in own for own in demands.values())
        room = _cpus(self.possible) - _cpus(self.nodes) + self.free_cpus
        room = math.floor(room - totals(demands).get("CPU", 0))
        if room < 1 or not unnamed:
            return _TOKEN_CPUS
        return max(math.floor(1000 / math.ceil(unnamed / room)) / 1000, _TOKEN_CPUS)

    def check(self, demands: Demands) -> None:
        """Ray itself would wait for ever for a node that has enough."""
        if self.may_grow and not self.possible:
            return
        # An autoscaler's settings need not name a node's memory.
        known = {name for node in self.possible for name in node}
        for name, amount in totals(demands).items():
            offered = max(_sum(self.nodes, name), _sum(self.possible, name))
            is_unknown = self.may_grow and name == "memory" and name not in known
            if offered < amount - 1e-6 and not is_unknown:
                raise _too_little(demands, name, amount, offered)
        if self.may_grow:
            return
        for process, own in demands.items():
            if not any(all(node.get(name, 0) >= own[name] for name in own) for node in self.nodes):
                cause = f"no one node of Ray has all that {process} asks for: {', '.join(own)}."
                raise RunError(cause, "Ask for less with --resources.")


def _sum(nodes: Sequence[Resources], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def _cpus(nodes: Sequence[Resources]) -> float:
    return _sum(nodes, "CPU")


def _too_little(demands: Demands, name: str, amount: float, offered: float) -> RunError:
    first, *others = (process for process, own in demands.items() if name in own)
    who = f"{first} and {len(others)} more ask" if others else f"{first} asks"
    remedy = "Add nodes that have it, or ask for less with --resources."
    if name == "GPU":
        remedy += " Without --device gpu, low precision is emulated on the CPU."
    return RunError(f"{who} for {amount:g} {name}, and Ray has {offered:g}.", remedy)
