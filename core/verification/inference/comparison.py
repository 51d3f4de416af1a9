"""Runs an original and a converted inference program on the same feeds, and compares them."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from ...data.feeds import Feeds, feed_shapes, read_feeds
from ...data.seeding import Shapes
from ...errors import AmpifyError, InputError
from ...execution.deployed import FILE_RUNTIMES
from ...execution.deployed.handover import LoadError
from ...execution.failures import REFUSALS
from ...execution.runtime import Runner, Runtime
from ...formats.tensors import Array
from ...progress import Progress
from ...report.verdict import CulpritEntry, Latency, PassesEntry
from .agreement import OutputScorer, Score, Scores
from .answers import MetricChoice
from .diagnosis import Diagnosis
from .evidence import Evidence
from .goal import Limits
from .inner_scores import Rankings
from .latency import latency
from .running import (
    NOT_THE_CONVERSION,
    OTHER_RUNTIME,
    Model,
    OriginalError,
    SavedModel,
    blaming_conversion,
    feeds_like,
    load_original,
    run_on_file,
    run_on_seeded,
    run_original,
)
from .tripwires import softmaxes

# One seeded batch has too few answers to tell a share of them from chance. More are drawn, until
# there are this many, or the runs would cost too much.
_ENOUGH_ANSWERS = 256
_MOST_BATCHES, _MOST_FED_ELEMENTS, _MOST_OPS_RUN = 16, 2**19, 30_000


@dataclass
class Comparison:
    scores: Scores
    # For each output.
    metrics: list[str]
    culprit: CulpritEntry | None = None
    # The file on which the culprit was found.
    file: Path | None = None
    seeded_shapes: dict[str, list[int]] = field(default_factory=dict)
    # What fails it whatever the scores.
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpu_passes: PassesEntry | None = None
    # Where a real runtime ran the models.
    runtime: str | None = None
    latency: Latency | None = None


@dataclass(frozen=True)
class FileRun:
    """An .onnx or .xml file, which its own runtime runs in the converted program's place."""

    path: Path
    # No converted program stands for it, so nothing inside it can be looked at.
    is_opaque: bool
    # Whether to time the original in that runtime too.
    times_float32: bool


def compare(
    original: SavedModel,
    converted: SavedModel,
    files: list[Path],
    shapes: Shapes,
    limits: Limits,
    metrics: tuple[MetricChoice, ...],
    device: str,
    progress: Progress,
    runtime: Runtime | None = None,
    exported: FileRun | None = None,
) -> Comparison:
    """Without `files`, on seeded feeds. A `runtime` gives the outputs in the executor's place."""
    pair = _Pair(Model(original, device), Model(converted, device), runtime, exported)
    is_opaque = bool(exported and exported.is_opaque)
    program, diagnosis = pair.original.program, pair.diagnosis
    looks_inside = not is_opaque and (runtime is None or any(softmaxes(pair.converted.program)))
    by_file: dict[Path | None, Scores] = {}
    cases: list[Path | None] = [*files] or [None]
    with progress.task("Comparing", len(cases)) as advance:
        for file in cases:
            if file:
                feeds, expected = run_on_file(pair.old_runner, program, file)
            else:
                feeds, expected = run_on_seeded(pair.old_runner, program, shapes)
            if not by_file:
                scorer = OutputScorer(program, expected, metrics)
                evidence, found = Evidence(scorer), Scores((Score(),) * len(expected))
            evidence.add(file, expected)
            by_file[file] = pair.score(scorer, feeds, expected)
            found += by_file[file]
            if looks_inside and found.error <= limits.tolerance:
                diagnosis.check(file, feeds)
            advance(status=f"error {found.error:.2g}, agreement {found.agreement:.1%}")
    if not files and found.error <= limits.tolerance:
        found = pair.with_more_answers(found, scorer, feeds)
    if limits.passes(found) and not is_opaque and (weak := evidence.weak_places()):
        diagnosis.look_behind(weak, feeds, limits.tolerance)
    if not (limits.passes(found) or is_opaque):
        worst = max(by_file, key=lambda file: _badness(by_file[file], limits))
        worst_feeds = read_feeds(worst, program.feeds()) if worst else feeds
        pair.check_runtime(worst_feeds, scorer, limits)
        diagnosis.blame(worst, worst_feeds, scorer, by_file[worst], limits.tolerance)
    return Comparison(
        found,
        list(map(str, scorer.metrics)),
        diagnosis.culprit,
        diagnosis.file,
        {} if files else feed_shapes(feeds),
        evidence.failures() + diagnosis.failures,
        [*evidence.warnings(), *diagnosis.warnings],
        runtime=used.describe() if (used := pair.file_runtime or runtime) else None,
        latency=pair.latency(feeds) if runtime else None,
    )


