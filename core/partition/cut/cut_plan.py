"""The plan of a split whose trainer is cut into stages or parties."""

import re
from typing import Literal

from msgspec import Struct, structs

from ...analysis.reduction import Reduction
from ...ir.dtypes import ITEM_SIZE
from ...options.convert import MOST_MICRO_BATCHES, MOST_ROLES, PARTY_NAME
from ..plan import LOCAL, TRAINER, Channel, Role, SplitPlan, Task, server_role

Kind = Literal["stage", "party"]


class Crossing(Struct, frozen=True):
    """`tensor` of the original program, which `target` is fed as `name`."""

    name: str
    tensor: str
    source: str
    target: str
    dtype: str
    shape: tuple[int, ...]
    is_gradient: bool


class Part(Struct, frozen=True):
    """One role. Its main program returns the loss if it has that, then the gradients that its
    task pushes, then each tensor that it sends."""

    name: str
    workers: int
    # Whether `train --device gpu` gives it one.
    takes_gpu: bool
    has_loss: bool
    task: Task


class Cut(Struct, frozen=True):
    kind: Kind
    # The first leads each step: stage 0, or the party with the label.
    parts: tuple[Part, ...]
    crossings: tuple[Crossing, ...]
    micro_batches: int
    # How the loss of a batch follows from those of its micro-batches. None if it does not.
    reduction: Reduction | None
    # Those of the uncut program, in its order.
    feeds: tuple[str, ...]

    def sent_by(self, role: str) -> list[str]:
        return list({c.name: None for c in self.crossings if c.source == role})

    def received_by(self, role: str) -> list[str]:
        return [c.name for c in self.crossings if c.target == role]


class CutPlan(SplitPlan, frozen=True, kw_only=True):
    """Its one task is that of all the parts together. Party `n` is its own server `n`."""

    cut: Cut

    @property
    def has_parties(self) -> bool:
        return self.cut.kind == "party"

    @property
    def roles(self) -> list[Role]:
        parts = [Role(part.name, self.cut.kind, part.workers) for part in self.cut.parts]
        return parts if self.has_parties else [*parts, *super().roles[1:]]

    def uncut(self, part: Part | None = None) -> SplitPlan:
        """The plan in which the whole program, or that part of it, is a plain trainer."""
        own = {name: getattr(self, name) for name in SplitPlan.__struct_fields__}
        return structs.replace(SplitPlan(**own), tasks=(part.task,) if part else self.tasks)

    def channels(self, task: int) -> list[Channel]:
        between: dict[tuple[str, str], dict[str, str]] = {}
        for c in self.cut.crossings:
            between.setdefault((c.source, c.target), {})[c.name] = c.dtype
        channels = [Channel(*ends, tensors) for ends, tensors in between.items()]
        for part in () if self.has_parties else self.cut.parts:
            for *ends, tensors in self.uncut(part).channels(0):
                source, target = (part.name if end == TRAINER else str(end) for end in ends)
                channels.append(Channel(source, target, tensors))
        return channels

    def uncut_files(self, role: str) -> dict[str, str]:
        """Each file of the role's folder, by the name that it has in an uncut split."""
        parts = [part.name for part in self.cut.parts]
        if role not in parts:
            return {name: name for name in self.uncut().files(role)}
        number = parts.index(role)
        plan = self.uncut(self.cut.parts[number])
        folders = {TRAINER: f"{role}/"}
        if self.has_parties:
            folders[server_role(number)] = f"{role}/{LOCAL}"
        return {
            name: prefix + name.removeprefix(f"{folder}/")
            for folder, prefix in folders.items()
            for name in plan.files(folder)
        }

    def files(self, role: str) -> list[str]:
        return list(self.uncut_files(role).values())

    def checked(self) -> "CutPlan":
        self.uncut().checked()
        cut, (whole, *others) = self.cut, self.tasks
        names = [part.name for part in cut.parts]
        pattern = f"party-{PARTY_NAME.pattern}" if self.has_parties else r"stage-\d+"
        if not 2 <= len(set(names)) == len(names) <= MOST_ROLES:
            raise ValueError("it must list two or more parts, and each once")
        if not all(re.fullmatch(pattern, name) for name in names):
            raise ValueError(f"a {cut.kind} has a name that ampify does not give")
        if others or self.mode not in ("sync", "async")[: 1 if self.has_parties else 2]:
            raise ValueError(f"a {cut.kind} has one task, and no {self.mode} mode")
        most = 1 if self.has_parties else MOST_ROLES
        workers = [part.workers for part in cut.parts]
        if workers[0] != self.trainers or not all(1 <= count <= most for count in workers):
            raise ValueError("a part has a number of workers that it cannot have")
        if self.has_parties and self.servers != len(names):
            raise ValueError("each party must be its own server")
        if not 1 <= cut.micro_batches <= MOST_MICRO_BATCHES:
            raise ValueError(f"it must have from 1 to {MOST_MICRO_BATCHES} micro-batches")
        if sum(part.has_loss for part in cut.parts) != 1:
            raise ValueError("exactly one part must have the loss")
        for c in cut.crossings:
            if len({c.source, c.target}.intersection(names)) < 2 or c.dtype not in ITEM_SIZE:
                raise ValueError(f"{c.name} is no tensor that crosses between two parts")
        tasks = [part.task for part in cut.parts]
        if sorted(item for task in tasks for item in task.pushes.items()) != sorted(
            whole.pushes.items()
        ) or whole.pulls != {name: dtype for task in tasks for name, dtype in task.pulls.items()}:
            raise ValueError("the parts do not exchange what the task does")
        lookups = [lookup for task in tasks for lookup in task.lookups]
        if len(lookups) != len(whole.lookups) or {*lookups} != {*whole.lookups}:
            raise ValueError("the parts' lookups are not the task's")
        for number, task in enumerate(tasks if self.has_parties else ()):
            held = {p.name for p in self.parameters if {s.server for s in p.shards} == {number}}
            if not task.pulls.keys() <= held:
                raise ValueError(f"{names[number]} reads a parameter that it does not hold")
        return self
