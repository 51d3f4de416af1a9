"""Runs an original and its conversion, and lays a failure to the one that has it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from ...data.feeds import Feeds, expected_feeds, feed_shapes, read_feeds
from ...data.seeding import Shapes, index_limits, seeded_batches, seeded_feeds
from ...errors import AmpifyError, CheckError, InputError, RunError
from ...execution.child import activity
from ...execution.executor import Executor, ExecutorRunner
from ...execution.failures import REFUSALS, paddle_cause
from ...execution.runtime import Runner, Runtime
from ...formats.arrays import Lod
from ...formats.programs import read_program
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.model import Program

# What the child process was doing, should it crash.
RUNNING_ORIGINAL = "running the original model"
RUNNING_CONVERSION = "running the conversion"

NOT_THE_CONVERSION = "That is no fault of the conversion."
OTHER_RUNTIME = "Try another release of that runtime, or another --target."
# These say something about the machine, and nothing about a model.
_ENVIRONMENT = (AmpifyError, ImportError, MemoryError)


@dataclass(frozen=True)
class SavedModel:
    path: Path
    weights: Weights


class OriginalError(RunError):
    """The original fails in a runtime, so no conversion can be judged there."""


class Model:
    """A saved model, and Paddle's executor for looking inside it."""

    def __init__(self, saved: SavedModel, device: str = "cpu") -> None:
        self.program, self.weights, self._device = read_program(saved.path), saved.weights, device

    @cached_property
    def in_executor(self) -> ExecutorRunner:
        return Executor(self._device).load(self.program, self.weights)


def load_original(runtime: Runtime, program: Program, weights: Weights) -> Runner:
    """That a runtime refuses the original says nothing about a conversion."""
    try:
        with activity(RUNNING_ORIGINAL):
            runner = runtime.load(program, weights)
    except CheckError as refusal:
        raise OriginalError(
            f"the original model does not suit this target: {refusal.cause}",
            f"{NOT_THE_CONVERSION} {refusal.remedy or OTHER_RUNTIME}",
        ) from refusal
    if isinstance(runtime, Executor):
        return runner
    return _DeployedOriginal(runner, runtime, program, weights)


@dataclass
class _DeployedOriginal:
    """A runtime may refuse sound feeds, so Paddle's executor decides whether they are bad."""

    runner: Runner
    runtime: Runtime
    program: Program
    weights: Weights

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            return self.runner.run(feeds)
        except _ENVIRONMENT:
            raise
        except Exception as failure:  # each runtime has errors of its own
            Executor().load(self.program, self.weights).run(feeds)
            raise OriginalError(
                f"the original model itself fails in {self.runtime.describe()}, on feeds that "
                f"Paddle's executor runs: {paddle_cause(str(failure))}",
                f"{NOT_THE_CONVERSION} {OTHER_RUNTIME}",
            ) from failure


def run_original(runner: Runner, feeds: Feeds) -> list[Array]:
    """Raises one of `REFUSALS` where the feeds are at fault."""
    try:
        with activity(RUNNING_ORIGINAL):
            return runner.run(feeds)
    except (*_ENVIRONMENT, *REFUSALS):
        raise
    except Exception as failure:  # Paddle raises many kinds
        raise OriginalError(
            f"the original model itself fails in Paddle: {paddle_cause(str(failure))}",
            f"{NOT_THE_CONVERSION} Use a release of Paddle that runs it.",
        ) from failure


def run_on_file(runner: Runner, program: Program, file: Path) -> tuple[Feeds, list[Array]]:
    """The file's feeds and the original's outputs."""
    wanted = program.feeds()
    feeds = read_feeds(file, wanted)
    try:
        return feeds, run_original(runner, feeds)
    except REFUSALS as refusal:
        raise InputError(
            f"the original model cannot run on {file}: {paddle_cause(str(refusal))}",
            f"Check the sizes and the ids in it. {expected_feeds(wanted)}",
        ) from refusal


def run_on_seeded(runner: Runner, program: Program, shapes: Shapes) -> tuple[Feeds, list[Array]]:
    """The first seeded feeds that the original takes, and its outputs."""
    refusals: list[Exception] = []
    for feeds in seeded_feeds(program, shapes):
        try:
            return feeds, run_original(runner, feeds)
        except (OriginalError, *REFUSALS) as refusal:
            refusals.append(refusal)
    for failure in refusals:
        if isinstance(failure, OriginalError):
            raise failure
    raise (InputError if shapes else RunError)(
        f"the original model cannot run on seeded feeds: {paddle_cause(str(refusals[0]))}",
        f"Give real data with --inputs, or sizes with --shape. {expected_feeds(program.feeds())}",
    )


def feeds_like(program: Program, first: Feeds) -> Iterator[Feeds]:
    """More seeded feeds of the same shapes as `first`, without end."""
    shapes = {name: tuple(shape) for name, shape in feed_shapes(first).items() if shape}
    batches = [len(feed.offsets[-1]) - 1 for feed in first.values() if isinstance(feed, Lod)]
    draws = seeded_batches(program.feeds(), index_limits(program), shapes, max(batches, default=1))
    return islice(draws, 1, None)


@contextmanager
def blaming_conversion() -> Iterator[None]:
    """For loading and running a conversion, once its original has run."""
    try:
        with activity(RUNNING_CONVERSION):
            yield
    except _ENVIRONMENT:
        raise
    except Exception as failure:  # each runtime has errors of its own
        raise CheckError(
            f"the original runs, but not the conversion: {paddle_cause(str(failure))}",
            "Check that it is a conversion of this model.",
        ) from failure
