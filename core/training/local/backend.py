"""Steps a program that is not split, in this process."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from ...data.batches import id_limits, needed_feeds
from ...data.position import Mark
from ...errors import InputError
from ...formats.checkpoints import read_checkpoint
from ...formats.tensors import Array
from ...passes.state import stored_inputs
from ..backend import Backend, Step, Workload
from ..checkpoints import Checkpoint, latest_whole, write_whole
from ..parameter_files import matching
from .standalone import StandaloneTrainer


class LocalBackend(Backend):
    def __init__(self, trainer: StandaloneTrainer) -> None:
        self._trainer, main = trainer, trainer.model.main
        self.feeds, self.id_limits = needed_feeds(main), id_limits(main)
        self.main, self.stored, self.emulated = main, trainer.stored, trainer.emulated

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        trainer = self._trainer
        resumed = self._read(checkpoint.path) if checkpoint else {}
        trainer.start({**given, **resumed}, workload.seeds.startup())
        self.parameter_names = trainer.parameter_names()
        self._seeds, self._done, self._batches = workload.seeds, workload.first, workload.batches()
        if trainer.assumed:
            self.warnings = [
                "no startup program made the optimizer's state, so it began at its default"
            ]

    def run(self, until: int | None) -> Iterator[list[Step]]:
        for batch in islice(self._batches, None if until is None else until - self._done):
            self._done += 1
            self._trainer.session.seed(self._seeds.step(self._done))
            yield [self._trainer.step(batch)]

    def marks(self) -> list[Mark]:
        return [self._batches.mark]

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.parameters()

    def state(self) -> Iterator[tuple[str, Array]]:
        return self._trainer.state()

    def latest_checkpoint(self, root: Path) -> Checkpoint | None:
        return latest_whole(root)

    def write_checkpoint(self, root: Path, step: int) -> None:
        write_whole(root, step, self.state())

    def loss_scale(self) -> float | None:
        return self._trainer.loss_scale()

    def _read(self, path: Path) -> dict[str, Array]:
        arrays, model = read_checkpoint(path), self._trainer.model
        if any(value.name not in arrays for value in stored_inputs(model.main)):
            cause = f"{path} is no checkpoint of {model.path}."
            raise InputError(cause, "Name the folder that this program's training wrote.")
        return matching(arrays, self.stored, path)
