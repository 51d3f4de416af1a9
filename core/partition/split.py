"""A split: its plan and its programs. Each mode adds what only it knows of them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ..formats.programs import serialise_program
from ..ir.model import Cell, Program, Value
from ..options.transforms import Transforms
from .auto_mode import Estimate
from .placement import Placement, Shard
from .plan import TRAINER, ProgramKey, SplitPlan, Task, server_role


@dataclass(frozen=True)
class Split(ABC):
    plan: SplitPlan
    # By file name.
    programs: dict[str, Program]
    # Those of --feature, where the split was read from its folder.
    transforms: Transforms = field(default_factory=dict, kw_only=True)

    # The bytes that are pushed with a row, beside its id and its gradient.
    row_overhead = 0

    def program(self, role: str, stem: str, task: int = 0) -> Program:
        return self.programs[self.plan.file(role, stem, task)]

    def startup(self, role: str) -> Program:
        return self.program(role, "startup")

    def server_program(self, server: int, stem: str, task: int = 0) -> Program:
        return self.programs[self.plan.server_file(server, stem, task)]

    def programs_of(self, role: str) -> dict[ProgramKey, Program]:
        return {key: self.program(role, *key) for key in self.plan.program_keys(role)}

    def server_programs(self, server: int) -> dict[ProgramKey, Program]:
        """Whether the server is a role of its own or, as a party's is, within another."""
        keys = self.plan.program_keys(server_role(server))
        return {key: self.server_program(server, *key) for key in keys}

    def mains(self) -> list[Program]:
        """For each task, the forward and backward passes of a batch."""
        return [self.program(TRAINER, "main", task) for task in range(len(self.plan.tasks))]

    def ids_program(self, task: int) -> Program | None:
        """What computes a task's ids, unless they are feeds as they stand."""
        return self.program(TRAINER, "ids", task) if self.plan.tasks[task].computes_ids else None

    def feeds(self) -> dict[str, Value]:
        """What a batch must hold."""
        feeds: dict[str, Value] = {}
        for number, (task, main) in enumerate(zip(self.plan.tasks, self.mains(), strict=True)):
            feeds |= batch_feeds(task, main, self.ids_program(number))
        return feeds

    def startups(self) -> list[Program]:
        return [program for file, program in self.programs.items() if _is_startup(file)]

    def step_programs(self) -> list[Program]:
        """Every role's programs but the startup programs."""
        return [program for file, program in self.programs.items() if not _is_startup(file)]

    def on_trainers(self) -> dict[str, Value]:
        """The stored tensors of which each trainer has its own."""
        return self.startup(TRAINER).persistables()

    def digest(self) -> str:
        """By which commands on other machines know that they hold the same conversion."""
        digest = hashlib.sha256(msgspec.json.encode((self.plan, self.transforms), order="sorted"))
        for _, program in sorted(self.programs.items()):
            digest.update(serialise_program(program))
        return digest.hexdigest()

    def configs(self) -> dict[str, str]:
        """The runtime's further files, which follow from the plan."""
        return {}

    @abstractmethod
    def mismatches(self) -> Iterator[str]:
        """Each way in which the programs differ from what the plan says of them."""

    @abstractmethod
    def shard_bytes(self, parameter: Placement, shard: Shard) -> int:
        """What a server keeps for the shard, with its optimizer's state."""

    @abstractmethod
    def server_bytes(self, server: int) -> int: ...

    @abstractmethod
    def ids(self, task: int, table: str) -> list[Value]:
        """The tensors of ids by which a task looks a table up."""


def _is_startup(file: str) -> bool:
    """The role's folder does not count, since a party's has a name that the user chose."""
    return "startup" in file.rpartition("/")[2]


class PlannedSplit(NamedTuple):
    """What a planner returns."""

    split: Split
    estimate: Estimate
    # Why a parameter could not be cut.
    whole: dict[str, str]


def batch_feeds(task: Task, main: Program, ids_program: Program | None) -> dict[str, Value]:
    """The main program's feeds, with what its ids come from in place of its lookups' slots."""
    feeds = {value.name: value for value in main.feeds()}
    for lookup in task.lookups:
        slots = feeds.pop(lookup.slots)
        if ids_program is None:
            feeds.setdefault(lookup.ids, slots.like(Cell(lookup.ids)))
    if ids_program is not None:
        feeds |= {value.name: value for value in ids_program.feeds()}
    return feeds
