"""How large a program may be. Real ones stay far below each limit."""

from ..errors import InputError

PROGRAM_BYTES = 256 * 2**20
OPS = 200_000
VALUES = 2_000_000
BLOCKS = 20_000
ATTRIBUTES = 6_000_000
# A PIR op has about 80, and each may take a hundred times its bytes once parsed.
JSON_ITEMS = 20_000_000
NESTING = 64
RANK = 64
FREE_EXPANSION = 2**30


def most_expanded(packed: int) -> int:
    """An archive may expand to a fixed size, or to 20 times its own size, whichever is more."""
    return max(FREE_EXPANSION, 20 * packed)


class MalformedError(Exception):
    """What is wrong inside a file. Whoever knows the file's name turns it into an InputError."""


def too_large(what: str, limit: int) -> InputError:
    return InputError(
        f"it has more than {limit:,} {what}, which is ampify's limit.",
        "Check that this is the right file, or export the model in parts.",
    )


class Budget:
    """Counts what a reader builds, and stops it at the limits."""

    def __init__(self) -> None:
        self._ops = self._values = self._blocks = self._attributes = 0

    def spend_values(self, count: int) -> None:
        """The same as `spend(values=count)`, for a reader's innermost loop."""
        self._values += count
        if self._values > VALUES:
            self.spend()

    def spend(
        self, ops: int = 0, values: int = 0, blocks: int = 0, attributes: int = 0, depth: int = 0
    ) -> None:
        self._ops += ops
        self._values += values
        self._blocks += blocks
        self._attributes += attributes
        if self._ops > OPS:
            raise too_large("ops", OPS)
        if self._values > VALUES:
            raise too_large("tensors and operands", VALUES)
        if self._blocks > BLOCKS:
            raise too_large("blocks", BLOCKS)
        if self._attributes > ATTRIBUTES:
            raise too_large("attributes and ports", ATTRIBUTES)
        if depth > NESTING:
            raise too_large("levels of nested blocks", NESTING)
