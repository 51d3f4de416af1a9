"""One party's own folder: its programs, and a plan that says nothing of another's model."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from msgspec import Struct, structs

from ...ir.dataflow import upstream
from ...ir.dtypes import ITEM_SIZE
from ...ir.edit import Copier
from ...ir.model import Program, Value
from ...options.convert import MOST_MICRO_BATCHES, PARTY_NAME
from ..cut.cut_plan import Crossing, CutPlan, Part
from ..cut.cut_split import CutSplit
from ..cut.joining import JoinedParts
from ..plan import LOCAL, Role, Task, check_parameters
from ..servers.server_split import server_problems
from ..split import Split

PREFIX = "party-"
_NO_TASK = Task({}, {}, (), False, (), ())


class Membership(Struct, frozen=True):
    # As its folder is called.
    name: str
    # All the parties. The first has the label, and is at one end of every crossing.
    parties: tuple[str, ...]
    # A digest of the whole conversion, which all of its parties have.
    conversion: str
    # The crossings that need not have one row for each sample, such as sequences.
    ragged: tuple[str, ...]
    # The norms of gradients to which several parties add.
    shared_norms: tuple[str, ...]

    def __post_init__(self) -> None:
        names = self.parties
        is_named = all(re.fullmatch(PREFIX + PARTY_NAME.pattern, name) for name in names)
        if not (is_named and self.name in names and 2 <= len(set(names)) == len(names)):
            raise ValueError("it must list two or more parties, each once, and be one of them")

    @property
    def number(self) -> int:
        return self.parties.index(self.name)


class PartyPlan(CutPlan, frozen=True, kw_only=True):
    """The party is its one server. Of the other parts it has the names, and what crosses to or
    from this one."""

    party: Membership

    @property
    def number(self) -> int:
        return self.party.number

    @property
    def part(self) -> Part:
        return self.cut.parts[self.number]

    @property
    def roles(self) -> list[Role]:
        return [Role(self.party.name, "party", 1)]

    def file(self, role: str, stem: str, task: int = 0) -> str:
        return super().file(role, stem, task).removeprefix(f"{role}/")

    def server_file(self, server: int, stem: str, task: int = 0) -> str:
        return self.file(self.party.name, LOCAL + stem, task)

    def checked(self) -> "PartyPlan":
        cut, own = self.cut, self.party.name
        names = tuple(part.name for part in cut.parts)
        if names != self.party.parties:
            raise ValueError("its parts are not its parties")
        is_alone = (self.servers, self.trainers, self.mode, self.cache) == (1, 1, "sync", None)
        if not (is_alone and self.has_parties and self.tasks == (self.part.task,)):
            raise ValueError("a party is one process, with one task")
        if {part.workers for part in cut.parts} != {1} or self.part.has_loss != (not self.number):
            raise ValueError("each party has one worker, and the first has the loss")
        if not 1 <= cut.micro_batches <= MOST_MICRO_BATCHES:
            raise ValueError(f"it must have from 1 to {MOST_MICRO_BATCHES} micro-batches")
        for c in cut.crossings:
            ends = {c.source, c.target}.intersection(names)
            if len(ends) < 2 or not ends >= {own, names[0]} or c.dtype not in ITEM_SIZE:
                raise ValueError(f"{c.name} does not cross to or from the party with the label")
        if self.parameters or self.part.task.pulls:
            check_parameters(self.parameters, 1, self.tasks)
        return self


class PartySplit(CutSplit):
    """To the rest of ampify, the model is this party's part of it."""

    plan: PartyPlan

    def mains_of_parts(self) -> list[Program]:
        return [self.program(self.plan.party.name, "main")]

    def mains(self) -> list[Program]:
        return self.mains_of_parts()

    def main_name(self, task: int) -> str:
        return self.plan.file(self.plan.party.name, "main")

    def ids_program(self, task: int) -> Program | None:
        part = self.plan.part
        return self.program(part.name, "ids") if part.task.computes_ids else None

    def feeds(self) -> dict[str, Value]:
        return self.feeds_of(self.plan.part)

    def on_trainers(self) -> dict[str, Value]:
        return self.startup(self.plan.party.name).persistables()

    @cached_property
    def joined(self) -> JoinedParts:
        """For finding scores and labels: a copy in which what is received counts as learned."""
        copier = Copier()
        main = copier.program(self.mains()[0])
        for feed in self._received(main):
            feed.cell.persistable = True
        return JoinedParts(main, [copier])

    @contextmanager
    def as_learned(self, main: Program) -> Iterator[None]:
        """Meanwhile what `main` receives counts as learned, as in `joined`.

        Scores are found by the weights behind them, and the label's owner may have none of its own.
        """
        received = self._received(main)
        for feed in received:
            feed.cell.persistable = True
        yield
        for feed in received:
            feed.cell.persistable = False

    def _received(self, main: Program) -> list[Value]:
        names = self.plan.cut.received_by(self.plan.party.name)
        return [feed for feed in main.feeds() if feed.name in names]

    def activations(self, main: Program) -> dict[str, Value]:
        """What the party sends forward, by the crossings' names, in a copy of its program."""
        cut, own = self.plan.cut, self.plan.party.name
        sent = zip(reversed(cut.sent_by(own)), reversed(main.fetches()), strict=False)
        values = {name: value for name, (_, value) in sent}
        forward = (c for c in cut.crossings if c.source == own and not c.is_gradient)
        return {c.name: values[c.name] for c in forward}

    def mismatches(self) -> Iterator[str]:
        yield from self._problems(self.plan.part)
        yield from server_problems(self, 0, self.received(0))


