"""Steps a program that is not split, in this process."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, starmap
from pathlib import Path
from typing import TypeVar

from ...checkpoint.hash_tables import restore_tables, table_pieces
from ...checkpoint.loading import Checkpoint
from ...checkpoint.parameter_files import matching, with_fused
from ...checkpoint.pieces import Piece, Saved, write_pieces
from ...checkpoint.saved_rows import rows_in_arrays
from ...data.batches import id_limits, needed_feeds
from ...data.position import Mark
from ...formats.tensors import Array
from ...ir.dtypes import FP32, LOW
from ...partition.embeddings import find_tables
from ...partition.plan import TRAINER, Placement
from ...passes.masters import master_names
from ...passes.state import constants
from ...tables.hash_shard import HashStore
from ...tables.tallies import with_sources
from ..job import Backend, Batches, Step, Workload
from ..model_files import Model
from ..roles.evaluator import batch_samples
from ..roles.screening import Screen
from ..roles.standalone import StandaloneTrainer

_Answer = TypeVar("_Answer")


class LocalBackend(Backend):
    def __init__(self, trainer: StandaloneTrainer) -> None:
        self._trainer, main = trainer, trainer.given_model.main
        self.hash_tables = trainer.tables.placements
        self.feeds = with_sources(needed_feeds(main), self.hash_tables)
        self.id_limits = id_limits(main, trainer.tables.tensors)
        self.main, self.stored, self.emulated = main, trainer.stored, trainer.emulated
        self.weights, self.constants = _weights(trainer.given_model), constants(main)
        self._screen, model = Screen(main), trainer.model
        beside = (rows_in_arrays(model.path, table, model.saved) for table in self.hash_tables)
        self.saved_rows = list(filter(None, beside))

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        trainer = self._trainer
        resumed = self._read(checkpoint) if checkpoint else {}
        trainer.start({**given, **resumed}, workload.seeds.startup(), workload.stores)
        stores = trainer.tables.stores
        if checkpoint:
            restore_tables(stores, checkpoint)
        trainer.watch(workload.score_names)
        self.parameter_names = [*trainer.parameter_names(), *stores]
        self._seeds, self._done, self._batches = workload.seeds, workload.first, workload.batches()
        if trainer.assumed:
            self.warnings = [
                "no startup program made the optimizer's state, so it began at its default"
            ]

    def run(self, until: int | None) -> Iterator[list[Step]]:
        for batch in islice(self._batches, None if until is None else until - self._done):
            self._done += 1
            self._trainer.session.seed(self._seeds.step(self._done))
            step = self._screen.skipped(batch) or self._trainer.step(batch)
            yield [step._replace(samples=batch_samples(batch))]
            if self.is_stopping:
                break

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        yield from self._trainer.evaluate(batches := data.batches(0, 1, 0, None))
        yield batches.mark

    def marks(self) -> list[Mark]:
        return [self._batches.mark]

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.parameters()

    def state(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.state()

    def with_store(
        self, table: str, server: int, action: Callable[[HashStore], _Answer]
    ) -> _Answer:
        return action(self._trainer.tables.stores[table])

    def write_pieces(self, folder: Path) -> None:
        """A parameter is read from its master weight, which is therefore left out."""
        state = self._trainer.state(without=set(self._trainer.masters.values()))
        pieces = chain[Saved](starmap(Piece, state), table_pieces(self._trainer.tables.stores))
        write_pieces(folder / f"{TRAINER}.npz", pieces)

    def loss_scale(self) -> float | None:
        return self._trainer.loss_scale()

    def _read(self, checkpoint: Checkpoint) -> dict[str, Array]:
        arrays = {name: checkpoint.whole(name) for name in self.stored if checkpoint.has(name)}
        startups = filter(None, [self._trainer.model.startup])
        return matching(dict(with_fused(arrays.items(), startups)), self.stored, checkpoint.path)


def _weights(model: Model) -> list[Placement]:
    """The trained parameters, in the order and with the state that a split would give them."""
    owners = {master: name for name, master in master_names(model.main).items()}
    tables, weights = find_tables(model.main, model.graph)[0], {}
    for p in (p for p in model.graph.parameters if p.optimizer):
        name, shape = owners.get(p.name, p.name), p.value.shape or ()
        state = (v.name for v in p.state.values() if v.shape == shape and v.name not in owners)
        dtype = FP32 if p.value.dtype in LOW else str(p.value.dtype)
        weights[name] = Placement(name, shape, dtype, name in tables, tuple(state), ())
    return sorted(weights.values(), key=lambda weight: not weight.sparse)
