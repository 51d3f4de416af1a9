"""`ampify convert`."""

from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.options.convert import (
    ConvertOptions,
)

from .console import common_options, console, finish, print_json, terminal_progress, warn
from .convert_summary import show_conversion, show_conversions
from .flags import PATH, GroupedCommand, flags_of, given
from .folder_summary import finish_folder, tell

_COMMON = ("--output", "--target", "--level", "--inputs", "--feature")


@click.command("convert", cls=GroupedCommand, params=flags_of(ConvertOptions), common=_COMMON)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=PATH)
@common_options
def command(models: tuple[Path, ...], **flags: Any) -> None:
    """Convert a model for a runtime, or a program for training.

    MODEL is a program file, a folder or .tar that holds one, a folder of such models, or a
    PaddleRec config.yaml, whose Python code is run.

    \b
    Examples:
      ampify convert det --target auto --inputs feeds
      ampify convert models --target cpu -o models_cpu
      ampify convert program --level O0 --feature C1..C26=hash -o model
      ampify convert config.yaml --level O0 --servers 2 --trainers 2 -o model
    """
    result = core.convert(models, progress=terminal_progress(logs=True), **given(flags))
    output = result.output and str(result.output)
    if isinstance(result, core.FolderResult):
        tell(result, {"output": output, "companions": result.companions})
        show_conversions(result, models[0])
        finish_folder(result)
    warn(result.report["warnings"])
    if console.json:
        outcome = {"passed": result.passed, "failures": result.failures, "output": output}
        print_json({**outcome, **result.report})
    show_conversion(result, models[0])
    finish(result.failures)
