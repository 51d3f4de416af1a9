"""A role's programs and stored tensors, and its part of a checkpoint."""

from collections.abc import Iterator, Mapping
from copy import copy

from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import Piece
from ...execution.session import Session
from ...formats.programs import parse_program
from ...formats.tensors import Array
from ...ir.model import Program
from ...partition.plan import SplitPlan, server_role


class Store:
    """Programs come as bytes, so that a role needs no access to the converted folder."""

    def __init__(
        self,
        plan: SplitPlan,
        files: Mapping[str, bytes],
        role: str,
        seed: int,
        prefix: str = "",
        device: str = "cpu",
    ) -> None:
        self._plan, self._files, self._role, self._prefix = plan, files, role, prefix
        self._programs: dict[tuple[str, int], Program] = {}
        self._shards = {
            name: (shard, parameter.shape)
            for parameter in plan.parameters
            for shard in parameter.shards
            if server_role(shard.server) == role
            for name in (parameter.name, *parameter.state)
        }
        self.session = Session(device)
        startup = self.program("startup")
        self.stored = startup.persistables()
        if startup.body.ops:
            self.session.seed(seed)
            self.session.run(startup)

    def program(self, stem: str, task: int = 0) -> Program:
        if (stem, task) not in self._programs:
            file = self._plan.file(self._role, self._prefix + stem, task)
            self._programs[stem, task] = program = parse_program(self._files[file])
            if stem != "startup":
                self.session.keep_results(program)
        return self._programs[stem, task]

    def under(self, prefix: str) -> "Store":
        """The same tensors, with the role's programs that have this prefix."""
        other = copy(self)
        other._prefix, other._programs = prefix, {}
        return other

    def tensors(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.session.get(name)) for name in self.stored)

    def pieces(self, trainer: int | None = None) -> Iterator[Piece]:
        """Its part of a checkpoint. `trainer` is the rank of a role that has copies of its own."""
        for name in self.stored:
            if name in self._shards:
                shard, shape = self._shards[name]
                yield Piece(name, self.session.view(name), shape[0] if shape else None, shard.rows)
            else:
                yield Piece(name, self.session.get(name), trainer=trainer)

    def restore(self, checkpoint: Checkpoint, trainer: int | None = None) -> None:
        """What the checkpoint lacks stays as it is."""
        for name in (name for name in self.stored if checkpoint.has(name, trainer)):
            if name in self._shards:
                checkpoint.fill(name, self.session.view(name), self._shards[name][0].rows)
            else:
                checkpoint.fill(name, own := self.session.get(name), trainer=trainer)
                self.session.set(name, own)
