"""Measures a model on the user's inputs, and keeps in fp32 what it takes to meet a goal."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...amp.plan import Context
from ...data.feeds import read_feeds
from ...errors import CheckError
from ...execution.executor import Executor
from ...execution.runtime import Runner, Runtime
from ...formats.programs import read_program
from ...ir.model import Program, Value
from ...ir.ports import has_trait
from ...options.convert import PrecisionOptions, Region
from ...progress import Progress
from ...report.schema import DataSection, HeldOut, OpMeasure
from ...report.units import counted
from ...report.verdict import Latency
from .agreement import OutputScorer, Scores, total
from .blame import Contrast
from .candidates import Conversion, Trials
from .evidence import Evidence
from .goal import Goal
from .inner_scores import Rankings
from .latency import latency
from .measures import TOLERANCES
from .probes import Observer, Range
from .range_regions import range_regions
from .running import SavedModel, load_original, run_on_file
from .search import UnreachableError, search

# One file in this many is held out of the search.
_HOLD_OUT = 4


@dataclass(frozen=True)
class Calibration:
    regions: list[Region]
    warnings: list[str]
    section: DataSection


def calibrate(
    model: SavedModel,
    options: PrecisionOptions,
    context: Context,
    files: list[Path],
    goal: Goal,
    progress: Progress,
    runtime: Runtime | None = None,
    original: SavedModel | None = None,
) -> Calibration:
    """Runs in a child process. `options` are resolved. A `runtime` gives all the outputs.

    `original` gives the outputs to meet, where a pass has changed what `model` computes.
    """
    executor = Executor()
    plain = Conversion(
        read_program(model.path), model.weights, options, context, runtime or executor
    )
    with tempfile.TemporaryDirectory() as folder:
        state = _Calibrator(plain, original, executor, files, goal, progress, Path(folder))
        conversion = state.mended()
        regions = list(conversion.options.region[len(options.region) :])
        section = state.section(conversion)
        return Calibration(regions, state.warnings, section)


class _Calibrator:
    def __init__(
        self,
        plain: Conversion,
        original: SavedModel | None,
        executor: Executor,
        files: list[Path],
        goal: Goal,
        progress: Progress,
        folder: Path,
    ) -> None:
        self.plain, self.executor, self.files = plain, executor, files
        self.goal, self.progress = goal, progress
        self.limits = replace(goal, tolerance=goal.tolerance or None).limits(
            TOLERANCES[plain.options.dtype]
        )
        self.held_out = files[_HOLD_OUT - 1 :: _HOLD_OUT]
        # Of the conversion that was last judged.
        self.scores: dict[Path, Scores] = {}
        self.warnings: list[str] = []
        self.ranges: dict[Value, Range] = defaultdict(Range)
        self._run_original(original, folder)

    def _run_original(self, saved: SavedModel | None, folder: Path) -> None:
        """Records its outputs and its tensors' ranges: in one run, if the executor gives both."""
        program, weights = self.plain.program, self.plain.weights
        observer = Observer(self.executor.load(program, weights))
        rankings = Rankings(program, lambda: self.executor.load(program, weights))
        original: Runner = observer
        if saved:
            original = load_original(self.plain.runtime, read_program(saved.path), saved.weights)
        elif self.plain.runtime is not self.executor:
            original = load_original(self.plain.runtime, program, weights)
        with self.progress.task("Measuring the original", len(self.files)) as advance:
            for file in self.files:
                feeds, expected = run_on_file(original, program, file)
                sights = observer.sights if original is observer else observer.observe(feeds)
                if file is self.files[0]:
                    self.scorer = OutputScorer(program, expected, self.goal.metric)
                    self.trials = Trials(program, self.scorer, folder, rankings)
                    self.first_sights, evidence = sights, Evidence(self.scorer)
                self.trials.add(file, expected)
                evidence.add(file, expected)
                for value, sight in sights.items():
                    self.ranges[value] |= sight.range
                advance()
        if failures := evidence.failures():
            raise CheckError(f"{failures[0]}.", "Nothing was written. Check the files in --inputs.")
        self.warnings += evidence.warnings()

    def mended(self) -> Conversion:
        try:
            return self._mended(self.plain)
        except UnreachableError as failure:
            with suppress(UnreachableError):
                if bolder := self.plain.bolder():
                    return self._mended(bolder)
            raise self._unreachable(failure.nearest) from None

    def _mended(self, start: Conversion) -> Conversion:
        is_exposed = start.plan.target.computes_low
        conversion = start.keeping(range_regions(start, self.ranges) if is_exposed else [])
        # Where the ranges leave nothing to lower, that is a failure unless it is mere caution.
        if conversion.gain() != start.gain() and not self._passes(start):
            raise UnreachableError(start)
        # A tolerance that the user gives with few files is taken to hold its own margin.
        leaves_room = self.goal.tolerance is None or len(self.files) >= _HOLD_OUT
        while not self._passes(conversion):
            if self.limits.passes(total(self._searched().values())):
                self._take_in_failing_files()
            if not conversion.lowered():
                raise UnreachableError(conversion)
            scores = self._searched()
            found = search(conversion, self.trials, scores, self.limits, leaves_room, self.progress)
            conversion = conversion.keeping(found)
        return conversion

    def _searched(self) -> dict[Path, Scores]:
        return {file: found for file, found in self.scores.items() if file not in self.held_out}

    def _passes(self, conversion: Conversion) -> bool:
        """Judges every file."""
        with self.progress.task("Measuring the error", len(self.files)) as advance:
            for file, scores in self.trials.scores(conversion, self.files):
                self.scores[file] = scores
                advance()
        return self.limits.passes(total(self.scores.values()))

    def _take_in_failing_files(self) -> None:
        # The handful is for all the files together.
        limits = self.limits.without_handful()
        failing = [file for file in self.held_out if not limits.passes(self.scores[file])]
        self.warnings.append(
            f"{counted(len(failing), 'held-out file')}, such as {failing[0].name}, had "
            f"{self._figures(total(self.scores[file] for file in failing))} and so joined the "
            "search; other inputs may do as badly, so give more files"
        )
        self.held_out = [file for file in self.held_out if file not in failing]

    def _figures(self, scores: Scores) -> str:
        if math.isinf(scores.error):
            return "a broken output"
        if self.limits.without_handful().keeps_answers(scores):
            return f"an error of {scores.error:.3g}"
        return f"an error of {scores.error:.3g} and an agreement of {scores.agreement:.4g}"

    def _unreachable(self, nearest: Conversion) -> CheckError:
        self._passes(nearest)
        file = max(self.files, key=lambda file: self.limits.excess(self.scores[file]))
        errors = [score.error for score in self.scores[file].outputs]
        limit = min(self.limits.tolerance, max(errors) / 2)
        culprit = self._contrast(nearest, file).culprit(errors, limit)
        numbers = nearest.program.numbered()
        low = sorted(
            nearest.plan.low_ops & numbers.keys(),
            key=lambda op: (not has_trait(op, "contraction"), numbers[op]),
        )
        lowered = f"op {numbers[low[0]]} ({low[0].type})" if low else "nothing"
        lowered += f" and {counted(len(low) - 1, 'other op')}" if len(low) > 1 else ""
        where = f" On {file.name}, {culprit['text']}." if culprit else ""
        whole = total(self.scores.values())
        reached = f"the least reached was {whole.error:.3g}"
        changes_answers = not self.limits.keeps_answers(whole)
        if math.isinf(whole.error) or changes_answers:
            reached = f"the nearest had {self._figures(whole)}"
        remedy = "Lower --min-agreement, raise" if changes_answers else "Raise"
        if nearest.options.clamp_masks:
            remedy = f"Leave out --clamp-masks if a row is masked throughout, {remedy.lower()}"
        return CheckError(
            f"{self.limits} cannot be met with anything in {nearest.options.dtype}: "
            f"{reached}, with {lowered} lowered.{where}",
            f"Nothing was written. {remedy} --tolerance, or leave this model in float32.",
        )

    def _contrast(self, conversion: Conversion, file: Path) -> Contrast:
        program, weights = self.plain.program, self.plain.weights
        feeds, expected = read_feeds(file, program.feeds()), self.first_sights
        if file != self.files[0]:
            expected = Observer(self.executor.load(program, weights)).observe(feeds)
        converted = self.executor.load(conversion.converted, weights)
        return Contrast(program, converted.program, expected, Observer(converted).observe(feeds))

    def _latency(self, conversion: Conversion) -> Latency:
        plain = self.plain
        feeds = read_feeds(self.files[0], plain.program.feeds())
        original = plain.runtime.load(plain.program, plain.weights)
        return latency((original, feeds), (conversion.runner(), feeds))

    def section(self, conversion: Conversion) -> DataSection:
        """For the conversion that was last judged."""
        contrast, whole = self._contrast(conversion, self.files[0]), total(self.scores.values())
        if overflow := contrast.first_overflow():
            self.warnings.append(f"on these inputs {overflow['text']}")
        is_run = self.plain.runtime is not self.executor
        held_out: HeldOut | None = None
        if self.held_out:
            held = total(self.scores[file] for file in self.held_out)
            held_out = {
                "files": len(self.held_out),
                "error": held.error,
                "agreement": held.agreement,
            }
        return {
            "files": len(self.files),
            "tolerance": self.limits.tolerance,
            "error": whole.error,
            "min_agreement": self.limits.min_agreement,
            "default_agreement": self.limits.is_default,
            "agreement": whole.agreement,
            "metrics": list(map(str, self.scorer.metrics)),
            "held_out": held_out,
            "runtime": self.plain.runtime.describe() if is_run else None,
            "latency": self._latency(conversion) if is_run else None,
            "ops": list(_op_entries(self.plain.program, self.ranges, contrast)),
        }


def _op_entries(
    program: Program, ranges: Mapping[Value, Range], contrast: Contrast
) -> Iterator[OpMeasure]:
    for (op, number), twin in zip(
        program.numbered().items(), contrast.converted.numbered(), strict=True
    ):
        if seen := [ranges[value] for value in op.results() if value in ranges]:
            errors = [e for value in twin.results() if (e := contrast.error(value)) is not None]
            smallest = min(found.smallest for found in seen)
            yield {
                "number": number,
                "largest": _short(max(found.largest for found in seen)),
                "smallest": _short(smallest) if math.isfinite(smallest) else None,
                "error": _short(max(errors)) if errors else None,
            }


def _short(number: float) -> float:
    return float(f"{number:.4g}")
