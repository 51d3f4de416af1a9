"""`ampify train`."""

from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.options import DEVICES
from ampify.core.report.units import counted
from ampify.core.training.result import TableCounts

from .console import (
    common_options,
    console,
    error,
    finish,
    labelled,
    print_json,
    terminal_progress,
    warn,
)
from .flags import PATH, GroupedCommand, Word, flag, group, repeating_flags
from .reading import reading_flags

_FLAGS = [
    *group(
        "Data",
        flag(
            "--data",
            multiple=True,
            metavar="DATA",
            help="Files, folders, globs, or module:function. [a PaddleRec job's]",
        ),
        *reading_flags(),
        flag("--id-column", metavar="NAME", help="Must agree between parties, row by row."),
        flag("--epochs", type=int, metavar="N", help="Passes over the data. [1, or up to --steps]"),
        flag("--shuffle", is_flag=True, help="Mix the files and the samples, as --seed says."),
        flag("--batch-size", type=int, metavar="N", help="Rows for each trainer and step. [64]"),
        flag("--steps", type=int, metavar="N", help="The step to stop at. [the data's end]"),
    ),
    *group(
        "Watching it learn",
        flag("--eval-data", multiple=True, metavar="DATA", help="Held-out data, as for --data."),
        flag("--eval-every", type=int, metavar="N", help="Steps between evaluations. [the end]"),
        flag("--score", metavar="NAME", help="The AUC's score. [what auc or the loss reads]"),
        flag("--label", metavar="NAME", help="The AUC's label. [likewise]"),
        flag("--log", type=PATH, help="Write a JSON line for each step and evaluation."),
    ),
    *group(
        "Parameters",
        flag(
            "--init",
            multiple=True,
            metavar="PATH",
            help="A saved file or checkpoint to start from, then deltas; or TABLE=DIR of fleet's.",
        ),
        flag("--grow", is_flag=True, help="Let --init be a smaller model's."),
        flag("--save", type=PATH, help="An .npz or .pdparams to write fp32 parameters to."),
        flag("--seed", type=int, metavar="N", help="For initialisers, dropout and --shuffle. [0]"),
    ),
    *group(
        "Hash tables",
        flag("--save-delta", type=PATH, help="As --save, with the rows changed since the last."),
        flag("--table-dir", type=PATH, metavar="DIR", help="Keep rows and their state on disk."),
        flag("--show-click-decay", metavar="F", help="Multiply both by F after the run. [1]"),
        flag("--evict-below", metavar="SCORE", help="Then evict the keys that score less."),
        flag("--evict-after-days", metavar="N", help="And those unseen for N days. A run is one."),
    ),
    *group(
        "Checkpoints",
        flag("--checkpoint", type=PATH, metavar="DIR", help="Keep the whole state there."),
        flag("--checkpoint-every", type=int, metavar="N", help="Steps between them. [100]"),
        flag("--keep-checkpoints", type=int, metavar="N", help="Keep the last N runs' ends. [5]"),
        flag("--resume", is_flag=True, help="Go on from the last checkpoint."),
        flag("--resume-from", type=int, metavar="STEP", help="Go back to that one, and on."),
        flag("--skip-unfinished", is_flag=True, help="Resume without files that were begun."),
        flag("--min-auc", metavar="F", help="Below it on --eval-data, exit 1 and undo the run."),
    ),
    *group(
        "A federated split",
        flag("--clients-per-round", type=int, metavar="N", help="Drawn by --seed. [as converted]"),
        flag("--client", type=int, metavar="N", help="Whose private parameters to --save. [0]"),
    ),
    *group(
        "Where it runs",
        flag("--device", type=Word(DEVICES), help="A CPU emulates low precision. [cpu]"),
        flag("--address", metavar="HOST:PORT", help="The Ray cluster for a split. [a local one]"),
        flag("--resources", multiple=True, metavar="ROLE=NAME:N", help="What a role asks Ray for."),
        flag("--max-restarts", type=int, metavar="N", help="Restarts after a lost role. [0]"),
        flag("--launch-barrier/--no-launch-barrier", help="Fleet's roles wait at start. [on]"),
        flag("--timeout", type=int, metavar="SECONDS", help="How long fleet's roles wait. [60]"),
    ),
]
_COMMON = (
    "--data",
    "--epochs",
    "--batch-size",
    "--eval-data",
    "--save",
    "--checkpoint",
    "--resume",
)


