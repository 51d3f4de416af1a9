"""Tries conversions of one model on the user's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...amp.hazards import CAUTION_CODES
from ...amp.plan import Context, Plan
from ...amp.planner import make_plan
from ...data.feeds import read_feeds
from ...execution.runtime import Runner, Runtime
from ...formats.arrays import read_arrays
from ...formats.tensors import Array
from ...formats.weights import Weights
from ...ir.edit import copy_program
from ...ir.model import Op, Program, Value
from ...ir.ports import has_trait
from ...options.convert import PrecisionOptions, Region
from ...passes.casts import apply_plan
from .agreement import OutputScorer, Scores, total, widened
from .boxes import Pair
from .inner_scores import Rankings


@dataclass(frozen=True)
class Conversion:
    """All that a plan is made from, and the runtime that judges it."""

    program: Program
    weights: Weights
    options: PrecisionOptions
    context: Context
    runtime: Runtime
    # The last conversion that `keeping` gave, since its plan is usually asked for again.
    _last: dict[tuple[Region, ...], "Conversion"] = field(
        default_factory=dict, init=False, compare=False
    )

    def keeping(self, regions: Sequence[Region]) -> "Conversion":
        if not regions:
            return self
        key = tuple(regions)
        if key not in self._last:
            self._last.clear()
            options = replace(self.options, region=(*self.options.region, *regions))
            self._last[key] = replace(self, options=options)
        return self._last[key]

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.program, self.options, self.context)

    def lowered(self) -> list[int]:
        """The numbers of the ops that it lowers."""
        return [number for op, number in self.program.numbered().items() if op in self.plan.low_ops]

    def gain(self) -> tuple[bool, bool]:
        """Whether it lowers any convolution or matmul, and any op at all."""
        low = self.plan.low_ops
        return any(has_trait(op, "contraction") for op in low), bool(low)

    def bolder(self) -> "Conversion | None":
        """With the convolutions and matmuls lowered that only caution keeps, if there are any."""
        regions = [
            Region(ops=str(number), white_list=(op.type,), reason="the inputs overrule a caution")
            for op, number in self.program.numbered().items()
            if has_trait(op, "contraction")
            and (reason := self.plan.reasons.get(op))
            and reason.code in CAUTION_CODES
        ]
        return self.keeping(regions) if regions else None

    def runner(self) -> Runner:
        return self.runtime.load(self.converted, self.weights)

    @cached_property
    def converted(self) -> Program:
        program = copy_program(self.program)
        apply_plan(program, make_plan(program, self.options, self.context))
        return program


def fp32_region(numbers: Sequence[int], reason: str) -> Region:
    ordered, spans = sorted(set(numbers)), list[list[int]]()
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return Region(ops=",".join(f"{a}-{b}" for a, b in spans), level="O0", reason=reason)


class Trials:
    """Runs on the input files, with the original's outputs for each kept on disk in `folder`."""

    def __init__(
        self, program: Program, scorer: OutputScorer, folder: Path, rankings: Rankings
    ) -> None:
        self._feeds, self._scorer, self._folder = program.feeds(), scorer, folder
        self._rankings = rankings
        self._expected: dict[Path, Path] = {}
        # For the conversions tried so far, by what each lowers.
        self._scores: dict[frozenset[Op | Value], dict[Path, Scores]] = {}

    def add(self, file: Path, expected: list[Array]) -> None:
        self._expected[file] = self._folder / f"{len(self._expected)}.npz"
        np.savez(self._expected[file], *map(widened, expected))

    def scores(
        self, conversion: Conversion, files: Iterable[Path]
    ) -> Iterator[tuple[Path, Scores]]:
        """No conversion runs twice on a file."""
        plan, runner = conversion.plan, None
        known = self._scores.setdefault(frozenset((*plan.low_ops, *plan.low_values)), {})
        for file in files:
            if file not in known:
                runner = runner or conversion.runner()
                known[file] = self.score(runner, file)
            yield file, known[file]

    def score(self, runner: Runner, file: Path) -> Scores:
        feeds = read_feeds(file, self._feeds)
        got, expected = runner.run(feeds), self._expected_on(file)
        return self._scorer.score(got, expected, self._rankings.of_changed(feeds, got, expected))

    def deviations(self, runner: Runner, file: Path) -> Pair | None:
        got = runner.run(read_feeds(file, self._feeds))
        return self._scorer.deviations(got, self._expected_on(file))

    def bound(
        self, conversion: Conversion, earlier: dict[Path, Scores], passes: Callable[[Scores], bool]
    ) -> tuple[Scores, Path | None]:
        """Scores the files of `earlier` in order, until one rules out a pass.

        Returns that file too, and then the scores as if the rest were flawless.
        """
        scores = {file: found.flawless() for file, found in earlier.items()}
        for file, found in self.scores(conversion, earlier):
            scores[file] = found
            if not passes(best := total(scores.values())):
                return best, file
        return best, None

    def _expected_on(self, file: Path) -> list[Array]:
        return list(read_arrays(self._expected[file]).values())
