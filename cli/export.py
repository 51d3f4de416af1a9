"""`ampify export`."""

from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.commands.export import ExportOptions, TensorReport
from ampify.core.report.units import size

from .console import common_options, console, labelled, print_json, warn
from .flags import PATH, GroupedCommand, flags_of, given

_SHOWN = 6


@click.command("export", cls=GroupedCommand, params=flags_of(ExportOptions), globbed=("--params",))
@click.argument("folder", metavar="DIR", type=PATH)
@common_options
def command(folder: Path, output: Path, **flags: Any) -> None:
    """Write a trained program as an inference model.

    DIR is the folder that convert wrote.

    \b
    Examples:
      ampify export model --params run -o served
      ampify export model --params trained.npz --fetch click -o served
    """
    report = core.export(folder, output=output, **given(flags)).report
    warn(report["warnings"])
    if console.json:
        print_json(report)
    rows = [*_rows("feeds", report["feeds"]), *_rows("fetches", report["fetches"])]
    console.fields([*rows, ("weights", size(report["weight_bytes"]))])
    for note in report["notes"]:
        console.line(f"Note: {note}")
    console.line(f"Wrote {output / report['files'][0]}", bold=True)


def _rows(label: str, tensors: list[TensorReport]) -> list[tuple[str, str]]:
    lines = [f"{each['name']}: {each['dtype']} {each['shape']}" for each in tensors[:_SHOWN]]
    return labelled(label, lines, len(tensors))
