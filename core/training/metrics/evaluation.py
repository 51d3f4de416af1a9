"""Evaluates a job's weights on `--eval-data`, over all its trainers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import lexists
from typing import Literal

from ...analysis.scoring import ScoreNames, task_names
from ...data.batches import generator_of
from ...data.data_files import CLIENT, find_data_files
from ...data.position import Cursor
from ...data.readers.detection import binary_format
from ...errors import InputError
from ...options.train import ReadingOptions
from ...progress import Advance
from ...report.units import counted
from ..job import DataRequest, Job
from ..result import Evaluation, TaskResult
from ..roles.evaluator import ScoreFetcher
from ..strategies.strategy import Strategy
from .task_metrics import TaskMetrics


def _has_binary_format(names: Sequence[str]) -> bool:
    is_own = any(CLIENT in name or ("=" in name and not lexists(name)) for name in names)
    return not is_own and bool(binary_format(find_data_files(names)[0]))


class EvalData:
    """The start of the data is checked on construction."""

    def __init__(
        self,
        job: Job,
        names: Sequence[str],
        batch_size: int,
        reading: ReadingOptions,
        score_names: ScoreNames,
        has_min_auc: bool,
    ) -> None:
        reading = replace(reading, epochs=1, shuffle=False)
        if generator_of(names):
            reading = replace(reading, data_format=None, slots=(), max_bad_lines=0)
        elif reading.data_format in ("npz", "parquet") or _has_binary_format(names):
            reading = replace(reading, data_format=None)  # it is the training data's
        request = DataRequest("--eval-data", names, batch_size, reading, score_names.group)
        self.data = job.open_data(request).held_out()
        self._has_loss = job.has_loss
        scorings = ScoreFetcher(job.main, score_names if job.has_loss else None).scorings
        self._scorings = dict(zip(task_names(job.main, scorings), scorings, strict=True))
        self._is_binary = bool(scorings)
        if not scorings and (has_min_auc or score_names.group):
            flag = "--group" if score_names.group else "--min-auc"
            cause = f"{flag} needs an AUC, and the program has no score with a label of 0 or 1."
            raise InputError(cause, "Name them with --score and --label.")
        self._group = score_names.group
        # In the order of their steps, and the one that was made last.
        self.results: list[Evaluation] = []
        self.latest: Evaluation | None = None

    def has(self, step: int) -> bool:
        return self.latest is not None and self.latest["step"] == step

    def go_back(self, step: int) -> None:
        """The steps after this one will be made again."""
        self.results = [result for result in self.results if result["step"] <= step]
        self.latest = None

    def evaluate(self, strategy: Strategy, step: int, advance: Advance) -> Evaluation:
        metrics = [TaskMetrics(scoring.is_regression) for scoring in self._scorings.values()]
        loss, samples, cursors = 0.0, 0, []
        for report in strategy.evaluate(self.data):
            if isinstance(report, Cursor):
                cursors.append(report)
                continue
            loss, samples = loss + report.loss * report.samples, samples + report.samples
            for task, scores in zip(metrics, report.scores, strict=True):
                task.add(scores, report.groups)
            advance(0, status=counted(samples, "held-out sample"))
        bad_lines = self.data.bad_lines(cursors)
        if not samples:
            raise InputError("--eval-data gave no batch.", "Check it, and --batch-size.")
        self._is_binary = any(task.is_binary for task in metrics)
        tasks = {name: task.result() for name, task in zip(self._scorings, metrics, strict=True)}
        self.latest = Evaluation(
            step=step,
            loss=loss / samples,
            auc=_first(tasks, "auc"),
            gauc=_first(tasks, "gauc"),
            calibration=_first(tasks, "calibration"),
            rmse=_first(tasks, "rmse"),
            mae=_first(tasks, "mae"),
            aucs={name: task["auc"] for name, task in tasks.items()},
            tasks=tasks,
            samples=samples,
            bad_lines=bad_lines,
        )
        by_step = {result["step"]: result for result in (*self.results, self.latest)}
        self.results = [by_step[number] for number in sorted(by_step)]
        return self.latest

    def notes(self) -> Iterator[str]:
        has_regression = any(scoring.is_regression for scoring in self._scorings.values())
        if self.latest and self._has_loss and not (self._is_binary or has_regression):
            yield (
                "there is no AUC without one score a sample and labels of 0 and 1; "
                "--score and --label name them"
            )

    def warnings(self) -> Iterator[str]:
        yield from (f"--eval-data: {warning}" for warning in self.data.warnings)
        if not (last := self.latest):
            return
        if last["bad_lines"]:
            yield f"skipped {counted(last['bad_lines'], 'bad line')} of --eval-data"
        if self._has_loss and not math.isfinite(last["loss"]):
            yield "the loss on --eval-data is not finite; check it for NaN and infinity"
        elif self._is_binary and last["auc"] is None:
            yield "--eval-data has no AUC, since all its labels are the same"
        elif self._group and last["gauc"] is None:
            yield f"there is no group AUC, since no {self._group} has both labels, 0 and 1"


def _first(
    tasks: dict[str, TaskResult], metric: Literal["auc", "gauc", "calibration", "rmse", "mae"]
) -> float | None:
    return next((task[metric] for task in tasks.values() if task[metric] is not None), None)
