"""An inference program in Paddle's executor, where its tensors can be looked at."""

from collections.abc import Sequence

from ..data.feeds import Feeds
from ..formats.arrays import Lod
from ..formats.tensors import Array, numpy_dtype
from ..formats.weights import Weights
from ..ir.model import Program, Value
from .emulation import for_device, rounded
from .session import Session


class ExecutorRunner:
    """`program` is the written one, and `runnable` what Paddle is given in its place."""

    def __init__(self, program: Program, weights: Weights, device: str = "cpu") -> None:
        self.program, self.session = program, Session(device)
        self._emulation = for_device(program, device)
        self.runnable = self._emulation.program
        self._dtypes = {feed.name: str(feed.dtype) for feed in program.feeds()}
        stored = program.persistables()
        written = {value.name for op in program.walk() for value in op.results()}
        self._state = {}
        for name, array in weights.arrays():
            if name in stored:
                tensor = self._emulation.tensor(name, array)
                self.session.set(name, tensor)
                if name in written:
                    self._state[name] = tensor

    def value(self, written: Value) -> Value:
        """What stands for a written value in `runnable`."""
        return self._emulation.values[written]

    def run(
        self, feeds: Feeds, variant: Program | None = None, fetch: Sequence[Value] | None = None
    ) -> list[Array]:
        """Runs `runnable`, or a variant of it, from the saved state and the same random seed."""
        self.session.update(self._state)
        self.session.seed(0)
        given = {name: self._feed(name, tensor) for name, tensor in feeds.items()}
        return self.session.run(variant or self.runnable, given, fetch)

    def _feed(self, name: str, given: Array | Lod) -> Array | Lod:
        if isinstance(given, Lod):
            return given._replace(values=self._array(name, given.values))
        return self._array(name, given)

    def _array(self, name: str, array: Array) -> Array:
        if name in self._emulation.low:
            return rounded(array, self._emulation.low[name])
        return array.astype(numpy_dtype(self._dtypes[name]), copy=False)
