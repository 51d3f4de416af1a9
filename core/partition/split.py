"""A split: its plan and its programs. Each runtime adds what only it knows of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..ir.model import Cell, Program, Value
from .auto_mode import Estimate
from .placement import Shard
from .plan import TRAINER, Placement, SplitPlan


@dataclass(frozen=True)
class Split(ABC):
    plan: SplitPlan
    # By file name.
    programs: dict[str, Program]

    # The bytes that are pushed with a row, beside its id and its gradient.
    row_overhead = 0

    def program(self, role: str, stem: str, task: int = 0) -> Program:
        return self.programs[self.plan.file(role, stem, task)]

    def startup(self, role: str) -> Program:
        return self.program(role, "startup")

    def feeds(self) -> dict[str, Value]:
        return batch_feeds(self.plan, partial(self.program, TRAINER))

    def mains(self) -> list[Program]:
        return [self.program(TRAINER, "main", task) for task in range(len(self.plan.tasks))]

    def startups(self) -> list[Program]:
        return [program for name, program in self.programs.items() if "startup" in name]

    def on_trainers(self) -> dict[str, Value]:
        """The stored tensors of which each trainer has its own."""
        return self.startup(TRAINER).persistables()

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


class Outcome(NamedTuple):
    split: Split
    estimate: Estimate
    # Why a parameter could not be cut.
    whole: dict[str, str]


def batch_feeds(plan: SplitPlan, program: Callable[[str, int], Program]) -> dict[str, Value]:
    """What a batch must hold. `program` gives the trainer's programs by stem and task."""
    feeds: dict[str, Value] = {}
    for number, task in enumerate(plan.tasks):
        own = {value.name: value for value in program("main", number).feeds()}
        for lookup in task.lookups:
            slots = own.pop(lookup.slots)
            if not task.computes_ids:
                own.setdefault(lookup.ids, slots.like(Cell(lookup.ids)))
        if task.computes_ids:
            own |= {value.name: value for value in program("ids", number).feeds()}
        feeds |= own
    return feeds
