"""Runs an original and a converted inference program on the same feeds, and compares them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ..data.feeds import Feeds, expected_feeds, feed_shapes, read_feeds
from ..data.seeding import Shapes, seeded_feeds
from ..errors import AmpifyError, CheckError, InputError, RunError
from ..execution.executor import ExecutorRunner
from ..execution.failures import REFUSALS, paddle_cause
from ..execution.runtime import Runner, Runtime
from ..formats.programs import read_program
from ..formats.tensors import Array
from ..formats.weights import Weights
from ..progress import Progress
from .blame import Contrast, Culprit
from .measures import error, flaw
from .probes import Observer, Tripwire


@dataclass(frozen=True)
class SavedModel:
    path: Path
    weights: Weights


@dataclass
class Comparison:
    # For each output: its worst error, and what was wrong with it at any tolerance.
    errors: list[float]
    flaws: list[str | None]
    culprit: Culprit | None = None
    # The file on which the culprit was found.
    file: Path | None = None
    seeded_shapes: dict[str, list[int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def compare(
    original: SavedModel,
    converted: SavedModel,
    files: list[Path],
    shapes: Shapes,
    tolerance: float,
    device: str,
    progress: Progress,
    runtime: Runtime | None = None,
) -> Comparison:
    """Without `files`, on seeded feeds. A `runtime` runs the conversion in the executor's place."""
    judge = _Judge(original, converted, tolerance, device, runtime)
    with progress.task("Comparing", len(files) or 1) as advance:
        for file, feeds, expected in _cases(judge.original, files, shapes):
            judge.judge(file, feeds, expected)
            advance(status=f"error {max(judge.found.errors):.2g}")
            if file is None:
                judge.found.seeded_shapes = feed_shapes(feeds)
    return judge.found


def run_on_file(runner: ExecutorRunner, file: Path) -> tuple[Feeds, list[Array]]:
    """The file's feeds and the outputs. Where Paddle finds fault with them, that is bad input."""
    wanted = runner.program.feeds()
    feeds = read_feeds(file, wanted)
    try:
        return feeds, runner.run(feeds)
    except REFUSALS as refusal:
        raise InputError(
            f"the original model cannot run on {file}: {paddle_cause(str(refusal))}",
            f"Check the sizes and the ids in it. {expected_feeds(wanted)}",
        ) from refusal


def _cases(
    runner: ExecutorRunner, files: list[Path], shapes: Shapes
) -> Iterator[tuple[Path | None, Feeds, list[Array]]]:
    if files:
        yield from ((file, *run_on_file(runner, file)) for file in files)
        return
    refusals = []
    for feeds in seeded_feeds(runner.program, shapes):
        try:
            expected = runner.run(feeds)
        except REFUSALS as refusal:
            refusals.append(paddle_cause(str(refusal)))
            runner.session.forget(runner.runnable)
        else:
            yield None, feeds, expected
            return
    raise (InputError if shapes else RunError)(
        f"the original model cannot run on seeded feeds: {refusals[0]}",
        f"Give real data with --inputs, or sizes with --shape. "
        f"{expected_feeds(runner.program.feeds())}",
    )


class _Judge:
    def __init__(
        self,
        original: SavedModel,
        converted: SavedModel,
        tolerance: float,
        device: str,
        runtime: Runtime | None,
    ) -> None:
        self.original = ExecutorRunner(read_program(original.path), original.weights, device)
        self.converted = ExecutorRunner(read_program(converted.path), converted.weights, device)
        self.judged: Runner = (
            runtime.load(self.converted.program, converted.weights) if runtime else self.converted
        )
        self.tolerance = tolerance
        self.outputs = [value for _, value in self.converted.program.fetches()]
        self.found = Comparison([0.0] * len(self.outputs), [None] * len(self.outputs))
        self.tripwire = Tripwire(self.converted)
        old, new = ([v.name for v in r.program.feeds()] for r in (self.original, self.converted))
        self.feed_names = dict(zip(old, old if set(old) == set(new) else new, strict=True))
        self.has_warned_of_overflow = False

    @cached_property
    def observers(self) -> tuple[Observer, Observer]:
        return Observer(self.original), Observer(self.converted)

    def judge(self, file: Path | None, feeds: Feeds, expected: list[Array]) -> None:
        found = self.found
        renamed = {self.feed_names[name]: tensor for name, tensor in feeds.items()}
        try:
            pairs = list(zip(self.judged.run(renamed), expected, strict=True))
        except REFUSALS as refusal:
            raise CheckError(
                f"Paddle runs the original, but not the conversion: {paddle_cause(str(refusal))}",
                "Check that it is a conversion of this model.",
            ) from refusal
        errors = [error(*pair) for pair in pairs]
        is_worst = max(errors) > max(self.tolerance, *found.errors)
        found.errors = list(map(max, found.errors, errors))
        found.flaws = [old or flaw(*pair) for old, pair in zip(found.flaws, pairs, strict=True)]
        if not all(np.isfinite(output).all() for output in expected):
            self._warn("the original's outputs hold NaN or infinity, which were not compared")
        if is_worst or not (found.culprit or self.has_warned_of_overflow):
            try:
                self._look_inside(file, feeds, renamed, errors)
            except AmpifyError:
                raise
            except Exception as failure:  # Paddle raises many kinds, and the verdict stands
                self._warn(f"the tensors inside could not be read: {paddle_cause(str(failure))}")

    def _look_inside(
        self, file: Path | None, feeds: Feeds, renamed: Feeds, errors: list[float]
    ) -> None:
        failed = {v: e for v, e in zip(self.outputs, errors, strict=True) if e > self.tolerance}
        if not (failed or self.tripwire.trips(renamed)):
            return
        programs = (self.original.program, self.converted.program)
        old, new = self.observers
        contrast = Contrast(*programs, old.observe(feeds), new.observe(renamed))
        if failed:
            broken = [value for value, found in failed.items() if math.isinf(found)]
            overflow = contrast.first_overflow(broken) if broken else None
            self.found.culprit = overflow or contrast.first_divergence(failed, self.tolerance)
            self.found.file = file
        elif overflow := contrast.first_overflow():
            self.has_warned_of_overflow = True
            self._warn(f"the outputs are finite, but {overflow.text}")

    def _warn(self, warning: str) -> None:
        if warning not in self.found.warnings:
            self.found.warnings.append(warning)
