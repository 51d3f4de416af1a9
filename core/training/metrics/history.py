"""What the trainers have reported in this run, and the warnings that follow from it."""

import math
from collections.abc import Iterator

from ...errors import CheckError
from ..job import Step

_STEPS_SHOWN = 5
# A run ends once this many steps, and all so far, were skipped where no lower scale can help.
_MOST_FUTILE_STEPS = 10


class History:
    """Each trainer's loss in each step after `first`, and the steps whose update was skipped."""

    def __init__(self, first: int, trainers: int, lockstep: bool, has_loss: bool = True) -> None:
        self.first = self.reached = first
        self._lockstep, self._has_loss = lockstep, has_loss
        self._losses: list[dict[int, float]] = [{} for _ in range(trainers)]
        self._loss_sum, self._loss_count = 0.0, 0
        self.skipped: list[int] = []
        self._bad_feeds: list[tuple[int, str]] = []

    def add(self, update: list[Step]) -> int:
        """Returns the number of its step."""
        own = self._losses[update[0].rank]
        number = 1 + (self.reached if self._lockstep else self.first + len(own))
        for step in update:
            if self._has_loss and math.isnan(step.loss) and not step.skipped:
                raise CheckError(
                    f"the loss is not finite in step {number:,}, so the job stopped. "
                    "No checkpoint and no --save file was replaced by that state.",
                    "Check the data for extreme values, and lower the learning rate.",
                )
            self._losses[step.rank][number] = step.loss
            self._count_loss(step.loss)
            if step.bad_feed:
                self._bad_feeds.append((number, step.bad_feed))
        self.reached = max(self.reached, number)
        if any(step.skipped for step in update):
            self.skipped.append(number)
            self._check_progress(update[0].scale)
        return number

    def sit_out(self) -> None:
        """The job has made a step in which none of these trainers had a part."""
        self.reached += 1

    def go_back(self, step: int) -> None:
        self.reached = step
        self._losses = [{n: loss for n, loss in own.items() if n <= step} for own in self._losses]
        self._loss_sum, self._loss_count = 0.0, 0
        for own in self._losses:
            for loss in own.values():
                self._count_loss(loss)
        self.skipped = [number for number in self.skipped if number <= step]
        self._bad_feeds = [(number, feed) for number, feed in self._bad_feeds if number <= step]

    def counts(self) -> list[int]:
        return [len(own) for own in self._losses]

    def mean_losses(self) -> list[float]:
        steps = range(self.first + 1, self.reached + 1)
        each = ([own[number] for own in self._losses if number in own] for number in steps)
        return [sum(losses) / len(losses) for losses in each if losses]

    def mean_loss(self) -> float | None:
        """Of all the steps that have one."""
        return self._loss_sum / self._loss_count if self._loss_count else None

    def _updates(self) -> int:
        return self.reached - self.first if self._lockstep else sum(self.counts())

    def _check_progress(self, scale: float | None) -> None:
        is_hopeless = (self._has_loss and not self._loss_count) or (scale or math.inf) <= 1
        if is_hopeless and len(self.skipped) == self._updates() >= _MOST_FUTILE_STEPS:
            raise CheckError(
                f"all {len(self.skipped):,} steps so far were skipped for NaN or infinity, so "
                "nothing was trained, and the job stopped.",
                "Check the data for such or extreme values, or convert with --level O0.",
            )

    def _count_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            self._loss_sum, self._loss_count = self._loss_sum + loss, self._loss_count + 1

    def warnings(self) -> Iterator[str]:
        bad = sorted(set(self._bad_feeds))
        for number, feed in bad[:_STEPS_SHOWN]:
            yield f"step {number:,} was skipped: its batch holds NaN or infinity in {feed}"
        if len(bad) > _STEPS_SHOWN:
            yield f"{len(bad) - _STEPS_SHOWN:,} more batches were skipped for that reason"
        updates = self._updates()
        if updates and len(self.skipped) == updates > len(self._bad_feeds):
            yield "every step overflowed and was skipped; try a lower --init-loss-scaling"
        last = (own.get(self.reached, 0) for own in self._losses)
        if self._has_loss and not all(map(math.isfinite, last)) and self.reached not in dict(bad):
            yield "the loss is not finite; check the data and the learning rate"
