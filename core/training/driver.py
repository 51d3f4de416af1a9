"""The one training loop: from the first batch to the saved parameters, through lost roles."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import msgspec

from ..analysis.scoring import ScoreNames, chosen_scorings
from ..checkpoint.job_state import JobState, Reached
from ..checkpoint.records import HeldOut, RunSummary
from ..checkpoint.resuming import Start
from ..data.sources import BatchSource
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
from .result import Details, Evaluation, TrainResult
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
        watching = options.evaluation
        self._score_names = ScoreNames(watching.score, watching.label, watching.group)
        chosen_scorings(job.main, self._score_names)
        with progress.task("Checking the data"):
            data = _training_data(job, options) if options.data else None
            self._eval_data = None
            if watching.eval_data and (job.saves or not data):
                self._eval_data = EvalData(job, options, self._score_names)
        if data is None:
            # A job that only evaluates makes no step, and so reads none of this.
            assert self._eval_data
            data = self._eval_data.data
        if not tensors.hash_tables:
            check_combinations(TRAIN, options, kinds=["no hash tables"])
        self._tables = Upkeep(tensors.hash_tables, options.tables)
        self._state = JobState(
            tensors, options.state, data, len(job.trainers), options.growth_seed, job.peers
        )
        self._data_warnings = data.warnings if options.data else []
        self._data_notes = data.notes
        self._start = self._first_start = start = self._state.start()
        self._last = options.steps
        _check_steps(options.steps, start)
        self._tables.check(start.rows)
        self._history = History(start.step, len(job.trainers), job.lockstep, job.has_loss)
        rounds = job.round_steps or 1
        self._period = math.ceil(options.state.checkpoint_every / rounds) * rounds
        self._seconds, self._bad_lines = 0.0, 0
        self._restarts: list[str] = []
        self._failures: tuple[str, ...] = ()
        self._monitor = Monitor(watching, start.step, options.state.resumes, len(job.trainers))
        self._is_out_of_patience = False

    def run(self) -> TrainResult:
        with closing(self._monitor), ExitStack() as stack:
            # Only a job that has a checkpoint to write is worth waiting for.
            if self._options.state.checkpoint:
                stack.enter_context(stop_request.on_sigterm())
            if self._options.evaluation.patience:
                stack.enter_context(self._state.keeping_best(self._options.data))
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
        start, history = self._start, self._history
        with self._started(start, self._last) as strategy:
            history.go_back(start.step)
            if self._eval_data:
                self._eval_data.go_back(start.step)
            self._train_to_the_end(strategy)
            best = self._state.best
            if not best or best.step == history.reached or stop_request.is_made:
                self._finish(strategy, start.data, history.reached)
                return self._result(strategy, strategy.summary())
            summary = strategy.summary()
        start = self._state.best_start()
        with self._started(start, start.step) as strategy:
            self._finish(strategy, start.data, start.step)
            return self._result(strategy, summary)

    @contextmanager
    def _started(self, start: Start, last: int | None) -> Iterator[Strategy]:
        options = self._options
        workload = Workload(
            start.data,
            self._job.seeding(options.seed),
            start.step,
            last,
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
            yield strategy

    def _train_to_the_end(self, strategy: Strategy) -> None:
        """With the checkpoints and the evaluations on the way, but not those of the end."""
        options, history, start = self._options, self._history, self._start
        total = None if self._last is None else max(self._last - start.step, 0)
        # In rounds, a trainer may sit steps out, so its data does not tell their number.
        if total is None and not self._job.round_steps:
            total = start.data.steps_left(len(self._job.trainers) + self._job.trainers_elsewhere)
        eval_every, self._is_out_of_patience = options.evaluation.eval_every, False
        with self._progress.task("Training", total) as advance:
            for stop in self._stops(start.step):
                self._train(strategy, stop, advance)
                stop_request.patience = math.inf
                step = history.reached
                self._bad_lines = start.data.bad_lines(strategy.cursors())
                is_end = step != stop or (self._last is not None and step >= self._last)
                if stop_request.is_made:
                    return
                if options.state.checkpoint and step % self._period == 0 and not is_end:
                    strategy.settle()
                    reached = self._reached(strategy, start.data, step)
                    self._state.write_checkpoint(strategy.roles, reached, finishes=False)
                is_due = bool(eval_every and step % eval_every == 0)
                if options.evaluation.patience and (is_due or is_end):
                    self._watch_for_gain(strategy, advance, is_end)
                elif is_due and not is_end:
                    self._evaluate(strategy, step, advance)
                if is_end or self._is_out_of_patience:
                    return

    def _watch_for_gain(self, strategy: Strategy, advance: Advance, is_end: bool) -> None:
        """Keeps the state if it is the best so far, and notes when --patience has run out."""
        step, best, watching = self._history.reached, self._state.best, self._options.evaluation
        strategy.settle()
        if not (found := self._evaluate(strategy, step, advance)):
            return
        metrics = msgspec.convert(found, HeldOut)
        if not (best and best.run and best.run.eval) or metrics.merit > best.run.eval.merit:
            stop_request.patience = math.inf
            reached = self._reached(strategy, self._start.data, step, metrics)
            self._state.keep_as_best(strategy.roles, reached)
        elif watching.patience and watching.eval_every and not is_end:
            self._is_out_of_patience = step - best.step >= watching.patience * watching.eval_every

    def _finish(self, strategy: Strategy, data: BatchSource, step: int) -> None:
        """Ends the run on the roles' state, which is that after `step`."""
        stop_request.patience = math.inf
        strategy.settle()
        finishes = not stop_request.is_made and self._end_day(step)
        if step == self._history.reached:
            self._bad_lines = data.bad_lines(strategy.cursors())
        if self._options.state.checkpoint:
            reached = self._reached(strategy, data, step)
            if finishes and step < self._history.reached:
                reached = reached._replace(position=reached.position.released())
            self._state.write_checkpoint(strategy.roles, reached, finishes)
        if not stop_request.is_made:
            if self._job.saves:
                self._save_and_evaluate(strategy, step)
            stop_request.patience = 0

    def _end_day(self, step: int) -> bool:
        """Returns whether this run ends a day of the hash tables.

        It does not if it resumes one that has ended, or only looks at a checkpoint with --steps 0.
        """
        options = self._options
        only_looks = options.state.resumes and options.steps == 0
        finishes = not (only_looks or self._state.has_ended_before(step))
        if finishes:
            self._tables.end_day()
        self._state.note_save()
        return finishes

    def _save_and_evaluate(self, strategy: Strategy, step: int) -> None:
        """Saves first, so that bad held-out data costs no weights, unless --min-auc must pass."""
        least = self._options.state.min_auc
        save = partial(self._state.save_files, strategy.roles, step, self._tables.ages)
        if least is None:
            save()
        if not self._eval_data:
            return
        with self._progress.task("Evaluating") as advance:
            # Another party may have evicted keys, too.
            is_changed = self._tables.ages or self._job.peers is not None
            found = self._evaluate(strategy, step, advance, is_changed)
        if not (found and self._job.has_loss):
            return
        auc = found["auc"]
        passed = least is None or (auc is not None and auc >= least)
        self._state.record_verdict(msgspec.convert(found, HeldOut), passed)
        if not passed:
            shown = "--eval-data gives no AUC" if auc is None else f"the held-out AUC is {auc:.4f}"
            causes = (f"{shown}, and --min-auc is {least:g}", self._state.fallback())
            self._failures = ("; ".join(filter(None, causes)),)
        elif least is not None:
            stop_request.patience = math.inf
            save()

    def _reached(
        self, strategy: Strategy, data: BatchSource, step: int, metrics: HeldOut | None = None
    ) -> Reached:
        summary = RunSummary(
            data=self._options.data,
            first_step=self._history.first,
            samples=self._monitor.samples,
            loss=self._history.mean_loss(),
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            eval=metrics,
        )
        return Reached(step, data.position(strategy.cursors()), summary)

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

    def _evaluate(
        self, strategy: Strategy, step: int, advance: Advance, is_changed: bool = False
    ) -> Evaluation | None:
        """None if the job was asked to stop. Eviction may have changed the last step's model."""

        def unless_stopping(amount: int = 1, /, status: str = "") -> None:
            if stop_request.is_made:
                raise _CutShortError
            advance(amount, status=status)

        if not (data := self._eval_data):
            return None
        self._wait_for_steps_of(0)
        # The data may end just after an evaluation. Only trainers that were not in step have more.
        if is_changed or not (self._job.lockstep and data.has(step)):
            try:
                self._monitor.evaluated(data.evaluate(strategy, step, unless_stopping))
            except _CutShortError:
                return None
        return data.latest

    def _result(self, strategy: Strategy, summary: Summary) -> TrainResult:
        done = self._steps_done(summary)
        details = summary.details | done.details
        if self._job.tensors.hash_tables:
            details["tables"] = self._tables.counts()
        if (best := self._state.best) and not done.stopped:
            details["best_step"], details["stopped_early"] = best.step, self._is_out_of_patience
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
            losses=losses if job.has_loss else [],
            steps=len(losses),
            first_step=history.first,
            stopped=stop_request.is_made,
            skipped_steps=len(history.skipped),
            bad_lines=self._bad_lines,
            eval=evaluated.latest if evaluated and job.has_loss else None,
            evals=evaluated.results if evaluated and job.has_loss else [],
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
        is_cut_short = options.steps and steps < options.steps and not self._is_out_of_patience
        if has_ended and is_cut_short and not options.state.resumes:
            yield f"the data ended after {steps:,} of {options.steps:,} steps"
        yield from self._eval_data.warnings() if self._eval_data else ()
        yield from (*self._monitor.warnings(), *summary.warnings)


def _training_data(job: Job, options: TrainOptions) -> BatchSource:
    """--slots describes the training files too, so a --group that it names is read from them."""
    group, slots = options.evaluation.group, options.reading.slots
    is_listed = any(group == entry.rpartition("=")[2] for entry in slots)
    return job.open_data(
        options.data, options.batch_size, options.reading, group if is_listed else None
    )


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