def party_plans(split: Split) -> list[PartyPlan]:
    """The plan for each party's own folder. A split without parties has none."""
    if not (isinstance(split, CutSplit) and split.plan.has_parties):
        return []
    digest = split.digest()
    norms = [_norms_of(split, number) for number in range(split.plan.servers)]
    users = Counter(name for own in norms for name in own)
    shared = tuple(sorted(name for name, count in users.items() if count > 1))
    parties = tuple(part.name for part in split.plan.cut.parts)
    ragged, plans = _ragged(split), []
    for number, part in enumerate(split.plan.cut.parts):
        names = (c.name for c in _crossings_of(split.plan, part) if c.name in ragged)
        party = Membership(part.name, parties, digest, tuple(names), shared)
        plans.append(_own_plan(split, number, party, norms[number]))
    return plans


def _own_plan(split: CutSplit, number: int, party: Membership, norms: list[str]) -> PartyPlan:
    whole = split.plan
    own = whole.cut.parts[number]
    task = structs.replace(own.task, norms=tuple(norms))
    feeds = {feed.name for feed in split.program(own.name, "main").feeds()}
    cut = structs.replace(
        whole.cut,
        parts=tuple(
            structs.replace(part, task=task if part is own else _NO_TASK)
            for part in whole.cut.parts
        ),
        # A tensor's original name tells of the layer that made it.
        crossings=tuple(structs.replace(c, tensor=c.name) for c in _crossings_of(whole, own)),
        feeds=tuple(name for name in whole.cut.feeds if name in feeds),
    )
    parameters = tuple(
        structs.replace(p, shards=(structs.replace(shard, server=0),))
        for p in whole.parameters
        if (shard := p.shard_on(number))
    )
    alone = structs.replace(
        whole, runtime="tls", servers=1, parameters=parameters, tasks=(task,), cut=cut
    )
    return PartyPlan(**structs.asdict(alone), party=party)


def _crossings_of(plan: CutPlan, part: Part) -> list[Crossing]:
    return [c for c in plan.cut.crossings if part.name in (c.source, c.target)]


def _norms_of(split: CutSplit, number: int) -> list[str]:
    """Those that the party adds to, or clips by."""
    norms = split.plan.tasks[0].norms
    if not norms:
        return []
    used = {name for name, _ in split.server_program(number, "norms").fetches()}
    used.update(feed.name for feed in split.server_program(number, "main").feeds())
    return [name for name in norms if name in used]


def _ragged(split: CutSplit) -> set[str]:
    """If one tensor that a party sends may have other rows than samples, so may any of its own."""
    cut, names = split.plan.cut, set[str]()
    for part, main in list(zip(cut.parts, split.mains_of_parts(), strict=True))[1:]:
        sent = [value for _, value in main.fetches()[len(part.task.pushes) :]]
        if any(feed.lod_level for feed in main.feeds()) or _regroups_rows(sent):
            names.update(c.name for c in _crossings_of(split.plan, part))
    return names


def _regroups_rows(values: list[Value]) -> bool:
    def row_size(value: Value | None) -> int | None:
        return math.prod(value.shape[1:]) if value and value.shape else None

    return any(
        op.kind in ("gather", "gather_nd", "masked_select", "transpose")
        or (op.kind in ("flatten", "reshape") and row_size(op.input("x")) != row_size(out))
        for op in upstream(values)
        for out in op.results()[:1]
    )
