"""The one training loop: from the first batch to the saved parameters, through lost roles."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import msgspec

from ..analysis.scoring import ScoreNames, chosen_scorings
from ..checkpoint.job_state import JobState, Reached
from ..checkpoint.records import HeldOut, RunSummary
from ..checkpoint.resuming import Start
from ..errors import InputError
from ..execution.stopping import stop_request
from ..options.combinations import TRAIN, check_combinations
from ..options.train import TrainOptions
from ..progress import Advance, Progress
from ..report.units import counted
from ..tables.hash_shard import ShardSettings
from .hosts.host import LostError
from .job import Job, StartingState, Workload
from .metrics.evaluation import EvalData
from .metrics.history import History
from .metrics.monitor import Monitor
from .result import Details, TrainResult
from .strategies.strategy import Strategy, Summary
from .upkeep import Upkeep

# How long a job that is asked to stop waits for its step, beyond the length of the last one.
_PATIENCE_SECONDS = 20

# Starts a job's roles, and ends them on leaving. It is called again after a role is lost.
Running = Callable[[Workload, StartingState], AbstractContextManager[Strategy]]


class _CutShortError(Exception):
    """The job was asked to stop during an evaluation."""


class Driver:
    """Every file is checked on construction, before any role starts."""

    def __init__(
        self, job: Job, running: Running, options: TrainOptions, progress: Progress
    ) -> None:
        self._job, self._running, self._options, self._progress = job, running, options, progress
        tensors = job.tensors
        with progress.task("Checking the data"):
            data = job.open_data(options.data, options.batch_size, options.reading)
        self._score_names = ScoreNames(options.evaluation.score, options.evaluation.label)
        chosen_scorings(job.main, self._score_names)
        evaluates = options.evaluation.eval_data and job.saves
        self._eval_data = EvalData(job, options, self._score_names) if evaluates else None
        if not tensors.hash_tables:
            check_combinations(TRAIN, options, kinds=["no hash tables"])
        self._tables = Upkeep(tensors.hash_tables, options.tables)
        self._state = JobState(tensors, options.state, data, len(job.trainers), options.growth_seed)
        self._data_warnings, self._data_notes = data.warnings, data.notes
        self._start = self._first_start = start = self._state.start()
        self._last = options.steps
        _check_steps(options.steps, start)
        self._tables.check(start.rows)
        self._history = History(start.step, len(job.trainers), job.lockstep)
        rounds = job.round_steps or 1
        self._period = math.ceil(options.state.checkpoint_every / rounds) * rounds
        self._seconds, self._bad_lines = 0.0, 0
        self._restarts: list[str] = []
        self._failures: tuple[str, ...] = ()
        self._monitor = Monitor(options.evaluation.log, options.state.resumes, len(job.trainers))

    def run(self) -> TrainResult:
        # Only a job that has a checkpoint to write is worth waiting for.
        handling = stop_request.on_sigterm() if self._options.state.checkpoint else nullcontext()
        with closing(self._monitor), handling:
            return self._with_restarts()

    def _with_restarts(self) -> TrainResult:
        while True:
            try:
                return self._attempt()
            except KeyboardInterrupt:
                if not stop_request.is_made:
                    raise
                return self._steps_done(Summary())
            except LostError as lost:
                if stop_request.is_made:
                    return self._steps_done(Summary())
                if len(self._restarts) == self._options.ray.max_restarts:
                    raise
                self._restarts.append(lost.cause)
                self._start = self._state.start()
                self._monitor.note(self._start.step, "restart", lost.cause)
            finally:
                stop_request.patience = math.inf

    def _attempt(self) -> TrainResult:
        options, start = self._options, self._start
        workload = Workload(
            start.data,
            self._job.seeding(options.seed),
            start.step,
            self._last,
            options.device,
            self._score_names,
            shards=ShardSettings(options.seed, options.tables.table_dir),
        )
        stop_request.patience = 0
        with ExitStack() as stack:
            with self._progress.task("Starting"):
                state = StartingState(start.given, start.checkpoint)
                strategy = stack.enter_context(self._running(workload, state))
                self._state.load_tables(strategy.roles, start)
                self._tables.begin(strategy.roles.hash_tables)
            self._history.go_back(start.step)
            self._train_to_the_end(strategy)
            if not stop_request.is_made:
                if self._job.saves:
                    self._save_and_evaluate(strategy)
                stop_request.patience = 0
            return self._result(strategy)

    def _train_to_the_end(self, strategy: Strategy) -> None:
        options, history = self._options, self._history
        start, data = self._start.step, self._start.data
        total = None if self._last is None else max(self._last - start, 0)
        # In rounds, a trainer may sit steps out, so its data does not tell their number.
        if total is None and not self._job.round_steps:
            total = data.steps_left(len(self._job.trainers) + self._job.trainers_elsewhere)
        with self._progress.task("Training", total) as advance:
            for stop in self._stops(start):
                self._train(strategy, stop, advance)
                is_end = history.reached != stop or (self._last is not None and stop >= self._last)
                is_end |= stop_request.is_made
                keeps = options.state.checkpoint and (is_end or not history.reached % self._period)
                stop_request.patience = math.inf
                if is_end or keeps:
                    strategy.settle()
                self._bad_lines = data.bad_lines(cursors := strategy.cursors())
                finishes = is_end and not stop_request.is_made and self._end_run()
                if keeps:
                    reached = Reached(history.reached, data.position(cursors), self._run_summary())
                    self._state.write_checkpoint(strategy.roles, reached, finishes)
                if is_end:
                    break
                if (
                    options.evaluation.eval_every
                    and not history.reached % options.evaluation.eval_every
                ):
                    self._evaluate(strategy, advance)

    def _end_run(self) -> bool:
        """Returns whether this run ends a day of the hash tables: not if it resumes one that has
        ended, nor if it only looks at a checkpoint with --steps 0."""
        options = self._options
        only_looks = options.state.resumes and options.steps == 0
        finishes = not (only_looks or self._state.has_ended_before(self._history.reached))
        if finishes:
            self._tables.end_day()
        self._state.note_save()
        return finishes

    def _save_and_evaluate(self, strategy: Strategy) -> None:
        """A fault in the held-out data must not cost the weights, so they are saved first, unless
        they must pass --min-auc."""
        step, least = self._history.reached, self._options.state.min_auc
        save = partial(self._state.save_files, strategy.roles, step, self._tables.ages)
        if least is None:
            save()
        if not self._eval_data:
            return
        with self._progress.task("Evaluating") as advance:
            is_whole = self._evaluate(strategy, advance, is_changed=self._tables.ages)
        if not is_whole:
            return
        found = self._eval_data.results[-1]
        auc, metrics = found["auc"], msgspec.convert(found, HeldOut)
        passed = least is None or (auc is not None and auc >= least)
        self._state.record_verdict(metrics, passed)
        if not passed:
            shown = "--eval-data gives no AUC" if auc is None else f"the held-out AUC is {auc:.4f}"
            causes = (f"{shown}, and --min-auc is {least:g}", self._state.fallback())
            self._failures = ("; ".join(filter(None, causes)),)
        elif least is not None:
            stop_request.patience = math.inf
            save()

    def _run_summary(self) -> RunSummary:
        return RunSummary(
            data=self._options.data,
            first_step=self._history.first,
            samples=self._monitor.samples,
            loss=self._history.mean_loss(),
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        )

    def _stops(self, start: int) -> Iterator[int | None]:
        """The steps at which all trainers wait for a checkpoint or an evaluation, and the last."""
        options, stop = self._options, start
        periods = [self._period] if options.state.checkpoint else []
        periods += [options.evaluation.eval_every] if options.evaluation.eval_every else []
        while periods:
            stop = min(stop - stop % every + every for every in periods)
            if self._last is not None and stop >= self._last:
                break
            yield stop
        yield None if self._last is None else max(self._last, start)

    def _train(self, strategy: Strategy, stop: int | None, advance: Advance) -> None:
        job, history, monitor = self._job, self._history, self._monitor
        monitor.resume(history.reached)
        began = before = time.perf_counter()
        self._wait_for_steps_of(0)
        try:
            for update in strategy.run(stop, lambda: stop_request.is_made):
                shown, scale = history.reached, update[0].scale
                status = monitor.add(history.add(update), update, job.lockstep)
                if history.reached > shown:
                    scaling = f"  scale {scale:g}  skipped {len(history.skipped)}" if scale else ""
                    advance(status=status + scaling)
                self._wait_for_steps_of((now := time.perf_counter()) - before)
                before = now
        finally:
            self._seconds += time.perf_counter() - began
            monitor.pause()

    def _wait_for_steps_of(self, seconds: float) -> None:
        stop_request.patience = _PATIENCE_SECONDS + seconds if self._options.state.checkpoint else 0

    def _evaluate(self, strategy: Strategy, advance: Advance, is_changed: bool = False) -> bool:
        """Returns whether it came to its end. Eviction may have changed the last step's model."""

        def unless_stopping(amount: int = 1, /, status: str = "") -> None:
            if stop_request.is_made:
                raise _CutShortError
            advance(amount, status=status)

        step, data = self._history.reached, self._eval_data
        self._wait_for_steps_of(0)
        # The data may end just after an evaluation. Only trainers that were not in step have more.
        if data and not (self._job.lockstep and data.has(step) and not is_changed):
            try:
                self._monitor.evaluated(data.evaluate(strategy, step, unless_stopping))
            except _CutShortError:
                return False
        return True

    def _result(self, strategy: Strategy) -> TrainResult:
        summary = strategy.summary()
        done = self._steps_done(summary)
        details = summary.details | done.details
        if self._job.tensors.hash_tables:
            details["tables"] = self._tables.counts()
        return replace(done, loss_scale=strategy.roles.loss_scale(), details=details)

    def _steps_done(self, summary: Summary) -> TrainResult:
        """The result, as far as no role must be asked for it."""
        job, history, evaluated = self._job, self._history, self._eval_data
        losses, counts = history.mean_losses(), history.counts()
        ran_out = [
            f"{name} ran out of batches after {steps:,} steps, and the others went on"
            for name, steps in zip(job.trainers, counts, strict=True)
            if steps < len(losses) and not (stop_request.is_made or job.round_steps)
        ]
        notes = [
            *self._data_notes,
            *self._state.init.notes,
            *self._first_start.notes,
            *ran_out,
            *(evaluated.notes() if evaluated else ()),
        ]
        return TrainResult(
            losses=losses,
            first_step=history.first,
            stopped=stop_request.is_made,
            skipped_steps=len(history.skipped),
            bad_lines=self._bad_lines,
            evals=evaluated.results if evaluated else [],
            samples=self._monitor.samples,
            emulated=job.emulated,
            seconds=self._seconds,
            notes=list(dict.fromkeys([*notes, *summary.notes])),
            warnings=[*self._warnings(len(losses), summary)],
            failures=self._failures,
            details=Details(trainer_steps=counts, restarts=len(self._restarts)),
        )

    def _warnings(self, steps: int, summary: Summary) -> Iterator[str]:
        options, has_ended = self._options, not stop_request.is_made
        yield from (f"{cause} The job went back to its last checkpoint" for cause in self._restarts)
        yield from (*self._data_warnings, *self._first_start.warnings)
        if has_ended and options.state.resumes and not steps and options.steps != 0:
            yield _nothing_left(options.steps, self._history.first)
        if self._bad_lines:
            yield f"skipped {counted(self._bad_lines, 'bad line')}"
        yield from (*self._state.init.warnings, *self._tables.warnings())
        given = self._state.init.names()
        lacking = [name for name in self._job.tensors.parameter_names if name not in given]
        if options.state.init and lacking and not options.state.grow:
            name = Path(options.state.init[0]).name
            yield f"{name} lacks {len(lacking)} parameters, such as {lacking[0]}"
        yield from self._history.warnings()
        if has_ended and options.steps and not options.state.resumes and steps < options.steps:
            yield f"the data ended after {steps:,} of {options.steps:,} steps"
        yield from self._eval_data.warnings() if self._eval_data else ()
        yield from (*self._monitor.warnings(), *summary.warnings)


def _check_steps(steps: int | None, start: Start) -> None:
    """A daily job that gave the same --steps each day would never train again."""
    # The data has notes only where the checkpoint has not read all of it.
    if steps and (steps < start.step or (steps == start.step and start.data.notes)):
        raise InputError(
            f"--steps {steps} is the step to stop at, and the checkpoint is at step "
            f"{start.step:,}, so nothing would be trained.",
            "Raise --steps, or leave it out to train to the data's end. --steps 0 only evaluates "
            "or saves, and --resume-from goes back to an earlier step.",
        )


def _nothing_left(steps: int | None, first: int) -> str:
    if steps is not None and steps <= first:
        return f"no step was run: --steps is where to stop, and the checkpoint is at step {first:,}"
    return "no step was run: the checkpoint has used this data up; raise --epochs or --steps"