class _Command(GroupedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, repeating_flags(self, args, ("--eval-data", "--init")))


@click.command("train", cls=_Command, params=_FLAGS, common=_COMMON)
@click.argument("folder", metavar="DIR", type=PATH)
@click.argument("more_data", metavar="", nargs=-1)
@common_options
def command(folder: Path, more_data: tuple[str, ...], **flags: Any) -> None:
    """Train what convert wrote, split or not.

    \b
    Examples:
      ampify train main_amp --data data.npz --steps 200 --save trained.pdparams
      ampify train main_amp --data day1/ --shuffle --eval-data test/ --save trained.npz
      ampify train main_amp --data clicks:batches --checkpoint run --resume
    """
    # The shell turns `--data part-*` into several arguments.
    flags["data"] += more_data
    flags |= {name: flags[name] or None for name in ("eval_data", "resources")}
    from ampify.core.commands.train import Stopped

    try:
        result = core.train(folder, progress=terminal_progress(logs=True), **flags)
    except Stopped as stopped:
        warn(stopped.result.warnings)
        if console.json:
            print_json({**stopped.result.report, "exit_code": stopped.exit_code})
        error(str(stopped))
        raise click.exceptions.Exit(stopped.exit_code) from None
    warn(result.warnings)
    if console.json:
        print_json(result.report)
    # Of a fleet job's roles, a process may play just one.
    role = result.details.get("role") or ""
    trained = f"Trained {counted(len(result.losses), 'step')} in {result.seconds:.3g} s"
    console.line(f"Served as {role}" if role.startswith("server") else trained, bold=True)
    console.fields(_rows(result))
    if result.emulated:
        console.line("Note: low precision was emulated on the CPU, which says nothing of its speed")
    for note in result.notes:
        console.line(f"Note: {note}")
    for file in (flags["save"], flags["save_delta"]):
        if file and result.passed and role in ("", "trainer 0"):
            console.line(f"Wrote {file}", bold=True)
    finish(result.failures)


def _rows(result: core.TrainResult) -> list[tuple[str, str]]:
    rows = [("resumed at", f"step {result.first_step:,}")] if result.first_step else []
    if result.losses:
        rows.append(("loss", f"{result.losses[0]:.4g} -> {result.losses[-1]:.4g}"))
    if result.samples and result.seconds:
        rows.append(("speed", f"{result.samples / result.seconds:,.0f} samples/s"))
    if (hits := result.details.get("cache_hit_rate")) is not None:
        rows.append(("cache hit rate", f"{hits:.1%}"))
    if found := result.eval:
        rows.append(("eval loss", f"{found['loss']:.4g} on {counted(found['samples'], 'sample')}"))
        aucs = {name: f"{auc:.4f}" for name, auc in found["aucs"].items() if auc is not None}
        named = [f"{auc} ({name})" for name, auc in aucs.items()]
        rows += labelled("eval AUC", named if len(found["aucs"]) > 1 else [*aucs.values()])
    tables = result.details.get("tables", {})
    rows += labelled("hash tables", [_table(*item) for item in tables.items()][:8], len(tables))
    if result.loss_scale is not None:
        rows.append(("loss scale", f"{result.loss_scale:g}"))
    if result.loss_scale is not None or result.skipped_steps:
        rows.append(("skipped steps", f"{result.skipped_steps:,}"))
    return rows


def _table(name: str, counts: TableCounts) -> str:
    others = {"not yet admitted": counts["waiting"], "evicted": counts["evicted"]}
    more = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    return f"{name}: {counted(counts['rows'], 'key')}{more}"
