"""A program that is not split: one trainer in this process, which runs its own optimizer."""

from collections.abc import Iterator
from itertools import chain, islice, starmap
from pathlib import Path

from ...checkpoint.hash_tables import restore_tables, table_pieces
from ...checkpoint.loading import Checkpoint
from ...checkpoint.parameter_files import matching, with_fused
from ...checkpoint.pieces import Piece, Saved, write_pieces
from ...checkpoint.saved_rows import rows_in_arrays
from ...checkpoint.signature import StoredTensors
from ...data.batches import id_limits, needed_feeds
from ...data.position import Cursor
from ...formats.tensors import Array
from ...ir.dtypes import FP32, LOW
from ...partition.embeddings import find_tables
from ...partition.placement import Placement
from ...partition.plan import TRAINER
from ...passes.masters import master_names
from ...passes.state import constants
from ...tables.sharded import in_this_process
from ...tables.tallies import with_sources
from ..job import Batches, Inputs, Job, StartingState, Step, Workload
from ..model_files import TrainingModel
from ..roles.evaluator import batch_samples
from ..roles.screening import Screen
from ..roles.standalone import StandaloneTrainer
from .strategy import IsStopping, Summary


def describe_unsplit(trainer: StandaloneTrainer) -> Job:
    model, tables = trainer.given_model, trainer.tables
    beside = (rows_in_arrays(model.path, table, model.saved) for table in tables.placements)
    return Job(
        main=model.main,
        inputs=Inputs(
            feeds=with_sources(needed_feeds(model.main), tables.placements),
            id_limits=id_limits(model.main, tables.tensors),
        ),
        tensors=StoredTensors(
            signature=model.signature(),
            stored=trainer.stored,
            parameter_names=[*trainer.parameter_names(), *(p.name for p in tables.placements)],
            weights=_weights(model),
            constants=constants(model.main),
            hash_tables=tables.placements,
            saved_rows=list(filter(None, beside)),
            beside=model.saved.keys(),
        ),
        emulated=trainer.emulated,
    )


class OneProcessRoles:
    def __init__(
        self, trainer: StandaloneTrainer, workload: Workload, start: StartingState
    ) -> None:
        self._trainer = trainer
        resumed = self._read(start.checkpoint) if start.checkpoint else {}
        trainer.start({**start.given, **resumed}, workload.seeds.startup(), workload.shards)
        if start.checkpoint:
            restore_tables(trainer.tables.hash_shards, start.checkpoint)
        self.hash_tables = in_this_process(trainer.tables.hash_shards)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.parameters()

    def state(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.state()

    def save(self, folder: Path) -> None:
        """A parameter is read from its master weight, which is therefore left out."""
        state = self._trainer.state(without=set(self._trainer.masters.values()))
        pieces = chain[Saved](starmap(Piece, state), table_pieces(self._trainer.tables.hash_shards))
        write_pieces(folder / f"{TRAINER}.npz", pieces)

    def loss_scale(self) -> float | None:
        return self._trainer.loss_scale()

    def client(self) -> None:
        return None

    def trained_clients(self) -> tuple[()]:
        return ()

    def _read(self, checkpoint: Checkpoint) -> dict[str, Array]:
        stored, startup = self._trainer.stored, self._trainer.model.startup
        arrays = ((name, checkpoint.whole(name)) for name in stored if checkpoint.has(name))
        return matching(dict(with_fused(arrays, filter(None, [startup]))), stored, checkpoint.path)


class OneProcessStrategy:
    def __init__(
        self, trainer: StandaloneTrainer, workload: Workload, start: StartingState
    ) -> None:
        self.roles = OneProcessRoles(trainer, workload, start)
        trainer.watch(workload.score_names)
        self._trainer, self._screen = trainer, Screen(trainer.given_model.main)
        self._seeds, self._reached = workload.seeds, workload.first
        self._batches = workload.batches()

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        for batch in islice(self._batches, None if until is None else until - self._reached):
            self._reached += 1
            self._trainer.session.seed(self._seeds.step(self._reached))
            step = self._screen.skipped(batch) or self._trainer.step(batch)
            yield [step._replace(samples=batch_samples(batch))]
            if is_stopping():
                break

    def settle(self) -> None:
        """Nothing waits between two runs."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        batches = data.batches()
        yield from self._trainer.evaluate(batches)
        yield batches.cursor

    def cursors(self) -> list[Cursor]:
        return [self._batches.cursor]

    def summary(self) -> Summary:
        assumed = "no startup program made the optimizer's state, so it began at its default"
        return Summary(warnings=[assumed] if self._trainer.assumed else [])


def _weights(model: TrainingModel) -> list[Placement]:
    """The trained parameters, in the order and with the state that a split would give them."""
    owners = {master: name for name, master in master_names(model.main).items()}
    tables, weights = find_tables(model.main, model.graph)[0], {}
    for p in (p for p in model.graph.parameters if p.optimizer):
        name, shape = owners.get(p.name, p.name), p.value.shape or ()
        state = (v.name for v in p.state.values() if v.shape == shape and v.name not in owners)
        dtype = FP32 if p.value.dtype in LOW else str(p.value.dtype)
        weights[name] = Placement(name, shape, dtype, name in tables, tuple(state), ())
    return sorted(weights.values(), key=lambda weight: not weight.sparse)
