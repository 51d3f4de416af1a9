"""`ampify train`."""

from pathlib import Path
from typing import Any, Literal

import click

from ampify import core
from ampify.core.options.train import TrainOptions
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
from .flags import PATH, GroupedCommand, flags_of, given

_COMMON = (
    "--data",
    "--epochs",
    "--shuffle",
    "--batch-size",
    "--eval-data",
    "--checkpoint",
    "--resume",
)

_METRICS: dict[str, Literal["loss", "auc", "gauc", "calibration", "rmse", "mae"]] = {
    "task loss": "loss",
    "eval AUC": "auc",
    "group AUC": "gauc",
    "calibration": "calibration",
    "RMSE": "rmse",
    "MAE": "mae",
}


@click.command(
    "train",
    cls=GroupedCommand,
    params=flags_of(TrainOptions),
    common=_COMMON,
    globbed=("--eval-data", "--init"),
)
@click.argument("folder", metavar="DIR", type=PATH)
@click.argument("more_data", metavar="", nargs=-1)
@common_options
def command(folder: Path, more_data: tuple[str, ...], **flags: Any) -> None:
    """Train the folder that convert wrote.

    \b
    Examples:
      ampify train model --data day1 --shuffle --eval-data test --checkpoint run
      ampify train model --data day2 --shuffle --checkpoint run --resume
      ampify train model --data data.npz --steps 200 --save trained.pdparams
    """
    # The shell turns `--data part-*` into several arguments.
    data = flags.pop("data") + more_data
    from ampify.core.commands.train import Stopped

    try:
        result = core.train(folder, data, progress=terminal_progress(logs=True), **given(flags))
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
    trained = f"Trained {counted(result.steps, 'step')} in {result.seconds:.3g} s"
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
    if (rounds := result.details.get("rounds")) is not None:
        rows.append(("rounds", f"{rounds:,}"))
    if (hits := result.details.get("cache_hit_rate")) is not None:
        rows.append(("cache hit rate", f"{hits:.1%}"))
    if found := result.eval:
        rows.append(("eval loss", f"{found['loss']:.4g} on {counted(found['samples'], 'sample')}"))
        for label, metric in _METRICS.items():
            tasks = {
                n: task[metric] for n, task in found["tasks"].items() if task[metric] is not None
            }
            if len(found["tasks"]) > 1:
                rows += labelled(label, [f"{value:.4f} ({name})" for name, value in tasks.items()])
            elif metric != "loss":
                rows += labelled(label, [f"{value:.4f}" for value in tasks.values()])
    if (best := result.details.get("best_step")) is not None:
        why = ", and stopped for want of gain" if result.details["stopped_early"] else ""
        rows.append(("best step", f"{best:,}: it ended on those weights{why}"))
    if (matched := result.details.get("matched_rows")) is not None:
        rows.append(("matched rows", f"{matched:,}"))
    if (leak := result.details.get("label_leak_auc")) is not None:
        rows.append(("label leak AUC", f"{leak:.3f} (0.5 is none)"))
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
