"""`ampify verify`."""

from pathlib import Path
from typing import Any, NoReturn

import click

from ampify import core
from ampify.core.options.verify import VerifyOptions
from ampify.core.report.units import counted, share
from ampify.core.report.verdict import InputsEntry, OutputEntry, PassesEntry, Verdict

from .console import common_options, console, finish, labelled, print_json, terminal_progress, warn
from .flags import (
    PATH,
    GroupedCommand,
    flags_of,
    given,
)
from .folder_summary import finish_folder, show_models, tell
from .summary import agreement_figure, error_figure, latency_rows

_SHOWN = 8
# The facts that a folder's summary gives of each model.
_COLUMNS = ("error", "agreement", "inputs", "latency", "speed")

_COMMON = ("--inputs", "--tolerance", "--min-agreement")


@click.command("verify", cls=GroupedCommand, params=flags_of(VerifyOptions), common=_COMMON)
@click.argument("original", type=PATH)
@click.argument("converted", type=PATH)
@common_options
def command(original: Path, converted: Path, **flags: Any) -> None:
    """Check that a conversion gives the original's answers.

    ORIGINAL and CONVERTED are each a model as for convert, or a folder of several. Needs Paddle.
    CONVERTED may also be an .onnx file or OpenVINO's .xml, whoever made it.
    A gpu conversion is emulated; those for other targets are run, and timed, in their runtimes.

    \b
    Examples:
      ampify verify det det_amp --inputs pages.npz
      ampify verify det det_int8.onnx --inputs pages.npz --tolerance 0.5
      ampify verify rec rec_amp --inputs lines --min-agreement 0.995
      ampify verify det det_amp --shape x=1,3,640,640 --tolerance 5e-3
    """
    result = core.verify(original, converted, progress=terminal_progress(), **given(flags))
    if isinstance(result, core.FolderResult):
        _finish_several(result, converted)
    warn(result.report["warnings"])
    if console.json:
        print_json(result.report)
    _show_verdict(result.passed, converted)
    if result.error is not None:
        console.fields(_facts(result.report))
    finish(result.failures)


def _show_verdict(passed: bool, converted: Path) -> None:
    verdict = "Passed" if passed else "Failed"
    console.line(f"{verdict}: {converted}", bold=True, fg="green" if passed else "red")


def _finish_several(result: core.FolderResult[core.VerifyResult], converted: Path) -> NoReturn:
    def facts(model: core.VerifyResult) -> dict[str, str]:
        return {} if model.error is None else dict(_facts(model.report))

    known = [facts(model) for model in result.results.values()]
    labels = [label for label in _COLUMNS if any(label in each for each in known)]
    errors = [model.error for model in result.results.values() if model.error is not None]
    shares = [model.agreement for model in result.results.values() if model.agreement is not None]
    tell(result, {"error": max(errors, default=None), "agreement": min(shares, default=None)})
    _show_verdict(result.passed, converted)
    show_models(result, labels, lambda m: [facts(m).get(label, "-") for label in labels])
    console.fields(labelled("run", sorted({each["run"] for each in known if "run" in each})))
    finish_folder(result)


def _facts(report: Verdict) -> list[tuple[str, str]]:
    how = "low precision emulated on the CPU" if report["emulated"] else f"on {report['device']}"
    if runtime := report.get("runtime"):
        how = f"in {runtime}, not emulated"
    if file := report.get("file"):
        how = f"{Path(file).name} in {runtime}, against the original in Paddle Inference"
    rows = [
        ("error", f"{error_figure(report['error'])} (tolerance {report['tolerance']:g})"),
        ("run", how),
        ("inputs", _inputs(report["inputs"])),
    ]
    if report["agreement"] is not None:
        metrics = [output["metric"] for output in report["outputs"]]
        least, is_default = report["min_agreement"], report["default_agreement"]
        figure = agreement_figure(report["agreement"], metrics, least, is_default)
        rows.insert(1, ("agreement", figure))
    if latency := report.get("latency"):
        rows += latency_rows(latency)
    if "gpu_passes" in report:
        rows.append(("GPU passes", _passes(report["gpu_passes"])))
    if "steps" in report:
        rows.append(("steps", f"{report['steps']} applied, {report['skipped_steps']} skipped"))
        rows.append(("loss error", error_figure(report["loss_error"])))
    worst = sorted(report["outputs"], key=lambda output: -output["error"])[:_SHOWN]
    return rows + labelled("outputs", list(map(_output, worst)))


def _passes(passes: PassesEntry) -> str:
    applied, fused = len(passes["applied"]), passes["fused_attentions"]
    line = f"{applied} of Paddle Inference's applied"
    if passes["missing"]:
        line += f" (this Paddle lacks {len(passes['missing'])})"
    if fused["original"]:
        line += f"; {fused['converted']} of {counted(fused['original'], 'attention')} still fused"
    return line


def _output(output: OutputEntry) -> str:
    line = f"{output['name']} {error_figure(output['error'])}"
    if "metric" not in output:
        return line
    answers = counted(output["answers"], "answer")
    line += f", {share(output['agreement'])} of {answers} by {output['metric']}"
    return f"{line}, {counted(output['near_ties'], 'near tie')}" if output["near_ties"] else line


def _inputs(inputs: InputsEntry) -> str:
    if inputs["seeded"] is None:
        return counted(inputs["files"], "file")
    shapes = [f"{name} {shape}" for name, shape in inputs["seeded"].items()]
    more = ", ..." if len(shapes) > _SHOWN else ""
    return ", ".join(["seeded", *shapes[:_SHOWN]]) + more
