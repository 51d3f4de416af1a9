"""A report in a few lines, for people."""

import math

from ampify.core.report.schema import DataSection, Destination, Sections, Survey, Surveys
from ampify.core.report.sections import TrainingSection
from ampify.core.report.survey import each_program
from ampify.core.report.units import counted, share
from ampify.core.report.verdict import Latency, no_gain

from .console import labelled
from .split_summary import split_rows


def target_row(report: Destination) -> tuple[str, str]:
    return "target", f"{report['target']}: for {report['target_runtime']}"


def coverage_rows(report: Surveys) -> list[tuple[str, str]]:
    if any(cast["added"] for cast in report["casts"]) and not report["contractions"]["low"]:
        return [("coverage", "none: every convolution and matmul computes in float32")]
    programs = each_program(report) if report["other_programs"] else []
    parts = [f"{survey['program']}: {_coverage(survey)}" for survey in programs]
    return labelled("coverage", [_coverage(report), *parts])


def _coverage(report: Survey) -> str:
    low, total = report["contractions"]["low"], report["contractions"]["total"]
    if not total:
        return "the program has no convolutions or matmuls"
    return f"{report['coverage']:.1%} ({low} of {total} convolutions and matmuls)"


def section_rows(report: Sections) -> list[tuple[str, str]]:
    """A labelled line for each fact of the sections that only some reports have."""
    rows = _training_rows(report["training"]) if report.get("training") else []
    rows += split_rows(report["split"]) if report.get("split") else []
    if chosen := report.get("chosen"):
        rows.append(("chosen", f"{chosen['file']}, for {chosen['title']}"))
    return rows + (_data_rows(report["data"]) if report.get("data") else [])


def _training_rows(training: TrainingSection) -> list[tuple[str, str]]:
    ops, scaling = training["ops"], training["loss_scaling"]
    parameters = counted(training["parameters"], "parameter")
    if sparse := training["sparse_parameters"]:
        parameters += f" ({len(sparse)} sparse)"
    extras = [word for word in ("clipping", "decay") if ops[word]]
    optimizers = ", ".join([*training["optimizers"], *extras]) or "no optimizer"
    rows = [
        ("loss", training["loss"] or "not found"),
        ("passes", f"{ops['forward']:,} forward ops, {ops['backward']:,} backward"),
        ("update", f"{parameters}; {optimizers}"),
    ]
    if training["master_weights"]:
        rows.append(("master weights", f"{len(training['master_weights']):,}"))
    if scaling:
        freeze = f"; {scaling['stop_update']} freezes it" if scaling["stop_update"] else ""
        rows.append(("loss scaling", f"{scaling['mode']}, in {scaling['scale']}{freeze}"))
    if training["step_counter"]:
        rows.append(("schedule", f"counts updates in {training['step_counter']}"))
    return rows


def _data_rows(data: DataSection) -> list[tuple[str, str]]:
    limit = f" (tolerance {data['tolerance']:g})" if data["tolerance"] else ""
    rows = [("error", f"{error_figure(data['error'])} on {counted(data['files'], 'file')}{limit}")]
    if "agreement" in data:  # an older report has none
        least, is_default = data["min_agreement"], data.get("default_agreement", False)
        figure = agreement_figure(data["agreement"], data["metrics"], least, is_default)
        rows.append(("agreement", figure))
    if held := data.get("held_out"):
        figures = f"error {error_figure(held['error'])}, agreement {share(held['agreement'])}"
        rows.append(("held out", f"{figures} on {held['files']} of those files"))
    if latency := data.get("latency"):
        rows += [("run", f"in {data['runtime']}, not emulated"), *latency_rows(latency)]
    return rows


def latency_rows(latency: Latency) -> list[tuple[str, str]]:
    before, after = latency["original_ms"], latency["converted_ms"]
    figure = f"{before:g} ms -> {after:g} ms on one thread ({before / after:.2f}x)"
    if remark := no_gain(latency):
        return [("latency", figure), ("speed", remark)]
    if same := latency.get("float32_ms"):
        return [
            ("latency", figure),
            ("speed", f"{same / after:.2f}x that of float32 in its runtime"),
        ]
    return [("latency", figure)]


def agreement_figure(
    agreement: float, metrics: list[str], least: float | None, is_default: bool
) -> str:
    aside = ", near ties and chance aside" if is_default and agreement < (least or 0) else ""
    limit = "" if least is None else f" (at least {share(least)}{aside})"
    return f"{share(agreement)} by {', '.join(dict.fromkeys(metrics))}{limit}"


def error_figure(error: float | None) -> str:
    return f"{error:.2e}" if error is not None and math.isfinite(error) else "unbounded"
