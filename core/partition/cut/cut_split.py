"""A split into stages or parties, and the check that their programs fit its plan."""

from collections.abc import Iterator
from functools import cached_property

from ...ir.model import Program, Value
from ..servers.server_split import ServerSplit
from ..split import batch_feeds
from .cut_plan import CutPlan, Part
from .joining import JoinedParts, join_parts, side_by_side


class CutSplit(ServerSplit):
    """Its parts together do what one trainer would, and `mains` has them as one program."""

    plan: CutPlan

    def mains_of_parts(self) -> list[Program]:
        return [self.program(part.name, "main") for part in self.plan.cut.parts]

    def feeds_of(self, part: Part) -> dict[str, Value]:
        """What the part reads of a batch itself."""
        received = self.plan.cut.received_by(part.name)
        ids = self.program(part.name, "ids") if part.task.computes_ids else None
        feeds = batch_feeds(part.task, self.program(part.name, "main"), ids)
        return {name: feed for name, feed in feeds.items() if name not in received}

    def mains(self) -> list[Program]:
        return [self.joined.program]

    def main_name(self, task: int) -> str:
        return "their whole"

    def ids_program(self, task: int) -> Program | None:
        parts = [part for part in self.plan.cut.parts if part.task.computes_ids]
        return side_by_side([self.program(part.name, "ids") for part in parts]) if parts else None

    def on_trainers(self) -> dict[str, Value]:
        startups = (self.startup(part.name) for part in self.plan.cut.parts)
        return {name: v for startup in startups for name, v in startup.persistables().items()}

    @cached_property
    def joined(self) -> JoinedParts:
        return join_parts(self.plan, self.mains_of_parts())

    def mismatches(self) -> Iterator[str]:
        plan = self.plan
        if problems := [problem for part in plan.cut.parts for problem in self._problems(part)]:
            yield from problems
            return
        try:
            self.mains()
        except ValueError as error:
            yield str(error)
            return
        yield from super().mismatches()

    def _problems(self, part: Part) -> Iterator[str]:
        cut, main = self.plan.cut, self.program(part.name, "main")
        file, task = self.plan.file(part.name, "main"), part.task
        sent = cut.sent_by(part.name)
        outputs = [value for _, value in main.fetches()]
        if len(outputs) != part.has_loss + len(task.pushes) + len(sent):
            yield f"{file} does not return what it pushes and sends"
        ends = dict(zip(reversed(sent), reversed(outputs), strict=False))
        feeds = {feed.name: feed for feed in main.feeds()}
        ends |= {name: feeds[name] for name in cut.received_by(part.name) if name in feeds}
        for c in cut.crossings:
            value = ends.get(c.name)
            found = value and (value.dtype, value.shape or ())
            if part.name in (c.source, c.target) and found != (c.dtype, c.shape):
                yield f"{file} has no {c.name} of {c.dtype}{list(c.shape)}"
        own = self.program(part.name, "startup").persistables()
        read = {value.name for value in main.inputs if value.cell.persistable}
        if read - {*own, self.plan.loss_scale} != task.pulls.keys():
            yield f"{file} does not read what it pulls and creates"
        if not {lookup.slots for lookup in task.lookups} <= feeds.keys():
            yield f"{file} lacks a lookup"
        elif part is not cut.parts[0] and not self.plan.has_parties and self.feeds_of(part):
            yield f"{file} reads a feed that it is not sent"
        if task.computes_ids != (bool(task.lookups) and self.plan.tasks[0].computes_ids):
            yield f"{file} does not find its ids as the task does"
