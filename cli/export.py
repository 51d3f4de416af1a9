"""`ampify export`."""

from pathlib import Path

import click

from ampify import core
from ampify.core.commands.export import TensorReport
from ampify.core.report.units import size

from .console import common_options, console, labelled, print_json, warn
from .flags import PATH, repeating_flags

_SHOWN = 6


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, repeating_flags(self, args, ("--params",)))


@click.command("export", cls=_Command)
@click.argument("folder", metavar="DIR", type=PATH)
@click.option(
    "--params",
    required=True,
    multiple=True,
    type=PATH,
    help="A file of --save, a run or one of its checkpoints. Then each delta.",
)
@click.option("--fetch", multiple=True, metavar="NAMES", help="The results. [the prediction]")
@click.option("-o", "--output", required=True, type=PATH, metavar="OUT", help="The model's folder.")
@click.option("--client", type=int, metavar="N", help="Whose private parameters. [the first]")
@click.option("--force", is_flag=True, help="Replace an earlier export.")
@common_options
def command(
    folder: Path,
    params: tuple[Path, ...],
    fetch: tuple[str, ...],
    output: Path,
    client: int | None,
    force: bool,
) -> None:
    """Write a trained program as an inference model.

    \b
    Examples:
      ampify export main_amp --params trained.npz -o served
      ampify export main_amp --params run --fetch sigmoid_0.tmp_0 -o served
    """
    report = core.export(folder, params, output, fetch=fetch, client=client, force=force).report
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