def _badness(scores: Scores, limits: Limits) -> tuple[float, float]:
    """An error above the tolerance is worse than any number of changed answers."""
    error = scores.error if scores.error > limits.tolerance else 0
    return error, max(map(limits.counted_changes, scores.outputs))


class _Pair:
    """Both models. The conversion is loaded only once the original has been seen to run."""

    def __init__(
        self, original: Model, converted: Model, runtime: Runtime | None, exported: FileRun | None
    ) -> None:
        self.original, self.converted, self._runtime = original, converted, runtime
        self.diagnosis = Diagnosis(original, converted)
        self._exported = exported
        self._rankings = Rankings(original.program, lambda: original.in_executor)
        self.file_runtime = FILE_RUNTIMES[exported.path.suffix.lower()]() if exported else None

    @cached_property
    def old_runner(self) -> Runner:
        model, runtime = self.original, self._runtime
        return (
            load_original(runtime, model.program, model.weights) if runtime else model.in_executor
        )

    @cached_property
    def _new_runner(self) -> Runner:
        model, runtime = self.converted, self._runtime
        if self._exported and self.file_runtime:
            try:
                return self.file_runtime.open(self._exported.path, model.program)
            except LoadError as refusal:
                remedy = "Check that the file is whole, with its weights beside it."
                raise InputError(f"{self._exported.path}: {refusal.cause}", remedy) from refusal
        return runtime.load(model.program, model.weights) if runtime else model.in_executor

    def score(self, scorer: OutputScorer, feeds: Feeds, expected: list[Array]) -> Scores:
        with blaming_conversion():
            got = self._new_runner.run(self.diagnosis.renamed(feeds))
        return scorer.score(got, expected, self._rankings.of_changed(feeds, got, expected))

    def with_more_answers(self, found: Scores, scorer: OutputScorer, first: Feeds) -> Scores:
        """Adds the answers on more seeded feeds. The error stays that of the first."""
        program = self.original.program
        elements = sum(map(math.prod, feed_shapes(first).values()))
        affordable = min(
            _MOST_BATCHES,
            _MOST_FED_ELEMENTS // max(elements, 1),
            _MOST_OPS_RUN // max(len(program.numbered()), 1),
        )
        for feeds in islice(feeds_like(program, first), max(affordable - 1, 0)):
            if all(s.answers >= _ENOUGH_ANSWERS or not s.has_decisions for s in found.outputs):
                break
            try:
                expected = run_original(self.old_runner, feeds)
            except (OriginalError, *REFUSALS):
                break
            found += self.score(scorer, feeds, expected).only_answers()
        return found

    def check_runtime(self, feeds: Feeds, scorer: OutputScorer, limits: Limits) -> None:
        """Raises if the models differ only in a runtime that gets the original itself wrong."""
        if self._runtime is None or not (outputs := self.diagnosis.in_executor(feeds)):
            return
        expected, got = outputs
        deployed = scorer.score(run_original(self.old_runner, feeds), expected)
        if deployed.error > limits.tolerance and limits.passes(scorer.score(got, expected)):
            flaw = next((score.flaw for score in deployed.outputs if score.flaw), None)
            how = flaw or f"has an error of {deployed.error:.2g}"
            raise OriginalError(
                f"the original model itself goes wrong in {self._runtime.describe()}: against "
                f"Paddle's executor, where the conversion passes, an output {how}.",
                f"{NOT_THE_CONVERSION} {OTHER_RUNTIME}",
            )

    def latency(self, feeds: Feeds) -> Latency:
        runs = [(self.old_runner, feeds), (self._new_runner, self.diagnosis.renamed(feeds))]
        if self._exported and self.file_runtime and self._exported.times_float32:
            # The verdict stands if the original cannot be brought into that runtime.
            with suppress(AmpifyError, ImportError, *REFUSALS):
                runner = self.file_runtime.load(self.original.program, self.original.weights)
                runner.run(feeds)
                runs.append((runner, feeds))
        return latency(*runs)
