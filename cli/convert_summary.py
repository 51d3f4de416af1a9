"""A conversion in a few lines, for people."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ampify.core import ConvertResult, FolderResult
from ampify.core.report.choice import CANDIDATE_COLUMNS, candidate_rows
from ampify.core.report.grouping import kept_groups
from ampify.core.report.schema import Report
from ampify.core.report.units import counted, size

from .console import console
from .folder_summary import show_models
from .summary import coverage_rows, section_rows, target_row

_TYPES_SHOWN = 4
_FILES_SHOWN = 12


def show_conversion(result: ConvertResult, model: Path) -> None:
    report = result.report
    options = report["options"]
    console.line(f"Converted {report['model']} {_how(report)}", bold=True)
    rows = _total_rows(report)
    # A program that was meant to stay in float32 has no target to speak of, and lacks no coverage.
    if options["level"] != "O0" or report["contractions"]["low"]:
        rows = [target_row(report), *rows, *coverage_rows(report)]
    rows += section_rows(report)
    rows += _names_row("carried", report["companions"]) + _names_row("left out", result.left_out)
    console.fields(rows)
    _show_candidates(report)
    if options["level"] != "O0" and (kept := _kept_rows(report)):
        console.line("Stayed in float32", bold=True)
        console.table(kept)
    for note in report["notes"]:
        console.line(f"Note: {note}")
    _show_output(result.output)
    if result.output and "chosen" in report:
        console.line(f"{result.output / 'load.py'} loads {report['chosen']['file']}:")
        for line in report["chosen"]["code"].split("\n\n", 1)[1].splitlines():
            console.line(f"  {line}".rstrip())
    if _is_unchecked(report):
        _show_check(model, result.output)


def show_conversions(result: FolderResult[ConvertResult], model: Path) -> None:
    reports = {name: model.report for name, model in result.results.items()}
    count = counted(len(result.models), "model")
    first = next(iter(reports.values()), None)
    failed = len(result.models) - sum(model.passed for model in result.results.values())
    title = f"{failed} of {count} failed"
    if first and not failed:
        title = f"Converted {count} {_how(first)}"
    console.line(title, bold=True)
    show_models(result, ("weights", "casts", "coverage"), _cells)
    carried = [
        f"{name}/{file}" for name, report in reports.items() for file in report["companions"]
    ]
    rows = [target_row(first)] if first else []
    console.fields(rows + _names_row("carried", [*result.companions, *carried]))
    notes: dict[str, list[str]] = {}
    for name, report in reports.items():
        if sections := section_rows(report):
            console.line(name, bold=True)
            console.fields(sections)
        _show_candidates(report)
        for note in report["notes"]:
            notes.setdefault(note, []).append(name)
    for note, names in notes.items():
        console.line(f"Note on {', '.join(names)}: {note}")
    if result.output and first and "chosen" in first:
        console.line("The load.py beside each model loads it as it was timed.")
    _show_output(result.output)
    if any(map(_is_unchecked, reports.values())):
        _show_check(model, result.output)


def _is_unchecked(report: Report) -> bool:
    """Whether an inference model was lowered without data."""
    is_lowered = report["options"]["level"] != "O0"
    return is_lowered and not report.keys() & {"data", "chosen", "training", "split"}


def _show_check(model: Path, output: Path | None) -> None:
    if output:
        command = ["ampify", "verify", str(model), str(output), "--inputs", "DATA"]
        line = _as_typed(command)
        console.line(f"Only data can show an overflow or changed answers. To check: {line}")


def _as_typed(command: list[str]) -> str:
    if os.name != "nt":
        return shlex.join(command)
    from subprocess import list2cmdline

    return list2cmdline(command)


def _show_candidates(report: Report) -> None:
    if "candidates" in report:
        console.line(f"Candidates, on {counted(report['chosen']['threads'], 'thread')}", bold=True)
        console.table(candidate_rows(report), [word.lower() for word in CANDIDATE_COLUMNS])


def _cells(model: ConvertResult) -> list[str]:
    totals = dict(_total_rows(model.report))
    return [totals.get("weights", "-"), totals["casts"], f"{model.report['coverage']:.1%}"]


def _how(report: Report) -> str:
    if "chosen" in report:
        return "for this machine"
    options = report["options"]
    how = "with no change of precision" if options["level"] == "O0" else f"to {options['dtype']}"
    return f"{how} at {options['level']}"


def _total_rows(report: Report) -> list[tuple[str, str]]:
    totals = report["totals"]
    before, after = totals["weight_bytes_before"], totals["weight_bytes_after"]
    weights = [("weights", f"{size(before)} -> {size(after)}")] if before and after else []
    return [*weights, ("casts", f"{totals['casts_before']} -> {totals['casts_after']}")]


def _names_row(label: str, names: Sequence[str]) -> list[tuple[str, str]]:
    more = f" and {len(names) - _FILES_SHOWN} more" if len(names) > _FILES_SHOWN else ""
    return [(label, ", ".join(names[:_FILES_SHOWN]) + more)] if names else []


def _show_output(output: Path | None) -> None:
    console.line(f"Wrote {output}" if output else "Nothing was written", bold=True)


def _kept_rows(report: Report) -> list[tuple[str, str, str]]:
    rows = []
    for kept in kept_groups(report):
        common = kept.types.most_common(_TYPES_SHOWN)
        types = [name if count == 1 else f"{name} x{count}" for name, count in common]
        more = ", ..." if len(kept.types) > _TYPES_SHOWN else ""
        casts = f" (cost: {counted(kept.casts, 'cast')})" if kept.casts else ""
        rows.append((f"{kept.types.total():>4}", kept.title, ", ".join(types) + more + casts))
    return rows
