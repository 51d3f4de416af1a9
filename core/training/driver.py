"""The one training loop: from the first batch to the saved parameters, through lost roles."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial

import msgspec

from ..analysis.scoring import ScoreNames, chosen_scorings
from ..checkpoint.job_state import JobState, Reached
from ..checkpoint.records import HeldOutMetrics, RunSummary
from ..checkpoint.resuming import Start
from ..data.sources import BatchSource
from ..execution.stopping import stop_request
from ..options.combinations import check_combinations
from ..options.combinations.train import TRAIN
from ..options.train import TrainOptions
from ..progress import Advance, Progress
from ..tables.hash_shard import ShardSettings
from .hosts.host import LostError
from .job import DataRequest, Job, StartingState, Workload
from .metrics.evaluation import EvalData
from .metrics.history import History
from .metrics.monitor import Monitor
from .result import Evaluation, TrainResult
from .run_report import RunReport
from .stops import EarlyStopping, Stops
from .strategies.strategy import Strategy, Summary
from .table_maintenance import TableMaintenance

# How long a job that is asked to stop waits for its step, beyond the length of the last one.
_GRACE_SECONDS = 20

# Starts a job's roles, and ends them on leaving. It is called again after a role is lost.
StartRoles = Callable[[Workload, StartingState], AbstractContextManager[Strategy]]


class _CutShortError(Exception):
    """The job was asked to stop during an evaluation."""


class Driver:
    """Hands each part of a job its options. Every file is checked before any role starts."""

    def __init__(
        self, job: Job, start_roles: StartRoles, options: TrainOptions, progress: Progress
    ) -> None:
        self._job, self._start_roles = job, start_roles
        self._options, self._progress = options, progress
        evaluation, trainers = options.evaluation, len(job.trainers)
        self._score_names = ScoreNames(evaluation.score, evaluation.label, evaluation.group)
        chosen_scorings(job.main, self._score_names)
        with progress.task("Checking the data"):
            data, self._eval_data = _open_data(job, options, self._score_names)
        if not job.tensors.hash_tables:
            check_combinations(TRAIN, options, kinds=["no hash tables"])
        self._tables = TableMaintenance(job.tensors.hash_tables, options.tables)
        self._state = JobState(
            job.tensors, options.state, data, trainers, options.growth_seed, job.peers
        )
        start = self._state.start()
        if job.joins_at:
            start = replace(start, step=job.joins_at())
        self._start = start

        self._stops = Stops.of(options.steps, options.state, evaluation, job.round_steps or 1)
        self._stops.check(start)
        self._tables.check(start.rows)
        self._early_stopping = None
        if evaluation.patience and self._stops.eval_every:
            self._early_stopping = EarlyStopping(evaluation.patience * self._stops.eval_every)
        # Set once training is over, if the run has yet to go back to its best state.
        self._trained: Summary | None = None

        self._history = History(start.step, trainers, job.lockstep, job.has_loss)
        self._monitor = Monitor(evaluation, start.step, options.state.resumes, trainers)
        data_warnings = data.warnings if options.data else []
        self._report = RunReport(
            job=job,
            last=options.steps,
            state_options=options.state,
            history=self._history,
            monitor=self._monitor,
            eval_data=self._eval_data,
            opening_notes=[*data.notes, *self._state.init.notes, *start.notes],
            opening_warnings=[*data_warnings, *start.warnings, *self._tables.warnings()],
        )

    def run(self) -> TrainResult:
        with closing(self._monitor), ExitStack() as stack:
            # Only a job that has a checkpoint to write is worth waiting for.
            if self._options.state.checkpoint:
                stack.enter_context(stop_request.on_sigterm())
            if self._early_stopping:
                stack.enter_context(self._state.keeping_best(self._options.data))
            return self._with_restarts()

    def _with_restarts(self) -> TrainResult:
        while True:
            try:
                return self._attempt()
            except (KeyboardInterrupt, LostError) as error:
                if stop_request.is_made:
                    return self._report.result(Summary(), stopped=True)
                restarts, most = self._report.restarts, self._options.ray.max_restarts
                if not isinstance(error, LostError) or len(restarts) == most:
                    raise
                restarts.append(error.cause)
                self._start = self._state.start()
                self._monitor.note(self._start.step, "restart", error.cause)
            finally:
                stop_request.grace_seconds = math.inf

    def _attempt(self) -> TrainResult:
        if self._trained is None:
            start, history = self._start, self._history
            with self._started(start, self._stops.last) as strategy:
                history.go_back(start.step)
                if self._eval_data:
                    self._eval_data.go_back(start.step)
                self._train_to_the_end(strategy)
                best = self._state.best
                if not best or best.step == history.reached or stop_request.is_made:
                    self._finish(strategy, start.data, history.reached)
                    return self._result(strategy, strategy.summary())
                self._trained = strategy.summary()
        # An earlier state was better, so the roles start once more, from that one.
        start = self._state.best_start()
        with self._started(start, start.step) as strategy:
            self._finish(strategy, start.data, start.step)
            return self._result(strategy, self._trained)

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
        stop_request.grace_seconds = 0
        with ExitStack() as stack:
            with self._progress.task("Starting"):
                state = StartingState(start.given, start.checkpoint)
                strategy = stack.enter_context(self._start_roles(workload, state))
                self._state.load_tables(strategy.roles, start)
                self._tables.begin(strategy.roles.hash_tables)
            yield strategy

    def _train_to_the_end(self, strategy: Strategy) -> None:
        """With the checkpoints and the evaluations on the way, but not those of the end."""
        stops, data, report = self._stops, self._start.data, self._report
        report.stopped_early = False
        with self._progress.task("Training", self._steps_left()) as advance:
            for stop in stops.after(self._start.step):
                self._train(strategy, stop, advance)
                stop_request.grace_seconds = math.inf
                report.bad_lines = data.bad_lines(strategy.cursors())
                if stop_request.is_made:
                    return
                step = self._history.reached
                is_end = step != stop or stops.is_last(step)
                if stops.has_checkpoint(step) and not is_end:
                    strategy.settle()
                    reached = self._reached(strategy, data, step)
                    self._state.write_checkpoint(strategy.roles, reached, finishes=False)
                if self._early_stopping and (stops.has_evaluation(step) or is_end):
                    has_run_out = self._keep_if_best(self._early_stopping, strategy, advance)
                    report.stopped_early = has_run_out and not is_end
                elif stops.has_evaluation(step) and not is_end:
                    self._evaluate(strategy, step, advance)
                if is_end or report.stopped_early:
                    return

    def _steps_left(self) -> int | None:
        job, start = self._job, self._start
        if self._stops.last is not None:
            return max(self._stops.last - start.step, 0)
        # In rounds, a trainer may sit steps out, so its data does not tell their number.
        if job.round_steps:
            return None
        return start.data.steps_left(len(job.trainers) + job.trainers_elsewhere)

    def _train(self, strategy: Strategy, stop: int | None, advance: Advance) -> None:
        history, monitor = self._history, self._monitor
        monitor.resume(history.reached)
        began = before = time.perf_counter()
        self._allow_for_step_of(0)
        try:
            for update in strategy.run(stop, lambda: stop_request.is_made):
                if not update:
                    history.sit_out()
                    monitor.sit_out(history.reached)
                    advance()
                    continue
                shown, scale = history.reached, update[0].scale
                status = monitor.add(history.add(update), update, self._job.lockstep)
                if history.reached > shown:
                    scaling = f"  scale {scale:g}  skipped {len(history.skipped)}" if scale else ""
                    advance(status=status + scaling)
                now = time.perf_counter()
                self._allow_for_step_of(now - before)
                before = now
        finally:
            self._report.seconds += time.perf_counter() - began
            monitor.pause()

    def _allow_for_step_of(self, seconds: float) -> None:
        """A job that is asked to stop finishes its step only if it has a checkpoint to write."""
        has_checkpoint = self._options.state.checkpoint is not None
        stop_request.grace_seconds = _GRACE_SECONDS + seconds if has_checkpoint else 0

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
        self._allow_for_step_of(0)
        # The data may end just after an evaluation. Only trainers that were not in step have more.
        if is_changed or not (self._job.lockstep and data.has(step)):
            try:
                self._monitor.evaluated(data.evaluate(strategy, step, unless_stopping))
            except _CutShortError:
                return None
        return data.latest

    def _keep_if_best(self, rule: EarlyStopping, strategy: Strategy, advance: Advance) -> bool:
        """Evaluates the state. Returns whether the job has gone too long without a gain."""
        step, best = self._history.reached, self._state.best
        strategy.settle()
        if not (found := self._evaluate(strategy, step, advance)):
            return False
        metrics = msgspec.convert(found, HeldOutMetrics)
        if not rule.is_gain(metrics, best):
            return best is not None and rule.has_run_out(step, best)
        stop_request.grace_seconds = math.inf
        reached = self._reached(strategy, self._start.data, step, metrics)
        self._state.keep_as_best(strategy.roles, reached)
        return False

    def _finish(self, strategy: Strategy, data: BatchSource, step: int) -> None:
        """Ends the run on the roles' state, which is that after `step`."""
        stop_request.grace_seconds = math.inf
        strategy.settle()
        finishes = not stop_request.is_made and self._end_day(step)
        if step == self._history.reached:
            self._report.bad_lines = data.bad_lines(strategy.cursors())
        if self._options.state.checkpoint:
            reached = self._reached(strategy, data, step)
            others_ended = self._job.ends_with_others and step != self._options.steps
            if finishes and (step < self._history.reached or others_ended):
                reached = reached._replace(position=reached.position.released())
            self._state.write_checkpoint(strategy.roles, reached, finishes)
        if not stop_request.is_made:
            if self._job.saves:
                self._save_and_evaluate(strategy, step)
            stop_request.grace_seconds = 0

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
        self._state.record_verdict(msgspec.convert(found, HeldOutMetrics), passed)
        if not passed:
            shown = "--eval-data gives no AUC" if auc is None else f"the held-out AUC is {auc:.4f}"
            causes = (f"{shown}, and --min-auc is {least:g}", self._state.fallback())
            self._report.failures = ("; ".join(filter(None, causes)),)
        elif least is not None:
            stop_request.grace_seconds = math.inf
            save()

    def _reached(
        self,
        strategy: Strategy,
        data: BatchSource,
        step: int,
        metrics: HeldOutMetrics | None = None,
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

    def _result(self, strategy: Strategy, summary: Summary) -> TrainResult:
        """The report's result, with what only the running roles know."""
        result = self._report.result(summary, stopped=stop_request.is_made)
        if self._job.tensors.hash_tables:
            result.details["tables"] = self._tables.counts()
        if (best := self._state.best) and not result.stopped:
            result.details["best_step"] = best.step
            result.details["stopped_early"] = self._report.stopped_early
        return replace(result, loss_scale=strategy.roles.loss_scale())


def _open_data(
    job: Job, options: TrainOptions, score_names: ScoreNames
) -> tuple[BatchSource, EvalData | None]:
    """What to train on, and what to evaluate on."""
    size, reading, group = options.batch_size, options.reading, options.evaluation.group

    def held_out() -> EvalData:
        names, has_min_auc = options.evaluation.eval_data, options.state.min_auc is not None
        return EvalData(job, names, size, reading, score_names, has_min_auc)

    if not options.data:
        # A job that only evaluates makes no step, and so reads nothing of the first.
        eval_data = held_out()
        return eval_data.data, eval_data
    # --slots describes the training files too, so a --group that it names is read from them.
    is_listed = any(group == entry.rpartition("=")[2] for entry in reading.slots)
    request = DataRequest("--data", options.data, size, reading, group if is_listed else None)
    data = job.open_data(request)
    return data, held_out() if options.evaluation.eval_data and job.saves else None
