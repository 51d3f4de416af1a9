"""The one training loop: from the first batch to the saved parameters, through lost roles."""

import math
import time
from collections.abc import Iterator
from contextlib import closing

from ..analysis.scoring import chosen_scorings
from ..data.batches import open_data
from ..progress import Advance, Progress
from ..report.units import counted
from .backend import Backend, LostError, Step, Workload
from .checkpoint_folder import write_checkpoint
from .evaluation import EvalData
from .monitor import Monitor
from .options import TrainOptions
from .parameter_files import read_init, write_save
from .result import Details, TrainResult
from .resuming import Start, first_start, restart


class History:
    """Each trainer's losses since the step `first`, and the steps whose update was skipped."""

    def __init__(self, first: int, trainers: int) -> None:
        self.first = self.reached = first
        self.losses: list[list[float]] = [[] for _ in range(trainers)]
        self.skipped: list[int] = []

    def add(self, update: list[Step]) -> int:
        """Returns the number of its step."""
        for step in update:
            self.losses[step.rank].append(step.loss)
        number = self.first + len(self.losses[update[0].rank])
        self.reached = max(self.reached, number)
        if any(step.skipped for step in update):
            self.skipped.append(number)
        return number

    def go_back(self, step: int) -> None:
        self.reached = step
        self.losses = [own[: step - self.first] for own in self.losses]
        self.skipped = [number for number in self.skipped if number <= step]

    def mean_loss(self, step: int) -> float:
        losses = [own[step - self.first] for own in self.losses if step - self.first < len(own)]
        return sum(losses) / len(losses)


