"""What a role of a split stores: its programs, its tensors, its table shards.

It is also the role's part of a checkpoint.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...checkpoint.hash_tables import table_pieces
from ...checkpoint.loading import Checkpoint
from ...checkpoint.pieces import Piece, Saved
from ...execution.session import Session
from ...formats.programs import parse_program, serialise_program
from ...formats.tensors import Array
from ...ir.model import Program
from ...partition.placement import Placement, Shard
from ...partition.plan import ProgramKey, SplitPlan, Task, server_role
from ...tables.hash_shard import HashShard, ShardSettings, open_hash_shards
from ...tables.shard import DenseShard, TableShard
from ...tables.table import Tensors
from ..job import Workload


@dataclass(frozen=True)
class RolePrograms:
    """As bytes, so that a role needs no access to the converted folder."""

    plan: SplitPlan
    # Those of the plan or, for a stage or party, its share of them.
    tasks: Sequence[Task]
    files: Mapping[ProgramKey, bytes]

    @classmethod
    def of(
        cls, plan: SplitPlan, programs: Mapping[ProgramKey, Program], tasks: Sequence[Task] = ()
    ) -> "RolePrograms":
        files = {key: serialise_program(program) for key, program in programs.items()}
        return cls(plan, tasks or plan.tasks, files)

    def parse(self, stem: str, task: int) -> Program:
        return parse_program(self.files[stem, task])


class RoleState:
    """One Paddle session, in which the role's program `startup` has run."""

    def __init__(
        self, programs: RolePrograms, seed: int, startup: str = "startup", device: str = "cpu"
    ) -> None:
        self._source = programs
        self._programs: dict[tuple[str, int], Program] = {}
        self.session = Session(device)
        program = programs.parse(startup, 0)
        self.stored = program.persistables()
        if program.body.ops:
            self.session.seed(seed)
            self.session.run(program)
        # By the tables' names. The hash shards are also among the shards.
        self.shards: dict[str, TableShard] = {}
        self.hash_shards: dict[str, HashShard] = {}
        # For each tensor of which it has only some rows: those, and the whole one's shape.
        self._parts: dict[str, tuple[Shard, tuple[int, ...]]] = {}

    def hold(
        self, parameters: Sequence[Placement], server: int, name: str, settings: ShardSettings
    ) -> None:
        """Makes it the holder of that server's shards. `name` tells its files from others'."""
        self.hash_shards = open_hash_shards(parameters, server, name, settings)
        for parameter in parameters:
            if not (shard := parameter.shard_on(server)):
                continue
            self._parts |= dict.fromkeys(parameter.tensors, (shard, parameter.shape))
            if parameter.sparse:
                stored = [tensor for tensor in parameter.tensors if tensor in self.stored]
                self.shards[parameter.name] = DenseShard(self.session, stored)
        self.shards |= self.hash_shards

    def program(self, stem: str, task: int = 0) -> Program:
        if (stem, task) not in self._programs:
            self._programs[stem, task] = program = self._source.parse(stem, task)
            self.session.keep_results(program)
        return self._programs[stem, task]

    def tensors(self) -> Tensors:
        return {name: self.session.get(name) for name in self.stored}

    def load(self, tensors: Mapping[str, Array]) -> None:
        """Takes those of the tensors that it stores."""
        self.session.update({name: tensors[name] for name in tensors if name in self.stored})

    def pieces(self, trainer: int | None = None) -> Iterator[Saved]:
        """Its part of a checkpoint. `trainer` is the rank of a role whose copies are its own."""
        for name in self.stored:
            if name in self._parts and trainer is None:
                shard, shape = self._parts[name]
                yield Piece(name, self.session.view(name), shape[0] if shape else None, shard.rows)
            else:
                yield Piece(name, self.session.get(name), trainer=trainer)
        for piece in table_pieces(self.hash_shards):
            yield piece._replace(trainer=trainer)

    def restore_tensors(self, checkpoint: Checkpoint, trainer: int | None = None) -> None:
        """What the checkpoint lacks stays as it is."""
        for name in (name for name in self.stored if checkpoint.has(name, trainer)):
            if name in self._parts and trainer is None:
                checkpoint.fill(name, self.session.view(name), self._parts[name][0].rows)
            else:
                own = self.session.get(name)
                checkpoint.fill(name, own, trainer=trainer)
                self.session.set(name, own)


def server_state(programs: RolePrograms, number: int, workload: Workload) -> RoleState:
    """The state with which the server of that number starts."""
    state = RoleState(programs, workload.seeds.role(number))
    state.hold(programs.plan.parameters, number, server_role(number), workload.shards)
    return state
