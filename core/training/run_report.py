"""Gathers what happens in a run, and words it as the result with its notes and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..options.train import StateOptions
from ..report.units import counted
from .job import Job
from .metrics.evaluation import EvalData
from .metrics.history import History
from .metrics.monitor import Monitor
from .result import Details, TrainResult
from .strategies.strategy import Summary


@dataclass(kw_only=True)
class RunReport:
    job: Job
    # --steps
    last: int | None
    state_options: StateOptions
    history: History
    monitor: Monitor
    eval_data: EvalData | None
    # What was found in the data, the tables and the checkpoint before the first step.
    opening_notes: Sequence[str]
    opening_warnings: Sequence[str]

    # The driver fills in the rest as the run goes.
    seconds: float = 0.0
    bad_lines: int = 0
    # The cause of each.
    restarts: list[str] = field(default_factory=list)
    failures: tuple[str, ...] = ()
    stopped_early: bool = False

    def result(self, summary: Summary, stopped: bool) -> TrainResult:
        """It asks no role, so it also serves a run that a signal has `stopped` in mid-step."""
        job, history = self.job, self.history
        evaluated = self.eval_data if job.has_loss else None
        own = Details(trainer_steps=history.counts(), restarts=len(self.restarts))
        return TrainResult(
            losses=history.mean_losses() if job.has_loss else [],
            steps=self._steps,
            first_step=history.first,
            stopped=stopped,
            skipped_steps=len(history.skipped),
            bad_lines=self.bad_lines,
            eval=evaluated.latest if evaluated else None,
            evals=evaluated.results if evaluated else [],
            samples=self.monitor.samples,
            emulated=job.emulated,
            seconds=self.seconds,
            notes=list(dict.fromkeys([*self._notes(stopped), *summary.notes])),
            warnings=[*self._warnings(stopped), *summary.warnings],
            failures=self.failures,
            details=summary.details | own,
        )

    @property
    def _steps(self) -> int:
        return self.history.reached - self.history.first

    def _notes(self, stopped: bool) -> Iterator[str]:
        yield from self.opening_notes
        # In rounds, a trainer that was not drawn has fewer steps too.
        if not (stopped or self.job.round_steps):
            for name, steps in zip(self.job.trainers, self.history.counts(), strict=True):
                if steps < self._steps:
                    yield f"{name} ran out of batches after {steps:,} steps, and the others went on"
        if self.eval_data:
            yield from self.eval_data.notes()

    def _warnings(self, stopped: bool) -> Iterator[str]:
        for cause in self.restarts:
            yield f"{cause} The job went back to its last checkpoint"
        yield from self.opening_warnings
        if not stopped:
            yield from self._missing_steps()
        if self.bad_lines:
            yield f"skipped {counted(self.bad_lines, 'bad line')}"
        yield from self.history.warnings()
        if self.eval_data:
            yield from self.eval_data.warnings()
        yield from self.monitor.warnings()

    def _missing_steps(self) -> Iterator[str]:
        """Why a run that came to its end made fewer steps than its user will have expected."""
        last, reached = self.last, self.history.reached
        if not self.state_options.resumes:
            if last and reached < last and not self.stopped_early:
                yield f"the data ended after {reached:,} of {last:,} steps"
        elif self._steps == 0 and last != 0:
            if last is not None and last <= reached:
                cause = f"--steps is where to stop, and the checkpoint is at step {reached:,}"
            else:
                cause = "the checkpoint has used this data up; raise --epochs or --steps"
            yield f"no step was run: {cause}"
