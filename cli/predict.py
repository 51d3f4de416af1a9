"""`ampify predict`."""

from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.errors import listed
from ampify.core.options.predict import PredictOptions

from .console import common_options, console, print_json, terminal_progress, warn
from .flags import PATH, GroupedCommand, flags_of, given

_COMMON = ("--data", "--output", "--keep")


@click.command(
    "predict",
    cls=GroupedCommand,
    params=flags_of(PredictOptions),
    common=_COMMON,
    globbed=("--data",),
)
@click.argument("served", type=PATH)
@common_options
def command(served: Path, **flags: Any) -> None:
    """Score files with an exported model, in its runtime.

    SERVED is the folder that export wrote, or a conversion of it.

    \b
    Examples:
      ampify predict served --data day2/ -o scores.csv
      ampify predict served_onnx --data log.parquet --keep user,item -o scores.parquet
    """
    report = core.predict(served, progress=terminal_progress(logs=True), **given(flags)).report
    warn(report["warnings"])
    if console.json:
        print_json(report)
    console.fields(
        [
            ("runtime", report["runtime"]),
            ("rows", f"{report['rows']:,}"),
            ("columns", listed(report["columns"]) or "none"),
        ]
    )
    for note in report["notes"]:
        console.line(f"Note: {note}")
    if report["output"]:
        console.line(f"Wrote {report['output']}", bold=True)
