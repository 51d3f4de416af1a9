"""What runs an inference model: a model goes in, and outputs for feeds come out."""

from typing import Protocol

from ..data.feeds import Feeds
from ..formats.tensors import Array
from ..formats.weights import Weights
from ..ir.model import Program


class Runner(Protocol):
    def run(self, feeds: Feeds) -> list[Array]:
        """The outputs, in the order of the program's fetches.

        Where the runtime finds fault with the feeds, it raises one of `failures.REFUSALS`.
        """


class Runtime(Protocol):
    """It is pickled on its way to the child process, so it imports its library in `load`."""

    def describe(self) -> str:
        """Its name and release, once it has run."""

    def load(self, program: Program, weights: Weights) -> Runner:
        """Raises CheckError if the runtime refuses the program.

        A search gives the original's weights: those that `program` declares low are still fp32.
        """
