"""How far a conversion's steps are from the original's, and whether that is too far."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...formats.tensors import Array
from ...report.units import counted

# One parameter may be this many tolerances away: it has fewer values to average rounding over.
_ONE_PARAMETER = 10
# But never so far that a lost gradient, which is 1, or a shard's second update would pass.
_MOST_FOR_GRADIENT, _MOST_FOR_UPDATE = 0.9, 0.25
# A smaller share of all gradients is rounding noise, as that of a bias before a batch norm is.
_NOISE = 1e-5
_CHUNK = 2**18
_MASTER_GRAD = (
    "float16 loses gradients this small once they are unscaled: convert the original again"
)


@dataclass
class Deviation:
    """The distance from the original's tensors, and their size, as norms over all steps."""

    apart: float = 0.0
    size: float = 0.0

    def add(self, expected: Array, got: Array) -> None:
        self._add(expected - got, expected)

    def add_change(self, before: Array, expected: Array, got: Array) -> None:
        """A value's last bit is no error, though a small update may be no larger."""
        for old, wanted, new in _moved(before, expected, got):
            differs = wanted != new
            apart = np.abs(wanted[differs] - new[differs]) - np.spacing(np.abs(wanted[differs]))
            self._add(np.maximum(apart, 0), wanted - old)

    def _add(self, apart: Array, size: Array) -> None:
        self.apart = math.hypot(self.apart, _norm(apart))
        self.size = math.hypot(self.size, _norm(size))

    @property
    def error(self) -> float:
        if not self.size:
            return math.inf if self.apart else 0.0
        share = self.apart / self.size
        return math.inf if math.isnan(share) else share


def _moved(before: Array, expected: Array, got: Array) -> Iterator[list[Array]]:
    """The elements that either step changed, in chunks. In a table, they are few."""
    flat = [np.ravel(array) for array in (before, expected, got)]
    for start in range(0, before.size, _CHUNK):
        old, wanted, new = parts = [array[start : start + _CHUNK] for array in flat]
        places = np.flatnonzero((old != wanted) | (old != new))
        if places.size:
            yield [part[places] for part in parts]


def _norm(array: Array) -> float:
    flat = np.ravel(array)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _total(parts: Iterable[Deviation]) -> Deviation:
    own = list(parts)
    return Deviation(math.hypot(*(p.apart for p in own)), math.hypot(*(p.size for p in own)))


def _by_name() -> dict[str, Deviation]:
    return defaultdict(Deviation)


@dataclass
class TrainingComparison:
    emulated: bool
    gradients: dict[str, Deviation] = field(default_factory=_by_name)
    updates: dict[str, Deviation] = field(default_factory=_by_name)
    # The changes of all else that the update stores, by the optimizers' port or by name.
    state: dict[str, Deviation] = field(default_factory=_by_name)
    # Of the original and the conversion, in each step that was applied.
    losses: list[tuple[float, float]] = field(default_factory=list)
    skipped: int = 0
    # The parameters whose gradients are unscaled in float16.
    underflowing: set[str] = field(default_factory=set)
    # The parameters that ended as something else than their master weight, rounded.
    stale: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def error(self) -> float:
        parts = [
            _total(self.gradients.values()),
            _total(self.updates.values()),
            *self.state.values(),
        ]
        return max(part.error for part in parts) if self.losses else math.inf

    @property
    def loss_error(self) -> float:
        apart = math.hypot(*(old - new for old, new in self.losses))
        size = math.hypot(*(old for old, _ in self.losses))
        return apart / size if size else apart

    def parameter_errors(self) -> dict[str, float]:
        errors = dict.fromkeys((*self.updates, *self.gradients), 0.0)
        for parts in map(self._above_noise, (self.updates, self.gradients)):
            errors |= {name: max(errors[name], part.error) for name, part in parts.items()}
        return errors

    def failures(self, tolerance: float) -> Iterator[str]:
        if not self.losses:
            yield (
                "every step overflowed and was skipped; "
                "give more --steps, or convert with a lower --init-loss-scaling"
            )
            return
        over = f"over {counted(len(self.losses), 'step')}"
        if found := self._excess(self.gradients, tolerance, _MOST_FOR_GRADIENT):
            yield f"{over} the gradients {found[0]}"
        if found := self._excess(self.updates, tolerance, _MOST_FOR_UPDATE):
            hint = f"; {_MASTER_GRAD}" if found[1] in self.underflowing else ""
            yield f"{over}, updated from the same gradients, the weights {found[0]}{hint}"
        elif wrong := [name for name, part in self.state.items() if part.error > tolerance]:
            hint = f"; {_MASTER_GRAD}" if self.underflowing else ""
            error = f"an error of {self.state[wrong[0]].error:.3g}, above {tolerance:g}"
            yield f"{over}, updated from the same gradients, the state {wrong[0]} has {error}{hint}"
        if self.stale:
            yield f"{self.stale[0]} is stale: it is not its master weight, rounded"
        if not self.loss_error <= tolerance:
            yield f"the losses have an error of {self.loss_error:.3g}, above {tolerance:g}"

    def _excess(
        self, parts: Mapping[str, Deviation], tolerance: float, most: float
    ) -> tuple[str, str] | None:
        """What is too far, for all parameters together or for one, and the parameter to blame."""
        if (error := _total(parts.values()).error) > tolerance:
            name = max(parts, key=lambda name: parts[name].apart)
            return (
                f"have an error of {error:.3g}, above {tolerance:g}; the furthest is {name}",
                name,
            )
        limit = max(tolerance, min(_ONE_PARAMETER * tolerance, most))
        for name, part in self._above_noise(parts).items():
            if part.error > limit:
                return f"of {name} have an error of {part.error:.3g}, above {limit:g}", name
        return None

    def _above_noise(self, parts: Mapping[str, Deviation]) -> dict[str, Deviation]:
        noise = _NOISE * _total(self.gradients.values()).size
        idle = {name for name, gradient in self.gradients.items() if gradient.size < noise}
        return {name: part for name, part in parts.items() if name not in idle}
