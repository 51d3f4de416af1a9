"""What a job shows while it runs: the status beside its bar, and the lines of `--log`."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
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


@dataclass
class _Line:
    began: float
    losses: list[float]
    record: dict[str, object]


class Monitor:
    def __init__(self, log: Path | None, appends: bool, trainers: int) -> None:
        self._log, self._trainers = Log(log, appends) if log else None, trainers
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
            if step.scores and (scores := step.scores[0]) and not step.skipped:
                self._auc.add(scores)
        if is_due := now - self._auc_time > _AUC_SECONDS:
            self._auc_time = now
        auc, rate = self._auc.value(is_due), self._rate(now)
        losses = [step.loss for step in update]
        if self._log and number > self._written:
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
        return f"loss {sum(losses) / len(losses):.4g}{shown}  {rate:,.0f} samples/s{self._held_out}"

    def pause(self) -> None:
        self._write_steps(float("inf"))

    def evaluated(self, result: Evaluation) -> None:
        self._held_out = "" if result["auc"] is None else f"  eval AUC {result['auc']:.4f}"
        self.note(result["step"], "eval", result)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def note(self, step: int, key: str, content: object) -> None:
        if self._log:
            self._log.write({"step": step, key: content})

    def warnings(self) -> Iterator[str]:
        yield from self._log.warnings if self._log else ()

    def _rate(self, now: float) -> float:
        counts = self._counts
        while len(counts) > 1 and now - counts[1][0] > _RATE_SECONDS:
            counts.popleft()
        counts.append((now, self.samples))
        return (self.samples - counts[0][1]) / max(now - counts[0][0], 1e-9)

    def _write_steps(self, begun_before: float) -> None:
        while self._log and (line := self._lines.get(self._written + 1)):
            if len(line.losses) < self._trainers and line.began > begun_before:
                break
            self._written += 1
            del self._lines[self._written]
            loss = sum(line.losses) / len(line.losses)
            self._log.write({"step": self._written, "loss": loss, **line.record})
