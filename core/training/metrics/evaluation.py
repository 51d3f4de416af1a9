"""Evaluates a job's weights on `--eval-data`, over all its trainers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import lexists

from ...analysis.scoring import ScoreNames, Scoring
from ...data.batches import generator_of
from ...data.data_files import find_data_files
from ...data.position import Cursor
from ...data.readers.detection import binary_format
from ...data.sources import CLIENT
from ...errors import InputError
from ...options.train import TrainOptions
from ...progress import Advance
from ...report.units import counted
from ..job import Job
from ..result import Evaluation
from ..roles.evaluator import ScoreFetcher
from ..strategies.strategy import Strategy
from .auc import Auc


def _is_binary(names: Sequence[str]) -> bool:
    is_own = any(CLIENT in name or ("=" in name and not lexists(name)) for name in names)
    return not is_own and bool(binary_format(find_data_files(names)[0]))


def _task_name(scoring: Scoring) -> str:
    """A cast that was added for the metric has a name that the user's program lacks."""
    score, op = scoring.score, scoring.score.producer
    source = op.inputs["x"][0] if op and op.added and op.kind == "cast" else score
    name = source.name if score.name.startswith(source.name) else score.name
    return name if scoring.column is None else f"{name}[{scoring.column}]"


class EvalData:
    """The start of the data is checked on construction."""

    def __init__(self, job: Job, options: TrainOptions, score_names: ScoreNames) -> None:
        names = options.evaluation.eval_data
        reading = replace(options.reading, epochs=1, shuffle=False)
        if generator_of(names):
            reading = replace(reading, data_format=None, slots=(), max_bad_lines=0)
        elif reading.data_format in ("npz", "parquet") or _is_binary(names):
            reading = replace(reading, data_format=None)  # it is the training data's
        self._data = job.open_data(names, options.batch_size, reading).held_out()
        scorings = ScoreFetcher(job.main, score_names).scorings
        self._names = [_task_name(scoring) for scoring in scorings]
        self._is_binary = bool(self._names)
        if options.state.min_auc is not None and not scorings:
            cause = "--min-auc cannot be judged: the program has no score with a label of 0 or 1."
            raise InputError(cause, "Name them with --score and --label.")
        self.results: list[Evaluation] = []

    def has(self, step: int) -> bool:
        return any(result["step"] == step for result in self.results[-1:])

    def evaluate(self, strategy: Strategy, step: int, advance: Advance) -> Evaluation:
        aucs, cursors = [Auc() for _ in self._names], []
        loss, samples = 0.0, 0
        for news in strategy.evaluate(self._data):
            if isinstance(news, Cursor):
                cursors.append(news)
                continue
            loss, samples = loss + news.loss * news.samples, samples + news.samples
            for auc, scores in zip(aucs, news.scores, strict=True):
                auc.add(scores)
            advance(0, status=counted(samples, "held-out sample"))
        bad_lines = self._data.bad_lines(cursors)
        if not samples:
            raise InputError("--eval-data gave no batch.", "Check it, and --batch-size.")
        self._is_binary = self._is_binary and aucs[0].is_binary
        values = {name: auc.value() for name, auc in zip(self._names, aucs, strict=True)}
        first = next(iter(values.values()), None)
        result = Evaluation(
            step=step,
            loss=loss / samples,
            auc=first,
            aucs=values,
            samples=samples,
            bad_lines=bad_lines,
        )
        self.results = [*(earlier for earlier in self.results if earlier["step"] < step), result]
        return result

    def notes(self) -> Iterator[str]:
        if self.results and not self._is_binary:
            yield (
                "there is no AUC without one score a sample and labels of 0 and 1; "
                "--score and --label name them"
            )

    def warnings(self) -> Iterator[str]:
        yield from (f"--eval-data: {warning}" for warning in self._data.warnings)
        for last in self.results[-1:]:
            if last["bad_lines"]:
                yield f"skipped {counted(last['bad_lines'], 'bad line')} of --eval-data"
            if not math.isfinite(last["loss"]):
                yield "the loss on --eval-data is not finite; check it for NaN and infinity"
            elif self._is_binary and last["auc"] is None:
                yield "--eval-data has no AUC, since all its labels are the same"
