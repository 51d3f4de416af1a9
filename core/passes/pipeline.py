"""A training program on its way through the passes, which rewrite it in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..amp.plan import Reason
from ..analysis.graph import TrainingGraph, analyse
from ..ir.build import Builder
from ..ir.model import Op, Program, Value
from ..options.convert import ConvertOptions, LossScaleOptions, PrecisionOptions, UpdateOptions
from ..options.transforms import Transforms
from .state import State

Pass = Callable[["TrainingProgram"], None]

# Called after every pass. The tests add the type checker.
CHECKS: list[Pass] = []


@dataclass
class TrainingProgram:
    path: Path
    main: Program
    startup: Program
    precision: PrecisionOptions
    scaling: LossScaleOptions
    update_options: UpdateOptions
    # Whether it is on its way to being split between roles.
    is_split: bool
    # What is known of the stored tensors: the number that fills one, and its largest magnitude.
    numbers: Mapping[str, float] = field(default_factory=dict)
    peaks: Mapping[str, float] = field(default_factory=dict)
    # In a split, the gradient of each parameter that the servers update.
    sent: dict[str, Value] | None = None
    # The stored tensors that stay fp32 at any level.
    pinned: list[Value] = field(default_factory=list)
    # Those of --feature, fitted to its tables.
    transforms: Transforms = field(default_factory=dict)

    scales: bool = False
    has_low_ops: bool = False
    # The parameters that are now stored low.
    lowered: list[Value] = field(default_factory=list)
    reasons: dict[Op, Reason] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, path: Path, main: Program, startup: Program, options: ConvertOptions
    ) -> "TrainingProgram":
        """With those of the resolved `options` that the passes read."""
        is_split = options.split.splits
        return cls(
            path, main, startup, options.precision, options.scaling, options.update, is_split
        )

    @cached_property
    def graph(self) -> TrainingGraph:
        """A pass keeps this true, assigns a mended one, or calls `invalidate`."""
        graph = analyse(self.main)
        assert graph is not None
        return graph

    @cached_property
    def state(self) -> State:
        return State(Builder(self.main), self.startup)

    def invalidate(self) -> None:
        vars(self).pop("graph", None)

    def run(self, *passes: Pass) -> None:
        for step in passes:
            step(self)
            for check in CHECKS:
                check(self)
