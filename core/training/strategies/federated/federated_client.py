"""A federation's roles: a client that keeps its optimizer to itself, and a server that averages."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....checkpoint.hash_tables import restore_tables
from ....checkpoint.loading import Checkpoint
from ....checkpoint.pieces import Piece, Saved, write_pieces
from ....data.position import Cursor, Reading
from ....formats.tensors import Array
from ....ir.dtypes import FP32
from ....partition.federated.federated_plan import REMOTE, FederatedPlan
from ....partition.placement import arrays_of, hash_tables_of
from ....partition.plan import LOCAL, TRAINER
from ....tables.hash_shard import HashShard
from ....tables.replica import Replica
from ....tables.table import Tensors, tables_of
from ...hosts.host import Answer
from ...job import Batches, Step
from ...roles.client import AsyncClient, ServerClient, Traffic
from ...roles.pushes import Push
from ...roles.role_state import RoleState
from ...roles.server import Server
from ...roles.trainer import Reader, Trainer, TurnResult, WorkerSetup
from ...roles.updater import Updater


class AveragingServer(Server):
    """Updates the remote tables at each push, and the other parameters after each round."""

    def __init__(self, plan: FederatedPlan, state: RoleState) -> None:
        super().__init__(plan, state, REMOTE)
        self._merger = Updater(plan, state)

    def average(self, samples: Mapping[int, int]) -> None:
        """Adds the mean of those clients' waiting pushes, weighted by their samples."""
        total, pushes = sum(samples.values()), []
        for rank, count in samples.items():
            # An update divides each push by its scale and by their number.
            push, factor = self._pushes[rank], total / (count * len(samples))
            pushes.append(push._replace(scale=push.scale * factor))
        self._merger.apply(pushes, {})
        self._pushes.clear()


class RoundEnd(NamedTuple):
    """What a client reports after a round. `samples` are those of its updates."""

    samples: int
    cursor: Cursor


class FederatedClient(Trainer):
    def __init__(self, plan: FederatedPlan, setup: WorkerSetup) -> None:
        self._local, traffic = setup.local_state(), Traffic()
        self._local.hold(plan.federation.local, 0, f"{TRAINER}-{setup.rank}", setup.workload.shards)
        self._model = LocalModel(plan, setup, self._local, traffic)
        super().__init__(setup, self._model, traffic, self._local)
        self._private, self._averaged = plan.private_tensors(), {p.name for p in plan.averaged}
        # None between rounds.
        self._samples: int | None = None

    def train(self, step: int, until: int, seconds: float) -> TurnResult[Step]:
        """Goes on from the job's `step`, and begins a round if it is in none."""
        if self._samples is None:
            self._model.begin_round()
        self._step = step
        turn = self.run(until, seconds)
        self.flush()
        self._samples = (self._samples or 0) + sum(s.samples for s in turn.reports if not s.skipped)
        return TurnResult(turn.reports, turn.has_more and self._step != until)

    def train_on(self, batches: Reading, step: int, until: int) -> TurnResult[Step]:
        """A whole round on other batches than its next ones. Its cursor stays where it is."""
        own, self._batches = self._batches, batches
        try:
            return self.train(step, until, math.inf)
        finally:
            self._batches = own

    def end_round(self) -> RoundEnd:
        samples, self._samples = self._samples or 0, None
        if samples:
            self._model.push_movement()
        return RoundEnd(samples, self.cursor())

    def take_movement(self) -> Tensors:
        """Ends the round without a push. Returns how far each averaged array has moved."""
        self._samples = None
        return self._model.take_movement()

    def read(self, names: Collection[str]) -> Tensors:
        return {
            n: state.session.get(n) for state in self._states for n in state.stored if n in names
        }

    def statistics(self) -> Tensors:
        """The tensors that may be averaged with other clients', such as batch norm's."""
        return self.read(self._state.stored.keys() - self._private)

    def kept_tensors(self) -> Tensors:
        """All that it keeps from round to round."""
        return self.read({*self._state.stored, *self._local.stored} - self._averaged)

    def with_shard(
        self, table: str, action: Callable[[HashShard], Answer], answers: bool
    ) -> Answer | None:
        answer = action(self._local.hash_shards[table])
        return answer if answers else None

    def begin_evaluation(self, data: Batches, own: Tensors) -> None:
        super().begin_evaluation(data, own | self.read(self._private & self._state.stored.keys()))

    def save(self, path: Path) -> None:
        write_pieces(path, self._pieces())

    def restore(self, checkpoint: Checkpoint) -> None:
        """What it has no copy of its own of, it takes from a job that was not federated."""
        super().restore(checkpoint)
        own = checkpoint.of_trainer(self._rank)
        for name, shard in self._local.hash_shards.items():
            if name in own or name in self._private:
                restore_tables({name: shard}, own if name in own else checkpoint)
        own.close()

    def _pieces(self) -> Iterator[Saved]:
        """An averaged array is the servers' to save. A hash table has the optimizer's state too."""
        for piece in (piece for state in self._states for piece in state.pieces(self._rank)):
            name = piece.name if isinstance(piece, Piece) else piece.table
            if not (isinstance(piece, Piece) and name in self._averaged):
                yield piece._replace(private=name in self._private)

    def _held_out_reader(self) -> Reader:
        """The servers' model, with this client's private parameters in it."""
        shared = super()._held_out_reader()

        def read(dtypes: Mapping[str, str], ids: Mapping[str, Array]) -> Tensors:
            own = self._model.read(_among(dtypes, self._private), ids, trains=False)
            others = dtypes.keys() - self._private
            return shared(_among(dtypes, others), _among(ids, others)) | own

        return read


