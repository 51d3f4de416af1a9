"""The plan of a split whose trainer is cut into stages or parties."""

import re
from typing import Literal

from msgspec import Struct

from ...analysis.reduction import Reduction
from ...ir.dtypes import ITEM_SIZE
from ...options.convert import MOST_MICRO_BATCHES, MOST_ROLES, PARTY_NAME
from ..plan import LOCAL, Channel, ProgramKey, Role, SplitPlan, Task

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
        return parts if self.has_parties else [*parts, *self.server_roles]

    def channels(self, task: int) -> list[Channel]:
        between: dict[tuple[str, str], dict[str, str]] = {}
        for c in self.cut.crossings:
            between.setdefault((c.source, c.target), {})[c.name] = c.dtype
        channels = [Channel(*ends, tensors) for ends, tensors in between.items()]
        if not self.has_parties:
            for part in self.cut.parts:
                channels += self.server_channels(part.name, part.task)
        return channels

    def server_file(self, server: int, stem: str, task: int = 0) -> str:
        if self.has_parties:
            return self.file(self.cut.parts[server].name, LOCAL + stem, task)
        return super().server_file(server, stem, task)

    def program_keys(self, role: str) -> list[ProgramKey]:
        part = next((part for part in self.cut.parts if part.name == role), None)
        if part is None:
            return super().program_keys(role)
        keys = [("startup", 0), ("main", 0)]
        if part.task.computes_ids:
            keys.append(("ids", 0))
        if self.has_parties:
            keys += [(LOCAL + stem, task) for stem, task in self._server_keys()]
        return keys

    def checked(self) -> "CutPlan":
        super().checked()
        cut, (whole, *others) = self.cut, self.tasks
        names = [part.name for part in cut.parts]
        pattern = f"party-{PARTY_NAME.pattern}" if self.has_parties else r"stage-\d+"
        if not 2 <= len(set(names)) == len(names) <= MOST_ROLES:
            raise ValueError("it must list two or more parts, and each once")
        if not all(re.fullmatch(pattern, name) for name in names):
            raise ValueError(f"a {cut.kind} has a name that ampify does not give")
        modes = ("sync",) if self.has_parties else ("sync", "async")
        if others or self.cache or self.mode not in modes:
            raise ValueError(f"a {cut.kind} has one task, no cache, and {' or '.join(modes)} mode")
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
        self._check_tasks(whole)
        return self

    def _check_tasks(self, whole: Task) -> None:
        tasks = [part.task for part in self.cut.parts]
        pushes = sorted(item for task in tasks for item in task.pushes.items())
        pulls = {name: dtype for task in tasks for name, dtype in task.pulls.items()}
        if pushes != sorted(whole.pushes.items()) or pulls != whole.pulls:
            raise ValueError("the parts do not exchange what the task does")
        lookups = [lookup for task in tasks for lookup in task.lookups]
        if len(lookups) != len(whole.lookups) or {*lookups} != {*whole.lookups}:
            raise ValueError("the parts' lookups are not the task's")
        if self.has_parties:
            for number, part in enumerate(self.cut.parts):
                held = (p for p in self.parameters if {s.server for s in p.shards} == {number})
                if not part.task.pulls.keys() <= {parameter.name for parameter in held}:
                    raise ValueError(f"{part.name} reads a parameter that it does not hold")
