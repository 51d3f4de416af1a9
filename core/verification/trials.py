"""Tries conversions of one model on the user's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..amp.plan import Context, Plan
from ..amp.planner import make_plan
from ..data.feeds import read_feeds
from ..execution.executor import ExecutorRunner
from ..execution.runtime import Runner, Runtime
from ..formats.arrays import read_arrays
from ..formats.tensors import Array
from ..formats.weights import Weights
from ..ir.edit import copy_program
from ..ir.model import Program
from ..options import ConvertOptions, Region
from ..passes.casts import apply_plan
from .measures import deviation, error, flaw, sample

_DEVIATION_SAMPLE = 2**18


@dataclass(frozen=True)
class Conversion:
    """All that a plan is made from."""

    program: Program
    weights: Weights
    options: ConvertOptions
    context: Context
    # What judges it, in place of the executor.
    runtime: Runtime | None = None

    def keeping(self, regions: Sequence[Region]) -> "Conversion":
        options = replace(self.options, region=(*self.options.region, *regions))
        return replace(self, options=options)

    def plan(self) -> Plan:
        return make_plan(self.program, self.options, self.context)

    def lowered(self) -> list[int]:
        """The numbers of the ops that it lowers."""
        low = self.plan().low_ops
        return [number for op, number in self.program.numbered().items() if op in low]

    def runner(self) -> Runner:
        return (self.runtime.load if self.runtime else ExecutorRunner)(
            self.converted(), self.weights
        )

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
    """The input files, with the original's outputs for each kept on disk in `folder`."""

    def __init__(self, program: Program, folder: Path) -> None:
        self._feeds, self._folder = program.feeds(), folder
        # The file that last did worst comes first, since it is the likeliest to fail again.
        self._cases: list[tuple[Path, Path]] = []

    def add(self, file: Path, expected: list[Array]) -> None:
        saved = self._folder / f"{len(self._cases)}.npz"
        np.savez(saved, *(a.astype(np.float32) if a.dtype.kind == "V" else a for a in expected))
        self._cases.append((file, saved))

    def error(self, runner: Runner, give_up_above: float = math.inf) -> float:
        worst, worst_case = 0.0, self._cases[0]
        for case in self._cases:
            found = max((error(*pair) for pair in self._outputs(runner, case)), default=0.0)
            if found > worst:
                worst, worst_case = found, case
            if worst > give_up_above:
                break
        if worst > give_up_above:
            self._cases.sort(key=lambda case: case is not worst_case)
        return worst

    def deviation(self, runner: Runner) -> Array | None:
        """A vector whose norm is about the error on the worst file; None if that is infinite."""
        parts = []
        for got, expected in self._outputs(runner, self._cases[0]):
            if flaw(got, expected) or not np.isfinite(whole := deviation(got, expected)).all():
                return None
            part = sample(whole, _DEVIATION_SAMPLE)
            parts.append(part * math.sqrt(whole.size / max(part.size, 1)))
        return np.concatenate(parts)

    def _outputs(self, runner: Runner, case: tuple[Path, Path]) -> list[tuple[Array, Array]]:
        got = runner.run(read_feeds(case[0], self._feeds))
        return list(zip(got, read_arrays(case[1]).values(), strict=True))
