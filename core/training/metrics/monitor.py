"""What a job shows while it runs: the status beside its bar, `--log` and `--tensorboard`."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError, RunError
from ...options.train import EvaluationOptions
from ...report.document import json_line
from ..job import Step
from ..result import Evaluation
from .auc import RecentAuc

_RATE_SECONDS = 5.0
_AUC_SECONDS = 1.0
# How long a step's line waits for a trainer that is behind, or has run out of data.
_LATE_SECONDS = 5.0


class Log:
    """JSON lines, each written at once. A log that fails does not stop the training."""

    def __init__(self, path: Path, appends: bool) -> None:
        self._path, self.warnings = path, list[str]()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab" if appends else "wb", buffering=0)
        except OSError as error:
            cause = f"--log cannot write {path}: {error.strerror}."
            raise InputError(cause, "Name another file.") from error

    def write(self, record: Mapping[str, object]) -> None:
        try:
            self._file.write(f"{json_line(record)}\n".encode())
        except OSError as error:
            self.warnings = [f"{self._path} lacks some lines: {error.strerror}"]

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class Curves:
    """TensorBoard's event files. It hides what an earlier run wrote after the step `first`."""

    def __init__(self, folder: Path, first: int) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ModuleNotFoundError:
            remedy = "Install ampify with its extra: pip install '.[tensorboard]'."
            raise RunError("--tensorboard needs tensorboardX.", remedy) from None
        # Made absolute, since the library takes a name such as s3:day1 for an address.
        self._writer = SummaryWriter(str(folder.absolute()), purge_step=first + 1, flush_secs=10)
        self.warnings: list[str] = []

    def write(self, record: Mapping[str, object]) -> None:
        """Takes a line of the log."""
        held_out = record.get("eval")
        numbers = dict(_numbers("eval", held_out) if held_out else _numbers("train", record))
        for tag, number in numbers.items():
            self._writer.add_scalar(tag, number, record["step"])

    def close(self) -> None:
        self._writer.close()


def _numbers(tag: str, found: object) -> Iterator[tuple[str, float]]:
    if isinstance(found, float):
        yield tag, found
    elif isinstance(found, Mapping):
        # A lone task's metrics are the evaluation's own.
        skipped = {"seconds", "aucs"} | ({"tasks"} if len(found.get("tasks", ())) < 2 else set())
        for name in (name for name in found if name not in skipped):
            yield from _numbers(tag if name == "tasks" else f"{tag}/{name}", found[name])


@dataclass
class _Line:
    began: float
    losses: list[float]
    record: dict[str, object]


class Monitor:
    def __init__(
        self, options: EvaluationOptions, first: int, appends: bool, trainers: int
    ) -> None:
        self._trainers, self._logs = trainers, list[Log | Curves]()
        if options.tensorboard:
            self._logs.append(Curves(options.tensorboard, first))
        if options.log:
            self._logs.append(Log(options.log, appends))
        self._auc, self._began = RecentAuc(), time.monotonic()
        self._lines: dict[int, _Line] = {}
        self._counts: deque[tuple[float, int]] = deque()
        self._auc_time, self._written = 0.0, 0
        self.samples, self._held_out = 0, ""

    def resume(self, step: int) -> None:
        """Steps follow `step`, after a pause that does not count against their speed."""
        self._counts, self._written = deque([(time.monotonic(), self.samples)]), step

    def add(self, number: int, update: list[Step], is_whole: bool) -> str:
        """Takes the update of the step `number`, which other trainers may still add to unless it
        `is_whole`. Returns the status.
        """
        now = time.monotonic()
        for step in update:
            self.samples += step.samples
            first_task = step.scores[0] if step.scores and not step.skipped else None
            if scores := first_task and first_task.by_label():
                self._auc.add(scores)
        if is_due := now - self._auc_time > _AUC_SECONDS:
            self._auc_time = now
        auc, rate = self._auc.value(is_due), self._rate(now)
        losses = [step.loss for step in update]
        if self._logs and number > self._written:
            line = self._lines.setdefault(number, _Line(now, [], {}))
            line.losses += losses
            line.record = {
                "auc": auc,
                "samples_per_second": round(rate, 1),
                "loss_scale": update[0].scale,
                "skipped": any(s.skipped for s in update) or line.record.get("skipped", False),
                "seconds": round(now - self._began, 3),
            }
            self._write_steps(now + 1 if is_whole else now - _LATE_SECONDS)
        shown = "" if auc is None else f"  AUC {auc:.4f}"
        mean = sum(losses) / len(losses)
        shown = "" if math.isnan(mean) else f"loss {mean:.4g}{shown}  "
        return f"{shown}{rate:,.0f} samples/s{self._held_out}"

    def sit_out(self, step: int) -> None:
        """That step has no line."""
        self.pause()
        self._written = step

    def pause(self) -> None:
        self._write_steps(float("inf"))

    def evaluated(self, result: Evaluation) -> None:
        self._held_out = "" if result["auc"] is None else f"  eval AUC {result['auc']:.4f}"
        self.note(result["step"], "eval", result)

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def note(self, step: int, key: str, content: object) -> None:
        for log in self._logs:
            log.write({"step": step, key: content})

    def warnings(self) -> Iterator[str]:
        return (warning for log in self._logs for warning in log.warnings)

    def _rate(self, now: float) -> float:
        counts = self._counts
        while len(counts) > 1 and now - counts[1][0] > _RATE_SECONDS:
            counts.popleft()
        counts.append((now, self.samples))
        return (self.samples - counts[0][1]) / max(now - counts[0][0], 1e-9)

    def _write_steps(self, begun_before: float) -> None:
        while line := self._lines.get(self._written + 1):
            if len(line.losses) < self._trainers and line.began > begun_before:
                break
            self._written += 1
            del self._lines[self._written]
            loss = sum(line.losses) / len(line.losses)
            for log in self._logs:
                log.write({"step": self._written, "loss": loss, **line.record})
