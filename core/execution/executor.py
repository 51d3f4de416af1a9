"""Inference programs in Paddle's executor, where their tensors can be looked at."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..data.feeds import Feeds
from ..formats.arrays import Lod
from ..formats.tensors import Array, Record, numpy_dtype
from ..formats.weights import Weights
from ..formats.weights.streaming import as_written
from ..ir.build import Builder
from ..ir.edit import Copier
from ..ir.model import Program, Value
from .emulation import for_device, rounded
from .session import Session

# About 3,000 ops. A longer program compiles the rest on each run, and so takes no more memory.
_MOST_KEPT_SEGMENTS = 8
_CPU_INFO = Path("/proc/cpuinfo")


def executor_environment() -> dict[str, str]:
    """Settings that speed up a child process which runs the executor.

    They are not for one that times a runtime, which must run as it does for its users.
    """
    # glibc would return each large tensor to the system, and fault its pages in again.
    settings = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
    cpu = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    if "AuthenticAMD" in cpu and " avx2" in cpu:
        # On an AMD CPU, Paddle's MKL uses only SSE unless it is told that there is AVX2.
        settings["MKL_DEBUG_CPU_TYPE"] = "5"
    return settings


class Executor:
    """The `Runtime` that emulates low precision on a CPU.

    Its runners share one copy of the weights, so a search reads only those that a trial changes.
    """

    def __init__(self, device: str = "cpu") -> None:
        self.device, self.session = device, Session(device, _MOST_KEPT_SEGMENTS)
        # Where each tensor in the session came from, and the dtype that it was rounded to.
        self.held: dict[str, tuple[Record, str | None]] = {}

    def describe(self) -> str:
        return "Paddle's executor"

    def load(self, program: Program, weights: Weights) -> "ExecutorRunner":
        return ExecutorRunner(program, weights, self)


class ExecutorRunner:
    """`program` is the written one, and `runnable` what Paddle is given in its place."""

    def __init__(self, program: Program, weights: Weights, executor: Executor) -> None:
        self.program, self.session, self._held = program, executor.session, executor.held
        self._emulation = for_device(program, executor.device)
        self.runnable = self._emulation.program
        self._dtypes = {feed.name: str(feed.dtype) for feed in program.feeds()}
        stored = program.persistables()
        self._records = {name: r for name, r in weights.records.items() if name in stored}
        self._state = stored.keys() & {v.name for op in program.walk() for v in op.results()}
        weakref.finalize(self, self.session.forget, self.runnable).atexit = False

    def value(self, written: Value) -> Value:
        """What stands for a written value in `runnable`."""
        return self._emulation.values[written]

    def run(self, feeds: Feeds) -> list[Array]:
        return self.session.run(self.runnable, self.prepare(feeds))

    def run_with(self, weights: Iterable[tuple[str, Array]], feeds: Feeds) -> list[Array]:
        """One run with these tensors in the place of the saved ones."""
        prepared = self.prepare(feeds)
        for name, array in weights:
            self._held.pop(name, None)
            self.session.set(name, array)
        return self.session.run(self.runnable, prepared)

    def prepare(self, feeds: Feeds) -> Feeds:
        """Each run starts from the saved state and the same random seed."""
        for name, record in self._records.items():
            low, held = self._emulation.low.get(name), self._held.get(name)
            if name in self._state or not held or held[0] is not record or held[1] != low:
                self.session.set(name, self._emulation.tensor(name, as_written(record, low)))
                self._held[name] = record, low
        self.session.seed(0)
        return {name: self._feed(name, tensor) for name, tensor in feeds.items()}

    def _feed(self, name: str, given: Array | Lod) -> Array | Lod:
        if isinstance(given, Lod):
            return given._replace(values=self._array(name, given.values))
        return self._array(name, given)

    def _array(self, name: str, array: Array) -> Array:
        if name in self._emulation.low:
            return rounded(array, self._emulation.low[name])
        return array.astype(numpy_dtype(self._dtypes[name]), copy=False)


class Variant:
    """A copy of a runner's program, to add ops to before it first runs."""

    def __init__(self, runner: ExecutorRunner) -> None:
        self._runner, self._copier, self.session = runner, Copier(), runner.session
        self.program = self._copier.program(runner.runnable)
        self.builder = Builder(self.program)
        weakref.finalize(self, self.session.forget, self.program).atexit = False

    def value(self, written: Value) -> Value:
        return self._copier.values[self._runner.value(written)]

    def run(
        self, feeds: Feeds, fetch: Sequence[Value] = (), sizes: Mapping[Value, int] | None = None
    ) -> Iterator[tuple[Value, Array]]:
        """It runs as its results are taken."""
        return self.session.stream(self.program, self._runner.prepare(feeds), fetch, sizes)

    def totals(self, feeds: Feeds, counters: Sequence[Value]) -> list[float]:
        """What one run adds up in these stored numbers."""
        self.session.update((c.name, np.zeros(1, str(c.dtype))) for c in counters)
        self.session.run(self.program, self._runner.prepare(feeds), [])
        return [float(self.session.get(counter.name).item()) for counter in counters]
