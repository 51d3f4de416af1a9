"""Where a run's trainers stop: for a checkpoint, for an evaluation, and at the end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..checkpoint.records import HeldOutMetrics, StepRecord
from ..checkpoint.resuming import Start
from ..errors import InputError
from ..options.train import EvaluationOptions, StateOptions


@dataclass(frozen=True)
class Stops:
    """In steps, counted from the start of training. None is never, or for `last` the data's end."""

    last: int | None
    checkpoint_every: int | None
    eval_every: int | None

    @staticmethod
    def of(
        last: int | None, state: StateOptions, evaluation: EvaluationOptions, round_steps: int
    ) -> "Stops":
        """Writing the state ends a round, so whatever may write it waits for a round's end."""

        def in_whole_rounds(steps: int) -> int:
            return math.ceil(steps / round_steps) * round_steps

        checkpoint_every = in_whole_rounds(state.checkpoint_every) if state.checkpoint else None
        eval_every = evaluation.eval_every
        if eval_every and evaluation.patience:
            eval_every = in_whole_rounds(eval_every)
        return Stops(last, checkpoint_every, eval_every)

    def after(self, start: int) -> Iterator[int | None]:
        """Each stop in turn, with `last` at the end."""
        periods = [every for every in (self.checkpoint_every, self.eval_every) if every]
        stop = start
        while periods:
            stop = min(stop - stop % every + every for every in periods)
            if self.is_last(stop):
                break
            yield stop
        yield None if self.last is None else max(self.last, start)

    def is_last(self, step: int) -> bool:
        return self.last is not None and step >= self.last

    def has_checkpoint(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def has_evaluation(self, step: int) -> bool:
        return self.eval_every is not None and step % self.eval_every == 0

    def check(self, start: Start) -> None:
        """A daily job that gave the same --steps each day would never train again."""
        last = self.last
        # The data has notes only where the checkpoint has not read all of it.
        if last and (last < start.step or (last == start.step and start.data.notes)):
            raise InputError(
                f"--steps {last} is the step to stop at, and the checkpoint is at step "
                f"{start.step:,}, so nothing would be trained.",
                "Raise --steps, or leave it out to train to the data's end. --steps 0 only "
                "evaluates or saves, and --resume-from goes back to an earlier step.",
            )


@dataclass(frozen=True)
class EarlyStopping:
    """`--patience`: judges each evaluation against that of the best state so far."""

    # How many steps may pass without a gain.
    patience_steps: int

    def is_gain(self, metrics: HeldOutMetrics, best: StepRecord | None) -> bool:
        if best and best.run and best.run.eval:
            return metrics.merit > best.run.eval.merit
        if not math.isfinite(metrics.merit):
            # Nothing is better than NaN, so the job would end on these first weights.
            raise InputError(
                "the loss on --eval-data is not finite, so --patience cannot tell a gain.",
                "Check --eval-data for NaN and infinity.",
            )
        return True

    def has_run_out(self, step: int, best: StepRecord) -> bool:
        return step - best.step >= self.patience_steps
