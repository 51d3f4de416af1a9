"""A client: a trainer that keeps its optimizer and its private parameters to itself."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ....checkpoint.hash_tables import restore_tables, table_pieces
from ....checkpoint.loading import Checkpoint
from ....checkpoint.pieces import Saved, write_pieces
from ....data.position import Mark
from ....partition.federated.federated_plan import FederatedPlan
from ....partition.plan import LOCAL, TRAINER
from ....tables.hash_shard import HashStore
from ....tables.stores import HashStores
from ....tables.table import Tensors
from ...hosts.host import Answer, Handle
from ...job import Batches, Step, Workload
from ...roles.client import SyncClient
from ...roles.role_state import Store
from ...roles.server import Server
from ...roles.trainer import Trainer, Usage
from .copies import LocalCopy, Personalised


class Offer(NamedTuple):
    """What a client tells the driver after a round. `samples` are those of its updates."""

    samples: int
    mark: Mark


class Client(Trainer):
    _plan: FederatedPlan
    _local: Store

    def __init__(
        self,
        plan: FederatedPlan,
        files: Mapping[str, bytes],
        workload: Workload,
        device: str,
        keeps_gradients: bool,
        rank: int,
    ) -> None:
        super().__init__(plan, files, workload, device, keeps_gradients, rank)
        self._local = Store(plan, files, TRAINER, workload.seeds.startup(), LOCAL)
        self._hashed = HashStores(plan.federation.local, 0, f"{TRAINER}-{rank}", workload.stores)
        self._private, self._averaged = plan.private_tensors(), {p.name for p in plan.averaged}
        # None between rounds.
        self._samples: int | None = None
        self._steps = 0

    def begin(self, servers: Sequence[Handle[Server]], lockstep: bool) -> None:
        self._servers = servers
        self._copy = LocalCopy(self._plan, self._local, self._hashed, servers, self._rank)
        self._client, self._remote = self._copy, self._copy.each_step

    def train(self, step: int, until: int, seconds: float) -> tuple[list[Step], bool]:
        """Goes on from the job's `step`, and answers as `run` does. It may begin a round."""
        if self._samples is None:
            self._copy.begin_round()
        self._step = step
        done, has_more = self.run(until, seconds)
        self.flush()
        self._samples = (self._samples or 0) + sum(s.samples for s in done if not s.skipped)
        self._steps += len(done)
        return done, has_more and self._step != until

    def offer(self) -> Offer:
        """Ends its round."""
        samples, self._samples = self._samples or 0, None
        if samples:
            self._copy.offer()
        return Offer(samples, self.mark())

    def begin_evaluation(self, data: Batches, own: Tensors) -> None:
        super().begin_evaluation(data, own | self.read(self._private & {*self._store.stored}))

    def _reader(self) -> SyncClient:
        return Personalised(self._plan, self._servers, self._rank, self._copy.server)

    def usage(self) -> Usage:
        own, rounds = super().usage(), self._copy.each_round
        pulled, pushed = (
            own.pulled_bytes + rounds.pulled_bytes,
            own.pushed_bytes + rounds.pushed_bytes,
        )
        return own._replace(steps=self._steps, pulled_bytes=pulled, pushed_bytes=pushed)

    def tensors(self) -> Tensors:
        """Those that may be averaged with other clients', such as batch norm's statistics."""
        return self.read(self._store.stored.keys() - self._private)

    def read(self, names: Collection[str]) -> Tensors:
        return {n: s.session.get(n) for s in self._stores() for n in s.stored if n in names}

    def state(self) -> Tensors:
        """All that it keeps from round to round, for `verify`."""
        return self.read({*self._store.stored, *self._local.stored} - self._averaged)

    def with_store(
        self, table: str, action: Callable[[HashStore], Answer], answers: bool
    ) -> Answer | None:
        answer = action(self._hashed[table])
        return answer if answers else None

    def save(self, path: Path) -> None:
        write_pieces(path, self._pieces())

    def _pieces(self) -> Iterator[Saved]:
        for piece in (p for store in self._stores() for p in store.pieces(self._rank)):
            if piece.name not in self._averaged:
                yield piece._replace(private=piece.name in self._private)
        for rows in table_pieces(self._hashed):
            yield rows._replace(trainer=self._rank, private=rows.table in self._private)

    def restore(self, checkpoint: Checkpoint) -> None:
        """What it has no rows of its own of, it takes from a job that was not federated."""
        super().restore(checkpoint)
        own = checkpoint.of_trainer(self._rank)
        for name in self._hashed:
            if name in own or name in self._private:
                restore_tables(self._hashed, own if name in own else checkpoint, [name])
        own.close()
