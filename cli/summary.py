"""A report in a few lines, for people."""

import math
from pathlib import Path

from ampify.core.report.grouping import kept_groups
from ampify.core.report.schema import Destination, Json, Report, Sections, Survey, Surveys
from ampify.core.report.survey import each_program
from ampify.core.report.units import counted, size

from .console import console, labelled
from .split_summary import split_rows
from .training_summary import training_rows

_TYPES_SHOWN = 4


def show_conversion(report: Report, output: Path | None) -> None:
    options, totals = report["options"], report["totals"]
    how = "with no change of precision" if options["level"] == "O0" else f"to {options['dtype']}"
    console.line(f"Converted {report['model']} {how} at {options['level']}", bold=True)
    rows = [("casts", f"{totals['casts_before']} -> {totals['casts_after']}")]
    before, after = totals["weight_bytes_before"], totals["weight_bytes_after"]
    if before and after:
        rows.insert(0, ("weights", f"{size(before)} -> {size(after)}"))
    console.fields([target_row(report), *rows, *coverage_rows(report), *section_rows(report)])
    if options["level"] != "O0" and (kept := _kept_rows(report)):
        console.line("Stayed in float32", bold=True)
        console.table(kept)
    for note in report["notes"]:
        console.line(f"Note: {note}")
    console.line(f"Wrote {output}" if output else "Nothing was written", bold=True)


def target_row(report: Destination) -> tuple[str, str]:
    return "target", f"{report['target']}: for {report['target_runtime']}"


def coverage_rows(report: Surveys) -> list[tuple[str, str]]:
    if any(cast["added"] for cast in report["casts"]) and not report["contractions"]["low"]:
        return [("coverage", "none: every convolution and matmul computes in float32")]
    programs = each_program(report) if report["other_programs"] else []
    parts = [f"{survey['program']}: {_coverage(survey)}" for survey in programs]
    return labelled("coverage", [_coverage(report), *parts])


def _coverage(report: Survey) -> str:
    low, total = report["contractions"]["low"], report["contractions"]["total"]
    if not total:
        return "the program has no convolutions or matmuls"
    return f"{report['coverage']:.1%} ({low} of {total} convolutions and matmuls)"


def section_rows(report: Sections) -> list[tuple[str, str]]:
    """A labelled line for each fact of the sections that only some reports have."""
    rows = training_rows(report["training"]) if report.get("training") else []
    rows += split_rows(report["split"]) if report.get("split") else []
    return rows + (_data_rows(report["data"]) if report.get("data") else [])


def _data_rows(data: Json) -> list[tuple[str, str]]:
    limit = f" (tolerance {data['tolerance']:g})" if data["tolerance"] else ""
    return [("error", f"{error_figure(data['error'])} on {counted(data['files'], 'file')}{limit}")]


def error_figure(error: float | None) -> str:
    return f"{error:.2e}" if error is not None and math.isfinite(error) else "unbounded"


def _kept_rows(report: Report) -> list[tuple[str, str, str]]:
    rows = []
    for kept in kept_groups(report):
        common = kept.types.most_common(_TYPES_SHOWN)
        types = [name if count == 1 else f"{name} x{count}" for name, count in common]
        more = ", ..." if len(kept.types) > _TYPES_SHOWN else ""
        casts = f" (cost: {counted(kept.casts, 'cast')})" if kept.casts else ""
        rows.append((f"{kept.types.total():>4}", kept.title, ", ".join(types) + more + casts))
    return rows
