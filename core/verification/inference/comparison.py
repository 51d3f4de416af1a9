"""Runs an original and a converted inference program on the same feeds, and compares them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...data.feeds import Feeds, expected_feeds, feed_shapes, read_feeds
from ...data.seeding import Shapes, seeded_feeds
from ...errors import AmpifyError, CheckError, InputError, RunError
from ...execution.executor import Executor, ExecutorRunner
from ...execution.failures import REFUSALS, paddle_cause
from ...execution.runtime import Runner, Runtime
from ...formats.programs import read_program
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Program, Value
from ...progress import Progress
from ...report.units import counted
from ...report.verdict import CulpritEntry, Latency, PassesEntry
from .agreement import OutputScorer, Scores
from .answers import MetricChoice
from .blame import Contrast, pair_ops
from .evidence import Evidence
from .latency import latency
from .probes import Observer
from .tripwires import SoftmaxRows, Tripwire, softmaxes


@dataclass(frozen=True)
class SavedModel:
    path: Path
    weights: Weights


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


def compare(
    original: SavedModel,
    converted: SavedModel,
    files: list[Path],
    shapes: Shapes,
    tolerance: float,
    metrics: tuple[MetricChoice, ...],
    device: str,
    progress: Progress,
    runtime: Runtime | None = None,
) -> Comparison:
    """Without `files`, on seeded feeds. A `runtime` gives the outputs in the executor's place."""
    old, new = _Model(original, device), _Model(converted, device)
    if runtime:
        old.runner = load_original(runtime, old.program, original.weights)
        new.runner = runtime.load(new.program, converted.weights)
    inside, worst = _Inside(old, new), None
    found: Scores | None = None
    with progress.task("Comparing", len(files) or 1) as advance:
        for file, feeds, expected in _cases(old.runner, old.program, files, shapes):
            if found is None:
                scorer = OutputScorer(old.program, expected, metrics)
                evidence = Evidence(scorer)
            scores = scorer.score(_converted_outputs(new, inside.renamed(feeds)), expected)
            evidence.add(file, expected)
            if scores.error > max(tolerance, found.error if found else 0):
                worst = file, feeds, scores
            found = found + scores if found else scores
            if not worst and (runtime is None or any(softmaxes(new.program))):
                inside.check(file, feeds)
            advance(status=f"error {found.error:.2g}, agreement {found.agreement:.1%}")
    assert found
    if worst:
        inside.blame(*worst, tolerance)
    return Comparison(
        found,
        list(map(str, scorer.metrics)),
        inside.culprit,
        inside.file,
        {} if files else feed_shapes(feeds),
        evidence.failures() + inside.failures,
        [*evidence.warnings(), *inside.warnings],
        runtime=runtime.describe() if runtime else None,
        latency=latency((old.runner, feeds), (new.runner, inside.renamed(feeds)))
        if runtime
        else None,
    )


def load_original(runtime: Runtime, program: Program, weights: Weights) -> Runner:
    """That a runtime refuses the original says nothing about a conversion."""
    try:
        return runtime.load(program, weights)
    except CheckError as refusal:
        raise RunError(
            f"the original model does not suit this target: {refusal.cause}",
            refusal.remedy or "Choose another --target.",
        ) from refusal


def run_on_file(runner: Runner, program: Program, file: Path) -> tuple[Feeds, list[Array]]:
    """The file's feeds and the outputs. Where Paddle finds fault with them, that is bad input."""
    wanted = program.feeds()
    feeds = read_feeds(file, wanted)
    try:
        return feeds, runner.run(feeds)
    except REFUSALS as refusal:
        raise InputError(
            f"the original model cannot run on {file}: {paddle_cause(str(refusal))}",
            f"Check the sizes and the ids in it. {expected_feeds(wanted)}",
        ) from refusal


def _cases(
    runner: Runner, program: Program, files: list[Path], shapes: Shapes
) -> Iterator[tuple[Path | None, Feeds, list[Array]]]:
    if files:
        yield from ((file, *run_on_file(runner, program, file)) for file in files)
        return
    refusals = []
    for feeds in seeded_feeds(program, shapes):
        try:
            expected = runner.run(feeds)
        except REFUSALS as refusal:
            refusals.append(paddle_cause(str(refusal)))
        else:
            yield None, feeds, expected
            return
    raise (InputError if shapes else RunError)(
        f"the original model cannot run on seeded feeds: {refusals[0]}",
        f"Give real data with --inputs, or sizes with --shape. {expected_feeds(program.feeds())}",
    )


