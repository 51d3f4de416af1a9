"""Tables beside a program that runs its own optimizer, with no server between.

For a step, each is just the batch's rows. A hash table has no other way. A plain table gains speed
by it: its lookups become one, and its optimizer works on rows that lie side by side.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ...analysis.graph import analyse
from ...data.batches import Batch
from ...execution.session import Session
from ...ir.build import BACKWARD, Builder
from ...ir.dataflow import readers
from ...ir.edit import feeds_as_inputs, rewire
from ...ir.model import Program, Value
from ...ir.slicing import remove_makers
from ...partition.elementwise import updates_by_row
from ...partition.embeddings import LOOKUP_GRADIENTS, Embedding, find_tables
from ...partition.placement import Placement, hashings_of
from ...partition.plan import TRAINER, rows_feed
from ...partition.servers.trainer_program import densify, read_slots
from ...passes.counters import spare_counters
from ...passes.lazy_adam import selected_rows
from ...passes.lookup_fusion import fuse_lookups
from ...passes.rates import last_values
from ...tables.hash_shard import HashShard, ShardSettings, open_hash_shards
from ...tables.lookups import Lookups, Needs
from ...tables.shard import DenseShard, Loan, TableShard, rows_lent
from ...tables.table import Tensors, tables_of
from ..model_files import TrainingModel

# The optimizers for which a plain table is cut down to the batch's rows.
_COMPACTING = ("sgd", "adagrad", "adam")


class StandaloneTables:
    """Rewrites both programs in place. The lookups of the `compact` tables are fused."""

    def __init__(
        self,
        main: Program,
        startup: Program | None,
        hash_tables: Sequence[Placement],
        compact: Sequence[Placement] = (),
    ) -> None:
        self.placements = hash_tables
        # The tensors that are lent to the program, and are not its own.
        self.tensors = {name for table in hash_tables for name in table.tensors}
        self._tables = tables_of([*compact, *hash_tables])
        self._compact = {table.name: table for table in compact}
        # The tables whose update works through every row, so that all of them are lent.
        self._lent_whole = {n for n, own in hashings_of(hash_tables).items() if not own.is_by_row}
        self.hash_shards: dict[str, HashShard] = {}
        self._shards: dict[str, TableShard] = {}
        self.lookups = self._look_up_slots(main) if self._tables else None
        if hash_tables and startup:
            made = last_values(startup)
            others = (value for name, value in made.items() if name not in self.tensors)
            remove_makers(startup, (made[name] for name in self.tensors if name in made), others)

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def start(self, session: Session, settings: ShardSettings) -> None:
        self.hash_shards = open_hash_shards(self.placements, 0, TRAINER, settings)
        dense = {name: DenseShard(session, table.tensors) for name, table in self._compact.items()}
        self._shards = {**dense, **self.hash_shards}

    def needs(self, session: Session, batch: Batch) -> Needs:
        if self.lookups is None:
            return Needs({}, batch, {}, {})
        needs = self.lookups.needs(session, batch)
        for name, ids in needs.ids.items():
            self._tables[name].checked(ids)
        return needs

    @contextmanager
    def training(self, session: Session, batch: Batch) -> Iterator[tuple[Batch, Tensors]]:
        """The feeds for one step, and the keys of the hash tables' rows in their order."""
        needs, keys = self.needs(session, batch), {}
        with ExitStack() as loans:
            for name, ids in needs.ids.items():
                loan = Loan(ids, needs.tallies.get(name), name not in self._lent_whole)
                if name in self.hash_shards:
                    keys[name] = rows_lent(self.hash_shards[name], loan)
                loans.enter_context(self._shards[name].lend(session, loan))
                if name in self._compact:
                    used = np.delete(np.arange(len(ids)), needs.unused[name])
                    needs.feeds[rows_feed(name)] = used
            yield needs.feeds, keys

    def evaluating(self, session: Session, batch: Batch) -> Batch:
        """The feeds for a forward pass in another session, which changes nothing."""
        needs = self.needs(session, batch)
        for name, ids in needs.ids.items():
            session.set(name, self._shards[name].pull(ids, trains=False))
        return needs.feeds

    def _look_up_slots(self, main: Program) -> Lookups:
        feeds_as_inputs(main)
        graph = analyse(main) if self._compact else None
        gradients = {p.name: p.gradient for p in graph.parameters if p.gradient} if graph else {}
        found = {name: _embedding(main, name) for name in self._tables}
        spare_counters(main, {table.name: found[table.name].lookups for table in self.placements})
        lookups = read_slots(main, found)
        for name in self._compact:
            _sum_densely(main, found[name].value, gradients[name])
        fused = {lookup.slots for lookup in lookups.entries if lookup.table in self._compact}
        joined = fuse_lookups(main, fused) if fused else {}
        return Lookups(self._tables, main, lookups.entries, lookups.program, joined)


def compactable(model: TrainingModel, hash_tables: Sequence[Placement]) -> list[Placement]:
    """The tables that only their lookups read, and whose optimizer spares all other rows."""
    tables = find_tables(model.main, model.graph)[0]
    read_by = readers(model.main)
    hashed, found = {table.name: table for table in hash_tables}, []
    for parameter in model.graph.parameters:
        op, table = parameter.optimizer, tables.get(parameter.name)
        if not (op and table and table.gradient and table.gradient.form == "rows"):
            continue
        applied = op.inputs["grad"][parameter.position]
        if not (op.kind in _COMPACTING and applied.form == "rows" and updates_by_row(op, applied)):
            continue
        state = [value for value in parameter.state.values() if value.shape == table.value.shape]
        others = {reader for value in (table.value, *state) for reader in read_by[value]}
        others -= {op, *table.lookups, *table.gradient_ops}
        # The rows of a lookup that has no gradient must not be given one of zeros.
        trained = sum(maker.kind in LOOKUP_GRADIENTS for maker in table.gradient_ops)
        if trained == len(table.lookups) and op in model.main.body.ops and not others:
            shape, names = table.value.shape or (), tuple(value.name for value in state)
            plain = Placement(parameter.name, shape, str(table.value.dtype), True, names, ())
            found.append(hashed.get(parameter.name, plain))
    return found


def _sum_densely(main: Program, table: Value, gradient: Value) -> None:
    """Sums the lookups' gradients in a matrix of the batch's rows, several times as fast as
    Paddle merges sparse ones. The update gets the rows that the batch holds, in sparse form."""
    densify(table.name, gradient)
    builder = Builder(main, BACKWARD)
    # A clip may store its sparse result under the gradient's name.
    gradient.cell, gradient.source = builder.cell("ampify.dense_gradient"), None
    rows = builder.input(rows_feed(table.name), "int64", (-1,))
    with builder.into([]) as added:
        values = builder.value("ampify.gathered", str(table.dtype), (-1, *(table.shape or ())[1:]))
        builder.call("gather", values, x=gradient, index=rows, axis=0)
        sparse = selected_rows(builder, table, rows, values)
    rewire(main.body.ops, {gradient: sparse})
    main.body.insert_after({gradient.producer: added})


def _embedding(program: Program, name: str) -> Embedding:
    value = program.persistables()[name]
    own = [op for op in program.body.ops if op.input("weight") is value]
    lookups = [op for op in own if op.kind == "embedding"]
    return Embedding(value, lookups, [op for op in own if op.kind in LOOKUP_GRADIENTS], None)
