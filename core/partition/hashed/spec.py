"""All that a runtime needs to know of a hash table, beside its name and width."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Initialiser(Struct, frozen=True):
    """`numbers` are a constant's value, the bounds of a uniform draw, the mean and deviation of a
    normal one, those and its bounds in deviations if it is truncated, or the listed rows."""

    kind: Literal["constant", "uniform", "normal", "truncated", "listed"]
    numbers: tuple[float, ...]
    # The op's own seed, which wins over --seed unless it is 0.
    seed: int = 0

    def fits(self, width: int) -> bool:
        count = {"constant": 1, "uniform": 2, "normal": 2, "truncated": 4}.get(self.kind)
        found = len(self.numbers)
        return found == count if count else found > 0 and found % width == 0


class Source(Struct, frozen=True):
    """A number for each sample: a column of `feed`, or `default` where the batch has none."""

    default: float
    feed: str | None = None
    column: Annotated[int, Meta(ge=0)] = 0


class Hashing(Struct, frozen=True, kw_only=True):
    initialiser: Initialiser
    # What each tensor of the optimizer's state starts at.
    fills: tuple[float, ...]
    # Whether the update leaves alone the rows that the batch does not hold.
    is_by_row: bool = True
    # A key is admitted once it has occurred so often, or with this chance at each occurrence.
    admit_count: Annotated[int, Meta(ge=0, le=2**53)] = 1
    admit_probability: Annotated[float, Meta(gt=0, le=1)] = 1.0
    show: Source = Source(1.0)
    click: Source = Source(0.0)
    # Whether columns 0 and 1 are the key's shows and clicks, for continuous_value_model.
    has_counters: bool = False

    def fits(self, shape: tuple[int, ...], state: tuple[str, ...]) -> bool:
        is_wide = shape[0] > 0 and shape[1] > self.has_counters
        return is_wide and self.initialiser.fits(shape[1]) and len(self.fills) == len(state)

    @property
    def filters(self) -> bool:
        return self.admit_count > 1 or self.admit_probability < 1
