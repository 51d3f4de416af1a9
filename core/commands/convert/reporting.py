"""A conversion as report.json and report.diff describe it."""

from collections import Counter
from pathlib import Path

from ...config import options_table
from ...formats.folders import model_name
from ...report.diff import Listing, keyed_listing, unified_diff
from ...report.document import SCHEMA_VERSION
from ...report.survey import Json, describe
from .job import Job
from .rewrite import Rewrite


def report_of(job: Job, rewrite: Rewrite, casts_before: int) -> Json:
    name, program = next(iter(rewrite.programs.items()))
    survey = describe(program, rewrite.reasons)
    bytes_before, bytes_after = rewrite.weight_bytes or (None, None)
    precisions = Counter(op["precision"] for op in survey["ops"] if op["precision"])
    return {
        "schema_version": SCHEMA_VERSION,
        "model": model_name(job.path),
        "program": name,
        "options": options_table(rewrite.options, rewrite.trains),
        "totals": {
            "ops": len(survey["ops"]),
            "ops_by_precision": dict(sorted(precisions.items())),
            "casts_before": casts_before,
            "casts_after": len(survey["casts"]),
            "weight_bytes_before": bytes_before,
            "weight_bytes_after": bytes_after,
        },
        "notes": rewrite.notes,
        "warnings": rewrite.warnings,
        "files": [],
        **rewrite.sections,
        **survey,
    }


def diff_of(rewrite: Rewrite, before: dict[Path, Listing]) -> str:
    by_name = {path.name: listing for path, listing in before.items()}
    parts = []
    for name, program in rewrite.programs.items():
        old = before[rewrite.origins[name]] if name in rewrite.origins else by_name.get(name, [])
        parts.append(unified_diff(name, old, keyed_listing(program)))
    return "".join(parts)
