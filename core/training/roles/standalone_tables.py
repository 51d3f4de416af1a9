"""Hash tables beside a program that runs its own optimizer, with no server between."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ...data.batches import Batch
from ...execution.session import Session
from ...ir.edit import feeds_as_inputs
from ...ir.model import Program
from ...ir.slicing import remove_makers
from ...partition.embeddings import LOOKUP_GRADIENTS, Embedding
from ...partition.plan import TRAINER, Placement
from ...partition.servers.trainer_program import read_slots
from ...passes.counters import spare_counters
from ...passes.rates import last_values
from ...tables.hash_shard import HashShard, ShardSettings, open_hash_shards
from ...tables.lookups import Lookups, Needs
from ...tables.shard import Loan
from ...tables.table import Tensors, tables_of


class StandaloneTables:
    """Rewrites both programs in place: for a step, each hash table is just the batch's rows."""

    def __init__(self, main: Program, startup: Program | None, tables: Sequence[Placement]) -> None:
        self.placements = tables
        # The tensors that are lent to the program, and are not its own.
        self.tensors = {name for table in tables for name in (table.name, *table.state)}
        self.shards: dict[str, HashShard] = {}
        self.lookups = _look_up_slots(main, tables) if tables else None
        if tables and startup:
            made = last_values(startup)
            others = (value for name, value in made.items() if name not in self.tensors)
            remove_makers(startup, (made[name] for name in self.tensors if name in made), others)

    def start(self, settings: ShardSettings) -> None:
        self.shards = open_hash_shards(self.placements, 0, TRAINER, settings)

    def needs(self, session: Session, batch: Batch) -> Needs:
        return self.lookups.needs(session, batch) if self.lookups else Needs({}, batch, {}, {})

    @contextmanager
    def training(self, session: Session, batch: Batch) -> Iterator[tuple[Batch, Tensors]]:
        """The feeds for one step, and the keys of the rows, which are kept once it has run."""
        needs, keys = self.needs(session, batch), {}
        with ExitStack() as loans:
            for name, own in needs.ids.items():
                shard = self.shards[name]
                loan = Loan(own, needs.tallies[name], shard.hashing.is_by_row)
                keys[name] = own if loan.is_by_row else np.append(own, shard.others(own))
                loans.enter_context(shard.lend(session, loan))
            yield needs.feeds, keys

    def evaluating(self, session: Session, batch: Batch) -> Batch:
        """The feeds for a forward pass, which changes nothing."""
        needs = self.needs(session, batch)
        for name, keys in needs.ids.items():
            session.set(name, self.shards[name].pull(keys, trains=False))
        return needs.feeds


def _look_up_slots(main: Program, tables: Sequence[Placement]) -> Lookups:
    feeds_as_inputs(main)
    found = {table.name: _embedding(main, table.name) for table in tables}
    spare_counters(main, {name: table.lookups for name, table in found.items()})
    lookups = read_slots(main, found)
    return Lookups(tables_of(tables), main, lookups.entries, lookups.program, joined={})


def _embedding(program: Program, name: str) -> Embedding:
    value = program.persistables()[name]
    own = [op for op in program.body.ops if op.input("weight") is value]
    lookups = [op for op in own if op.kind == "embedding"]
    return Embedding(value, lookups, [op for op in own if op.kind in LOOKUP_GRADIENTS], None)
