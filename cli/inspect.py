"""`ampify inspect`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.commands.inspect import CheckpointEntry, InspectOptions
from ampify.core.errors import listed
from ampify.core.ir.conventions import CONVENTIONS
from ampify.core.ir.dtypes import SHORT
from ampify.core.report.schema import CastEntry, Inspection, Mention, OpEntry, Survey, Tensor
from ampify.core.report.survey import each_program
from ampify.core.report.units import counted

from .console import common_options, console, finish, labelled, print_json, warn
from .flags import PATH, GroupedCommand, flags_of
from .folder_summary import finish_folder, show_models, tell
from .summary import coverage_rows, section_rows, target_row

_TENSORS_SHOWN = 8
_READERS_SHOWN = 3


@dataclass(frozen=True)
class _Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@click.command("inspect", cls=GroupedCommand, params=flags_of(InspectOptions))
@click.argument("model", type=PATH)
@click.option("--ops", "with_ops", is_flag=True, help="List every op with its precision.")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["text", "markdown"], case_sensitive=False),
    default="text",
    help="markdown suits a pull-request comment.",
)
@common_options
def command(model: Path, with_ops: bool, layout: str, **flags: Any) -> None:
    """List a program's casts and precisions, and check its types.

    MODEL is a program file, a folder or .tar that holds one, or a folder of such models. Given
    train's --checkpoint folder, it lists the checkpoints. Nothing is written.

    \b
    Examples:
      ampify inspect det_amp --ops
      ampify inspect det_amp --max-casts 6 --min-coverage 0.9 --json
      ampify inspect run
    """
    result = core.inspect(model, **flags)
    if isinstance(result, core.InspectRunResult):
        if with_ops:
            cause = f"--ops is for a program, and {model} holds checkpoints."
            raise core.InputError(cause, "Leave the option out.")
        _show_run(str(model), result, layout)
        return
    if isinstance(result, core.FolderResult):
        tell(result)
        for name, one in result.models.items():
            if not isinstance(one, core.AmpifyError):
                _show(f"{name}/{one.report['program']}", one, with_ops, layout)
            elif layout == "markdown":
                _show_markdown(name, [], [], [one.cause])
            console.line()
        if layout == "text":
            console.line(f"{counted(len(result.models), 'model')} in {model}", bold=True)
            show_models(result, ("casts", "coverage"), _cells)
        finish_folder(result)
    warn(result.report["warnings"])
    if console.json:
        print_json({"passed": result.passed, "failures": result.failures, **result.report})
    _show(result.report["program"], result, with_ops, layout)
    finish(result.failures)


def _show(title: str, result: core.InspectResult, with_ops: bool, layout: str) -> None:
    if console.json:
        return
    facts, tables = _facts(result.report), _tables(result.report, with_ops)
    if layout == "markdown":
        _show_markdown(title, facts, tables, result.failures)
    else:
        _show_text(title, facts, tables)


def _show_run(title: str, result: core.InspectRunResult, layout: str) -> None:
    if console.json:
        print_json({"passed": True, "failures": [], **result.report})
    entries = result.report["checkpoints"]
    facts = [
        (label, f"step {entry['step']}")
        for entry in entries
        for label, is_used in (
            ("--resume takes", entry["resumed"]),
            ("export takes", entry["exported"]),
        )
        if is_used
    ]
    header = (
        "step",
        "status",
        "written",
        "data",
        "samples",
        "loss",
        "eval loss",
        "eval AUC",
        "folder",
    )
    tables = [_Table("Checkpoints", header, list(map(_checkpoint_row, entries)))]
    if layout == "markdown":
        _show_markdown(title, facts, tables, [])
    else:
        _show_text(title, facts, tables)


def _checkpoint_row(entry: CheckpointEntry) -> tuple[object, ...]:
    def shown(number: float | None, form: str) -> str:
        return "-" if number is None else format(number, form)

    held_out = entry["eval"] or {}
    return (
        entry["step"],
        entry["status"],
        (entry["time"] or "-").replace("T", " ").replace("+00:00", " UTC"),
        listed(entry["data"] or ["-"], 2),
        shown(entry["samples"], ","),
        shown(entry["loss"], ".4g"),
        shown(held_out.get("loss"), ".4g"),
        shown(held_out.get("auc"), ".4f"),
        entry["path"],
    )


def _cells(result: core.InspectResult) -> tuple[str, str]:
    return str(len(result.report["casts"])), f"{result.report['coverage']:.1%}"


def _tables(report: Inspection, with_ops: bool) -> list[_Table]:
    tables = []
    for survey in each_program(report):
        place = f" of {survey['program']}" if report["other_programs"] else ""
        own = [_casts(survey), _ops(survey)] if with_ops else [_casts(survey)]
        tables += [replace(table, title=table.title + place) for table in own]
    return [table for table in tables if table.rows]


def _facts(report: Inspection) -> list[tuple[str, str]]:
    faults, programs = len(report["type_faults"]), each_program(report)
    return [
        ("format", CONVENTIONS[report["format"]].title),
        target_row(report),
        ("ops", f"{sum(len(survey['ops']) for survey in programs):,}"),
        *_tensors("feeds", report["feeds"]),
        *_tensors("fetches", report["fetches"]),
        ("casts", str(sum(len(survey["casts"]) for survey in programs))),
        *coverage_rows(report),
        ("types", counted(faults, "fault") if faults else "sound"),
        *section_rows(report),
    ]


def _tensors(label: str, tensors: list[Tensor]) -> list[tuple[str, str]]:
    lines = [f"{t['name']} {t['dtype']} {t['shape']}" for t in tensors[:_TENSORS_SHOWN]]
    return labelled(label, lines, len(tensors))


def _mention(op: Mention | None) -> str:
    if op is None:
        return "-"
    return op["type"] if op["number"] is None else f"{op['number']} {op['type']}"


def _with_reasons(table: _Table, entries: Sequence[CastEntry | OpEntry]) -> _Table:
    if not any(entry["reason"] for entry in entries):
        return table
    reasons = (entry["reason"]["text"] if entry["reason"] else "" for entry in entries)
    rows = [(*row, reason) for row, reason in zip(table.rows, reasons, strict=True)]
    return _Table(table.title, (*table.header, "reason"), rows)


def _casts(report: Survey) -> _Table:
    rows = []
    for cast in report["casts"]:
        block, after = cast["place"]["block"], cast["place"]["after_op"]
        place = "start" if after is None else f"after op {after}"
        if block:
            place += f", block {block}"
        dtypes = " -> ".join(
            SHORT.get(str(dtype), str(dtype)) for dtype in (cast["from"], cast["to"])
        )
        readers = [_mention(op) for op in cast["readers"][:_READERS_SHOWN]]
        if more := len(cast["readers"][_READERS_SHOWN:]):
            readers.append(f"{more} more")
        rows.append((place, dtypes, cast["tensor"], _mention(cast["producer"]), ", ".join(readers)))
    table = _Table("Casts", ("place", "dtypes", "tensor", "producer", "readers"), rows)
    return _with_reasons(table, report["casts"])


def _ops(report: Survey) -> _Table:
    rows = [
        (op["number"], op["block"], op["type"], op["precision"] or "-", "".join(op["outputs"][:1]))
        for op in report["ops"]
    ]
    table = _Table("Ops", ("op", "block", "type", "precision", "result"), rows)
    return _with_reasons(table, report["ops"])


def _show_text(title: str, facts: list[tuple[str, str]], tables: list[_Table]) -> None:
    console.line(title, bold=True)
    console.fields(facts)
    for table in tables:
        console.line(table.title, bold=True)
        console.table(table.rows, table.header)


def _escaped(cell: object) -> str:
    """Text that Markdown will not take for markup, a mention, an issue or a link."""
    text = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(cell))
    text = text.replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[@#]|:(?=//)|(?<=www)\.", r"\g<0>&#8203;", text)


def _show_markdown(
    title: str, facts: list[tuple[str, str]], tables: list[_Table], failures: Sequence[str]
) -> None:
    def grid(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        for row in (header, ["---"] * len(header), *rows):
            console.line(f"| {' | '.join(map(_escaped, row))} |")

    console.line(f"### {_escaped(title)}: {'failed' if failures else 'passed'}")
    console.line()
    for failure in failures:
        console.line(f"- **{_escaped(failure)}**")
    if failures:
        console.line()
    if facts:
        grid(("", ""), facts)
    for table in tables:
        console.line()
        console.line(f"<details><summary>{_escaped(table.title)} ({len(table.rows)})</summary>")
        console.line()
        grid(table.header, table.rows)
        console.line()
        console.line("</details>")
