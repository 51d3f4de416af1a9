"""What a conversion produces: the rewritten programs, their report, and the caller's result."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from ...amp.plan import Reason
from ...files.output import Stage
from ...formats.weights import Weights
from ...ir.model import Op, Program
from ...options.config_file import options_table
from ...options.convert import ConvertOptions
from ...report.diff import Listing, keyed_listing, unified_diff
from ...report.document import SCHEMA_VERSION
from ...report.schema import Report, Sections
from ...report.survey import describe_all, each_program
from ...targets.auto import AUTO_RUNTIME
from .job import ConvertJob


class Rewrite(Struct):
    """What every kind of conversion hands back, to be checked, reported and written."""

    # By file name within the output.
    programs: dict[str, Program]
    reasons: dict[Op, Reason]
    # The options that repeat this conversion, with whatever was chosen on the way.
    options: ConvertOptions
    trains: bool = False
    # The input that each program was made from, where that has another name. For the diff.
    origins: dict[str, Path] = field(default_factory=dict)
    # Further files: small ones by their bytes, large ones by their names and a writer.
    files: dict[str, bytes] = field(default_factory=dict)
    streamed: list[str] = field(default_factory=list)
    stream: Callable[[Stage], None] | None = None
    # Further inputs, which must not be overwritten.
    read: list[Path] = field(default_factory=list)
    # An inference model's, as `stream` reads them.
    weights: Weights | None = None
    # The bytes of weights before and after.
    weight_bytes: tuple[int, int] | None = None
    # Further sections of report.json.
    sections: Sections = field(default_factory=Sections)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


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


def report_of(job: ConvertJob, rewrite: Rewrite, casts_before: int) -> Report:
    origins = {path.name: path for path in job.mains} | rewrite.origins
    mains = {n: program for n, program in rewrite.programs.items() if origins.get(n) in job.mains}
    surveys = describe_all(mains, rewrite.reasons)
    programs = each_program(surveys)
    ops = [op for survey in programs for op in survey["ops"]]
    bytes_before, bytes_after = rewrite.weight_bytes or (None, None)
    precisions = Counter(op["precision"] for op in ops if op["precision"])
    return {
        "schema_version": SCHEMA_VERSION,
        "model": job.name,
        "target": rewrite.options.precision.target,
        "target_runtime": AUTO_RUNTIME if job.candidate else job.target.runtime,
        "options": options_table(rewrite.options, rewrite.trains),
        "totals": {
            "ops": len(ops),
            "ops_by_precision": dict(sorted(precisions.items())),
            "casts_before": casts_before,
            "casts_after": sum(len(survey["casts"]) for survey in programs),
            "weight_bytes_before": bytes_before,
            "weight_bytes_after": bytes_after,
        },
        "notes": rewrite.notes,
        "warnings": rewrite.warnings,
        "files": [],
        "companions": [],
        **rewrite.sections,
        **surveys,
    }


def diff_of(rewrite: Rewrite, before: dict[Path, Listing]) -> str:
    by_name = {path.name: listing for path, listing in before.items()}
    parts = []
    for name, program in rewrite.programs.items():
        old = before[rewrite.origins[name]] if name in rewrite.origins else by_name.get(name, [])
        parts.append(unified_diff(name, old, keyed_listing(program)))
    return "".join(parts)