class LocalModel:
    """A `ParameterClient` with a whole copy of all parameters but the remote tables.

    The copy is renewed from the servers for each round. Its optimizer's state never is.
    """

    def __init__(
        self, plan: FederatedPlan, setup: WorkerSetup, local: RoleState, traffic: Traffic
    ) -> None:
        self._plan, self._local, self._updater = plan, local, Updater(plan, local, LOCAL)
        self._copied = {copy.name for copy in plan.federation.local}
        self._remote = {table.name for table in plan.remote}
        self._trained = {name for task in plan.tasks for name in task.pushes}
        self._averaged = [p for p in plan.averaged if any(p.name in t.pulls for t in plan.tasks)]
        self._tables = tables_of(plan.federation.local)
        self._step_client = AsyncClient(plan, setup.servers, setup.rank, traffic)
        self._round_client = ServerClient(plan, setup.servers, setup.rank, traffic)
        # The averaged parameters as they were fetched. Of a hash table, only the rows in use are.
        self._bases: Tensors = {}
        self._replicas: dict[str, Replica] = {}
        self._has_frozen_parameters = False

    def begin_round(self) -> None:
        for name, table in tables_of(hash_tables_of(self._averaged)).items():
            self._replicas[name], shard = Replica(table), self._local.hash_shards[name]
            # An update of all the rows goes on moving those of earlier rounds.
            if not shard.hashing.is_by_row:
                self._renew(name, shard.keys())
        wanted = arrays_of(self._averaged)
        if self._has_frozen_parameters:
            wanted = [parameter for parameter in wanted if parameter.name in self._trained]
        ids = {p.name: np.arange(p.shape[0], dtype=np.int64) for p in wanted if p.sparse}
        fetched = self._round_client.fetch({p.name: p.dtype for p in wanted}, ids)
        self._local.session.update(fetched)
        self._bases, self._has_frozen_parameters = _among(fetched, self._trained), True

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, scale = self._plan.tasks[task].pulls, self._plan.loss_scale
        for name in ids.keys() & self._replicas.keys():
            self._renew(name, self._replicas[name].missing(ids[name]))
        remote = self._step_client.fetch(_among(pulls, self._remote), _among(ids, self._remote))
        own = _among(pulls, self._copied) | ({scale: FP32} if scale else {})
        return self.read(own, ids) | remote

    def read(
        self, dtypes: Mapping[str, str], ids: Mapping[str, Array], trains: bool = True
    ) -> Tensors:
        rows = {name: self._tables[name].checked(ids[name]) for name in ids if name in dtypes}
        return self._updater.pull(dtypes, rows, trains)

    def push(self, push: Push) -> None:
        for name in push.tallies.keys() & self._replicas.keys():
            self._replicas[name].write_rows(push.ids[name], {}, push.tallies[name])
        own = push.only(self._copied)
        norms = self._updater.measure([own])
        if self._remote:
            counters = {n: self._local.session.get(n) for n in self._plan.federation.counters}
            remote = push.only(self._remote)._replace(counters=counters)
            norms = self._step_client.push_part(remote, norms)
        self._updater.apply([own], norms)

    def flush(self) -> None:
        self._step_client.flush()

    def push_movement(self) -> None:
        """Leaves on the servers how far the round has moved each averaged parameter."""
        push = Push({}, {}, tallies={})
        for name, replica in self._replicas.items():
            keys = replica.ids()
            replica.write_rows(keys, {name: self._local.hash_shards[name].pull(keys)}, None)
            push.add_changes(name, replica.take_changes(), name in self._trained)
        for name, moved in self.take_movement().items():
            if name in self._tables:
                push.ids[name] = np.flatnonzero(moved.any(axis=1))
                moved = moved[push.ids[name]]
            push.gradients[name] = moved
        self.flush()
        self._round_client.push(push)
        self._replicas = {}

    def take_movement(self) -> Tensors:
        """Of the averaged parameters but the hash tables, since the round began."""
        bases, self._bases, session = self._bases, {}, self._local.session
        return {name: np.asarray(session.view(name) - base) for name, base in bases.items()}

    def _renew(self, name: str, keys: Array) -> None:
        """Takes those rows of a hash table from the servers."""
        if len(keys):
            shard = self._local.hash_shards[name]
            rows = self._round_client.fetch({name: shard.table.dtype}, {name: keys})
            shard.load(keys, shard.read_rows(keys) | rows)
            self._replicas[name].add(keys, rows)


def _among(entries: Mapping[str, Answer], names: Collection[str]) -> dict[str, Answer]:
    return {name: entry for name, entry in entries.items() if name in names}
