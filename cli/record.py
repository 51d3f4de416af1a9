"""`ampify record`."""

import sys
from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.commands.record import RecordOptions
from ampify.core.report.units import counted, size

from .console import common_options, console, print_json, warn
from .flags import GroupedCommand, flags_of, given


@click.command(
    "record",
    cls=GroupedCommand,
    params=flags_of(RecordOptions),
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@common_options
def command(words: tuple[str, ...], output: Path, **flags: Any) -> None:
    """Run your own Python command, and save what its models are fed.

    The feeds go to DIR/MODEL/*.npz, for --inputs DIR. The exit code is the command's.

    \b
    Examples:
      ampify record -o feeds -- python app.py photos/
      ampify convert models --inputs feeds
    """
    # Standard output is the command's, unless it must hold one JSON document.
    result = core.record(words, output, stdout=sys.stderr if console.json else None, **given(flags))
    warn(result.report["warnings"])
    if console.json:
        print_json(result.report)
    for model in result.report["models"]:
        if model["new_files"]:
            runs, total = counted(model["new_files"], "run"), size(model["bytes"])
            held = f"{counted(model['files'], 'file')}, {total}"
            console.aside(f"Recorded {runs} in {output / model['model']} ({held})")
    raise click.exceptions.Exit(result.exit_code)
