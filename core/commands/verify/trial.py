"""What every kind of verification is given, and the checks that come before any run."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...data.seeding import Shapes
from ...formats.programs import source_line
from ...ir.dtypes import BF16, FP16
from ...ir.model import Block, Program
from ...options.train import ReadingOptions
from ...progress import Progress
from ...targets import Target
from ...targets.check import type_faults
from .exported import ExportedFile


@dataclass(frozen=True)
class Trial:
    """What to verify, and on what."""

    original: tuple[Path, Program]
    converted: tuple[Path, Program]
    params: Path | None
    inputs: Path | None
    shape: str | Sequence[str] | Shapes
    tolerance: float | None
    device: str
    progress: Progress
    target: Target
    # For training programs.
    steps: int | None = None
    batch_size: int | None = None
    init: Path | None = None
    # The folder of a split, whose trainer's program is then `converted`.
    split: Path | None = None
    reading: ReadingOptions = field(default_factory=ReadingOptions)
    # What is run in place of `converted`. If the file is alone, that is the original again.
    exported: ExportedFile | None = None

    def release_programs(self) -> None:
        """Empties both, so that they take no memory beside the copies that a child reads."""
        for _, program in (self.original, self.converted):
            program.body, program.inputs, program.source = Block(), [], None
        gc.collect()

    def tolerance_or(self, defaults: Mapping[str, float]) -> float:
        """`--tolerance`, or else the default for the conversion's dtype."""
        if self.tolerance is not None:
            return self.tolerance
        is_bfloat = any(value.dtype == BF16 for value in self.converted[1].values())
        if self.exported and self.exported.is_alone:
            is_bfloat = self.exported.has_bfloat16()
        return defaults[BF16 if is_bfloat else FP16]


def type_failures(path: Path, program: Program, target: Target | None = None) -> list[str]:
    numbers, failures = program.numbered(), []
    for fault in type_faults(program, target):
        line = source_line(fault.op) if fault.op else None
        failures.append(
            f"{path} is ill-typed: {fault.describe(numbers)}" + (f". From {line}" if line else "")
        )
    return failures


def folder_type_failures(folder: Path, programs: Mapping[str, Program]) -> list[str]:
    return [f for name, program in programs.items() for f in type_failures(folder / name, program)]