class _Model:
    def __init__(self, saved: SavedModel, device: str) -> None:
        self.program, self._weights, self._device = read_program(saved.path), saved.weights, device

    @cached_property
    def runner(self) -> Runner:
        return self.in_executor

    @cached_property
    def in_executor(self) -> ExecutorRunner:
        return Executor(self._device).load(self.program, self._weights)

    @cached_property
    def softmax_rows(self) -> SoftmaxRows:
        return SoftmaxRows(self.in_executor)


def _converted_outputs(model: _Model, feeds: Feeds) -> list[Array]:
    try:
        return model.runner.run(feeds)
    except REFUSALS as refusal:
        raise CheckError(
            f"the original runs, but not the conversion: {paddle_cause(str(refusal))}",
            "Check that it is a conversion of this model.",
        ) from refusal


class _Inside:
    """Looks at the tensors inside both programs, in the executor."""

    def __init__(self, original: _Model, converted: _Model) -> None:
        self._original, self._converted = original, converted
        old, new = ([v.name for v in model.program.feeds()] for model in (original, converted))
        self._names = dict(zip(old, new, strict=True))
        self._tripwire: Tripwire | None = None
        # Tensors that hold an infinity in the original too, as masks do.
        self._excused: set[Value] = set()
        self._has_warned = self._is_blind = False
        self.culprit: CulpritEntry | None = None
        self.file: Path | None = None
        self.failures: list[str] = []
        self.warnings: list[str] = []

    def renamed(self, feeds: Feeds) -> Feeds:
        return {self._names[name]: tensor for name, tensor in feeds.items()}

    def check(self, file: Path | None, feeds: Feeds) -> None:
        """For a NaN or an infinity that the outputs do not show."""
        if self.failures or self._is_blind:
            return
        with self._looking():
            is_tripped = not self._has_warned and self._trips(feeds)
            if is_tripped or self._has_warned or self._excused:
                self.failures += self._lost_rows(feeds)
            if not (is_tripped or self.failures):
                return
            contrast = self._contrast(feeds)
            overflow = contrast.first_overflow()
            if self.failures:
                self.culprit, self.file = overflow, file
            elif overflow:
                self._has_warned = True
                self.warnings.append(f"the outputs are finite, but {overflow['text']}")
            else:
                sights = contrast.got.items()
                self._excused.update(v for v, s in sights if (s.has_nan | s.has_infinity).any())

    def _trips(self, feeds: Feeds) -> bool:
        self._tripwire = self._tripwire or Tripwire(self._converted.in_executor, self._excused)
        return self._tripwire.trips(self.renamed(feeds))

    def blame(self, file: Path | None, feeds: Feeds, scores: Scores, tolerance: float) -> None:
        errors = [score.error for score in scores.outputs]
        with self._looking():
            self.culprit, self.file = self._contrast(feeds).culprit(errors, tolerance), file
            self.failures = self.failures or list(self._lost_rows(feeds))

    def _lost_rows(self, feeds: Feeds) -> Iterator[str]:
        original, converted = self._original, self._converted
        if not any(softmaxes(converted.program)):
            return
        now = converted.softmax_rows.counts(self.renamed(feeds))
        if not any(now.values()):
            return
        before, numbers = original.softmax_rows.counts(feeds), original.program.numbered()
        pairs = pair_ops(original.program, converted.program)
        for op, count in now.items():
            twin = pairs.get(op, op)
            if (new := count - before.get(twin, 0)) > 0:
                name = f"op {numbers[twin]} ({op.type})" if twin in numbers else f"a {op.type}"
                yield (
                    f"{name} reads {counted(new, 'row')} of -inf, or with NaN or +inf, that the "
                    "original does not have: Paddle's CPU kernel hides that, and a GPU's need not"
                )
                return

    def _contrast(self, feeds: Feeds) -> Contrast:
        self._tripwire = None  # its program is as large as the observers'
        old, new = self._original.in_executor, self._converted.in_executor
        sights = Observer(old).observe(feeds), Observer(new).observe(self.renamed(feeds))
        return Contrast(old.program, new.program, *sights)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            yield
        except AmpifyError:
            raise
        except Exception as failure:  # Paddle raises many kinds, and the verdict stands
            if not self._is_blind:
                cause = paddle_cause(str(failure))
                self.warnings.append(f"the tensors inside could not be read: {cause}")
            self._is_blind = True
