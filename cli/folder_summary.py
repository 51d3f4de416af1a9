"""One summary and one exit code for a folder of several models."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import click

from ampify.core import AmpifyError
from ampify.core.commands.model_folders import FolderResult, R

from .console import console, error, print_json, warn


def tell(result: FolderResult[R], more: Mapping[str, object] | None = None) -> None:
    """The warnings, and the JSON with `more` keys."""
    report = result.report
    warn(report["warnings"])
    if console.json:
        print_json({**(more or {}), **report})


def show_models(
    result: FolderResult[R], header: Sequence[str], cells: Callable[[R], Sequence[str]]
) -> None:
    rows = []
    for name, model in result.models.items():
        if isinstance(model, AmpifyError):
            rows.append((name, "failed", *["-"] * len(header)))
        else:
            rows.append((name, "failed" if model.failures else "ok", *cells(model)))
    console.table(rows, ("model", "result", *header))


def finish_folder(result: FolderResult[R]) -> NoReturn:
    for failure in result.failures:
        cause, _, remedy = failure.partition("\n")
        error(cause, remedy)
    raise click.exceptions.Exit(result.exit_code)