class Driver:
    """Every file is checked on construction, before any role starts."""

    def __init__(self, backend: Backend, options: TrainOptions, progress: Progress) -> None:
        self._backend, self._options, self._progress = backend, options, progress
        data = open_data(
            options.data,
            backend.feeds,
            options.batch_size,
            backend.id_limits,
            options,
            backend.main,
        )
        chosen_scorings(backend.main, options.score_names)
        evaluates = options.eval_data and backend.saves
        self._eval_data = EvalData(backend, options) if evaluates else None
        self._given = read_init(options.init, backend.stored) if options.init else {}
        self._fresh = Start(0, data, self._given)
        self._start = self._first_start = start = first_start(backend, options, self._fresh)
        left = start.data.steps(None, len(backend.trainers) + backend.trainers_elsewhere)
        self._last = (
            start.step + left if options.steps is None and left is not None else options.steps
        )
        self._history = History(start.step, len(backend.trainers))
        self._seconds, self._bad_lines = 0.0, 0
        self._restarts: list[str] = []
        self._monitor = Monitor(options.log, options.resume, len(backend.trainers))

    def run(self) -> TrainResult:
        with closing(self._monitor):
            return self._with_restarts()

    def _with_restarts(self) -> TrainResult:
        while True:
            try:
                return self._attempt()
            except LostError as lost:
                if len(self._restarts) == self._options.max_restarts:
                    raise
                self._restarts.append(lost.cause)
                self._start = restart(self._backend, self._options, self._fresh)
                self._monitor.note(self._start.step, "restart", lost.cause)
            finally:
                self._backend.stop()

    def _attempt(self) -> TrainResult:
        backend, options, history = self._backend, self._options, self._history
        start, data, checkpoint = self._start.step, self._start.data, self._start.checkpoint
        workload = Workload(
            data, backend.seeding(options.seed), start, self._last, options.score_names
        )
        with self._progress.task("Starting"):
            backend.start(workload, self._start.given, checkpoint)
        if checkpoint:
            checkpoint.close()
        history.go_back(start)
        total = None if self._last is None else max(self._last - start, 0)
        with self._progress.task("Training", total) as advance:
            for stop in self._stops(start):
                self._train(stop, advance)
                self._bad_lines = data.bad_lines(marks := backend.marks())
                is_end = history.reached != stop or (self._last is not None and stop >= self._last)
                keeps = is_end or not history.reached % options.checkpoint_every
                if is_end or (keeps and options.checkpoint):
                    backend.settle()
                if keeps and options.checkpoint:
                    write_checkpoint(
                        options.checkpoint,
                        history.reached,
                        data.position(marks),
                        backend.write_pieces,
                        backend.constants,
                    )
                if is_end:
                    break
                if options.eval_every and not history.reached % options.eval_every:
                    self._evaluate(advance)
        # A fault in the held-out data must not cost the weights, so they are saved first.
        if options.save and backend.saves:
            write_save(options.save, backend.parameters())
        if self._eval_data:
            with self._progress.task("Evaluating") as advance:
                self._evaluate(advance)
        backend.finish()
        return self._result()

    def _stops(self, start: int) -> Iterator[int | None]:
        """The steps at which all trainers wait for a checkpoint or an evaluation, and the last."""
        options, stop = self._options, start
        periods = [options.checkpoint_every] if options.checkpoint else []
        periods += [options.eval_every] if options.eval_every else []
        while periods:
            stop = min(stop - stop % every + every for every in periods)
            if self._last is not None and stop >= self._last:
                break
            yield stop
        yield None if self._last is None else max(self._last, start)

    def _train(self, stop: int | None, advance: Advance) -> None:
        history, monitor, began = self._history, self._monitor, time.perf_counter()
        monitor.resume(history.reached)
        try:
            for update in self._backend.run(stop):
                shown, scale = history.reached, update[0].scale
                status = monitor.add(history.add(update), update, self._backend.lockstep)
                if history.reached > shown:
                    scaling = f"  scale {scale:g}  skipped {len(history.skipped)}" if scale else ""
                    advance(status=status + scaling)
        finally:
            self._seconds += time.perf_counter() - began
            monitor.pause()

    def _evaluate(self, advance: Advance) -> None:
        step, data = self._history.reached, self._eval_data
        # The data may end just after an evaluation. Only trainers that were not in step have more.
        if data and not (self._backend.lockstep and data.has(step)):
            self._monitor.evaluated(data.evaluate(step, advance))

    def _result(self) -> TrainResult:
        backend, history = self._backend, self._history
        losses = [history.mean_loss(step) for step in range(history.first, history.reached)]
        counts = [len(own) for own in history.losses]
        ran_out = [
            f"{name} ran out of batches after {steps:,} steps, and the others went on"
            for name, steps in zip(backend.trainers, counts, strict=True)
            if steps < len(losses)
        ]
        evaluated = self._eval_data
        notes = [*self._first_start.notes, *ran_out, *(evaluated.notes() if evaluated else ())]
        details = Details(trainer_steps=counts, restarts=len(self._restarts))
        return TrainResult(
            losses=losses,
            first_step=history.first,
            loss_scale=backend.loss_scale(),
            skipped_steps=len(history.skipped),
            bad_lines=self._bad_lines,
            evals=evaluated.results if evaluated else [],
            samples=self._monitor.samples,
            emulated=backend.emulated,
            seconds=self._seconds,
            notes=[*notes, *backend.notes],
            warnings=[*self._warnings(losses, len(losses) if backend.lockstep else sum(counts))],
            details=backend.details() | details,
        )

    def _warnings(self, losses: list[float], updates: int) -> Iterator[str]:
        options = self._options
        yield from (f"{cause} The job went back to its last checkpoint" for cause in self._restarts)
        yield from (*self._fresh.data.warnings, *self._first_start.warnings)
        if options.resume and not losses and options.steps != 0:
            yield _nothing_left(options.steps, self._history.first)
        if self._bad_lines:
            yield f"skipped {counted(self._bad_lines, 'bad line')}"
        lacking = [name for name in self._backend.parameter_names if name not in self._given]
        if options.init and lacking:
            yield f"{options.init.name} lacks {len(lacking)} parameters, such as {lacking[0]}"
        if losses and len(self._history.skipped) == updates:
            yield "every step overflowed and was skipped; try a lower --init-loss-scaling"
        if losses and not math.isfinite(losses[-1]):
            yield "the loss is not finite; check the data and the learning rate"
        if options.steps and not options.resume and len(losses) < options.steps:
            yield f"the data ended after {len(losses):,} of {options.steps:,} steps"
        yield from self._eval_data.warnings() if self._eval_data else ()
        yield from (*self._monitor.warnings(), *self._backend.warnings)


def _nothing_left(steps: int | None, first: int) -> str:
    if steps is not None and steps <= first:
        return f"no step was run: --steps is where to stop, and the checkpoint is at step {first:,}"
    return "no step was run: the checkpoint has used this data up; raise --epochs or --steps"
