"""Whether the original's outputs leave anything to compare, so that a pass means something."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...formats.tensors import Array
from .agreement import OutputScorer, widened
from .answers import Metric
from .boxes import has_boxes
from .measures import sample
from .output_kinds import SIGMOIDS, Output

_SAMPLE = 4096
_CONSTANT = 1e-6
_NEAR_LIMIT = 1e-3
# An output is saturated if no more than this share of it is away from its limits. Of a sound
# mask, only the edges are.
_FEW, _FEW_PIXELS = 0.05, 1e-4


@dataclass
class _Seen:
    """One output, over the files so far."""

    output: Output
    metric: Metric
    elements: int = 0
    finite: int = 0
    empty_files: list[Path | None] = field(default_factory=list)
    least: float = np.inf
    most: float = -np.inf
    first: Array | None = None
    varies_by_file: bool = False
    bounded: int = 0
    unsaturated: int = 0

    def add(self, file: Path | None, array: Array) -> None:
        if self.metric.name == "boxes" and not has_boxes(array):
            return
        finite = np.real(array[np.isfinite(array)])
        self.elements, self.finite = self.elements + array.size, self.finite + finite.size
        if not finite.size:
            if array.size:
                self.empty_files.append(file)
            return
        self.least = min(self.least, float(finite.min()))
        self.most = max(self.most, float(finite.max()))
        part = sample(finite, _SAMPLE)
        self.first = part if self.first is None else self.first
        self.varies_by_file |= not np.array_equal(part, self.first)
        if (distances := self._distances_to_limits(array)) is not None:
            self.bounded += distances.size
            self.unsaturated += int(np.count_nonzero(distances > _NEAR_LIMIT))

    def _distances_to_limits(self, array: Array) -> Array | None:
        if self.output.kind == "softmax" and self.metric.name in ("argmax", "ctc"):
            axis = int(self.metric.setting) if self.metric.name == "argmax" else -1
            return np.asarray(np.abs(1 - array.max(axis)))
        if self.output.kind in SIGMOIDS:
            return np.asarray(np.minimum(np.abs(array), np.abs(1 - array)))
        return np.asarray(np.abs(1 - np.abs(array))) if self.output.kind == "tanh" else None

    def weakness(self, files: int) -> str | None:
        if not self.elements:
            return "holds no box" if self.metric.name == "boxes" else "is empty"
        if self.output.follows_nms and self.metric.name != "boxes":
            return None  # counts and classes may well repeat
        if self.finite > 1 and self.most - self.least <= _CONSTANT * abs(self.most):
            return f"is constant, at {self.most:.3g}"
        few = _FEW_PIXELS if len(self.output.shape) > 3 else _FEW
        if self.bounded and self.unsaturated <= few * self.bounded:
            return f"is saturated: its {self.output.kind} is at its limits"
        if files - len(self.empty_files) > 1 and not self.varies_by_file:
            return "is constant: every file gives the same"
        return None


class Evidence:
    def __init__(self, scorer: OutputScorer) -> None:
        self._seen, self._files = list(map(_Seen, scorer.outputs, scorer.metrics)), 0

    def add(self, file: Path | None, expected: Sequence[Array]) -> None:
        self._files += 1
        for seen, array in zip(self._seen, expected, strict=True):
            seen.add(file, widened(array))

    def weak_places(self) -> list[int]:
        """The outputs that would be much the same after a wrong conversion."""
        return [place for place, seen in enumerate(self._seen) if seen.weakness(self._files)]

    def failures(self) -> list[str]:
        return [
            f"on these inputs the original's output {seen.output.name} is all NaN or infinite, "
            "so nothing was compared"
            for seen in self._seen
            if seen.elements and not seen.finite
        ]

    def warnings(self) -> Iterator[str]:
        compared = [seen for seen in self._seen if seen.finite or not seen.elements]
        if any(seen.finite < seen.elements for seen in compared):
            yield "the original's outputs hold NaN or infinity, which were not compared"
        for seen in compared:
            subject = f"the original's output {seen.output.name}"
            if files := seen.empty_files:
                more = f" and {len(files) - 1} more" if len(files) > 1 else ""
                yield f"{subject} is all NaN or infinite on {files[0]}{more}"
            if weakness := seen.weakness(self._files):
                yield f"on these inputs {subject} {weakness}, so a pass says little"
