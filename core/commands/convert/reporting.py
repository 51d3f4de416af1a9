"""A conversion as report.json and report.diff describe it."""

from collections import Counter
from pathlib import Path

from ...options.config_file import options_table
from ...report.diff import Listing, keyed_listing, unified_diff
from ...report.document import SCHEMA_VERSION
from ...report.schema import Report
from ...report.survey import describe_all, each_program
from ...targets.auto import AUTO_RUNTIME
from .job import Job
from .rewrite import Rewrite


def report_of(job: Job, rewrite: Rewrite, casts_before: int) -> Report:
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
