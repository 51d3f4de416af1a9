"""What `convert` returns for one model."""

from dataclasses import dataclass
from pathlib import Path

from ...report.schema import Report


@dataclass(frozen=True)
class ConvertResult:
    """`report` is what report.json holds. `output` is None after a dry run or a failed gate.

    `left_out` are the files beside the program that the output does not carry.
    """

    report: Report
    output: Path | None
    failures: tuple[str, ...]
    left_out: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.failures
