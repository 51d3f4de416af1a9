"""The part of the page that reads without scripts."""

import json
import math
from collections import Counter

from ...ir.dtypes import FP32, LOW
from ..choice import CANDIDATE_COLUMNS, candidate_rows
from ..schema import DataSection, FusionEntry, Report, Tensor
from ..sections import SplitSection
from ..survey import each_program
from ..units import counted, share, size
from .decisions import Decisions
from .markup import Html, facts, joined, listed, meter, section, table, tag
from .opening import asks_for_low, computes_low, opening
from .training import objectives_section, split_section, training_section


def heading(report: Report) -> Html:
    options = report["options"]
    flags = f"--level {options['level']}"
    if asks_for_low(report):
        flags = f"--target {report['target']} --dtype {options['dtype']} {flags}"
    if "chosen" in report:
        flags = "--target auto"
    lead = tag("p", tag("code", report["program"]), " with ", tag("code", flags), class_="muted")
    return joined([tag("h1", report["model"]), lead])


def links(report: Report) -> Html:
    """To the sections that only some reports have."""
    roles = "Servers" if "split" in report and report["split"]["servers"] else "Parties"
    sections = [
        ("choice", "Choice", report.get("chosen")),
        ("fusions", "Fusions", report.get("fusions")),
        ("training", "Training", report.get("training") or report.get("objectives")),
        ("split", roles, report.get("split")),
    ]
    return joined(tag("a", text, href=f"#{name}") for name, text, found in sections if found)


def summary(report: Report, decisions: Decisions) -> Html:
    messages = [("Warning", text) for text in report["warnings"]]
    messages += [("Note", text) for text in report["notes"]]
    return joined(
        [
            opening(report),
            tag("div", *_figures(report), class_="figures"),
            _choice(report) if "chosen" in report else "",
            _extremes(report),
            *(tag("p", tag("b", kind), " ", text, class_=kind.lower()) for kind, text in messages),
            _settings(report),
            decisions.section(),
            _fusions(report.get("fusions", [])),
            training_section(report["training"]) if "training" in report else "",
            objectives_section(report.get("objectives", []), report["options"]),
            split_section(report["split"]) if "split" in report else "",
        ]
    )


def _figure(label: str, value: str, detail: str, part: float | None = None) -> Html:
    parts = [tag("span", label, class_="label"), tag("strong", value), tag("small", detail)]
    return tag("div", *parts, "" if part is None else meter(part))


def _figures(report: Report) -> list[Html]:
    """Only those that mean something for this kind of conversion."""
    figures = []
    before, after = report["totals"]["weight_bytes_before"], report["totals"]["weight_bytes_after"]
    if before and after and before != after:
        change = f"{size(abs(before - after))} {'more' if after > before else 'saved'}"
        detail = f"{size(before)} before: {change}"
        figures.append(_figure("Weights", size(after), detail, min(after / before, 1)))
    if "split" in report:
        figures += _split_figures(report["split"])
    if computes_low(report):
        figures += _precision_figures(report)
    return [*figures, *_measured(report["data"])] if "data" in report else figures


def _split_figures(split: SplitSection) -> list[Html]:
    traffic = split["traffic"]
    when = "a step" if traffic["every"] == 1 else counted(traffic["every"], "step")
    moved = sum(channel["bytes"] for channel in split["channels"])
    detail = f"at most, between all roles in {when} at batch {traffic['batch']:,}"
    if len(split["roles"]) == len(split["servers"]) + 1:
        moved = traffic["pull_bytes"] + traffic["push_bytes"]
        detail = f"at most, for one trainer in {when} at batch {traffic['batch']:,}"
    figures = [_figure("Traffic", size(moved), detail)]
    if held := [server["bytes"] for server in split["servers"]]:
        detail = f"with the optimizer's state; {size(max(held))} on the fullest"
        figures.append(_figure("On the servers", size(sum(held)), detail))
    return figures


def _precision_figures(report: Report) -> list[Html]:
    figures = []
    low, total = report["contractions"]["low"], report["contractions"]["total"]
    if total:
        detail = f"{low:,} of {total:,} convolutions and matmuls"
        figures.append(_figure("Coverage", f"{low / total:.1%}", detail, low / total))
    # The same ops as in the tables below, which also list those that ampify added.
    added = [op["precision"] for s in each_program(report) for op in s["added_ops"]]
    counts = Counter(report["totals"]["ops_by_precision"]) + Counter(filter(None, added))
    low, total = sum(counts[dtype] for dtype in LOW), counts.total()
    detail = f"of {total:,} that handle floats; {counts[FP32]:,} are float32"
    label = f"Ops in {report['options']['dtype']}"
    figures.append(_figure(label, f"{low:,}", detail, low / total if total else None))
    detail = f"{report['totals']['casts_before']:,} before"
    return [*figures, _figure("Casts", f"{report['totals']['casts_after']:,}", detail)]


def _measured(data: DataSection) -> list[Html]:
    detail = f"the worst on {counted(data['files'], 'input file')}"
    if data["tolerance"]:
        detail += f", with a tolerance of {data['tolerance']:g}"
    how = f"run in {data['runtime']}" if data["runtime"] else "emulated"
    by = f"of the answers, by {', '.join(dict.fromkeys(data['metrics']))}"
    figures = [
        _figure("Output error", _scientific(data["error"]), f"{detail}, {how}"),
        _figure("Agreement", share(data["agreement"]), by, data["agreement"]),
    ]
    if latency := data["latency"]:
        before, after = latency["original_ms"], latency["converted_ms"]
        detail = f"{before:g} ms before, on one thread: {before / after:.2f} times the speed"
        figures.append(_figure("Latency", f"{after:g} ms", detail))
    return figures


def _choice(report: Report) -> Html:
    chosen, parts = report["chosen"], []
    if "candidates" in report:
        name, *figures, outcome = CANDIDATE_COLUMNS
        header = [name, *(f"#{title}" for title in figures), outcome]
        parts.append(tag("p", f"Each was timed on {counted(chosen['threads'], 'thread')}."))
        parts.append(table(header, candidate_rows(report)))
    lines = [joined([line, Html("\n")]) for line in chosen["code"].splitlines()]
    parts += [tag("p", "To load it, as load.py does:"), tag("pre", tag("code", *lines))]
    return section("choice", "The choice of runtime", joined(parts))


def _extremes(report: Report) -> Html:
    """The ops at which the data showed the largest value and the largest error."""
    measures = report["data"]["ops"] if "data" in report else []
    # A magnitude that is not finite is null once stored; an error is null where none was taken.
    values = {m["number"]: math.inf if m["largest"] is None else m["largest"] for m in measures}
    errors = {m["number"]: m["error"] for m in measures if m["error"]}

    def highest(found: dict[int, float]) -> Html:
        number = max(found, key=found.__getitem__)
        op = tag("a", f"op {number} {report['ops'][number]['type']}", href=f"#op={number}")
        return joined([op, f", at {_scientific(found[number])}"])

    rows = [("Largest value", highest(values))] if values else []
    if errors:
        basis = (
            "An estimate from a sample of the first file, emulated. It shows where error arises; "
            "the output error above is the one that counts, and may be larger."
        )
        rows.append(("Least exact op", joined([highest(errors), tag("small", basis)])))
    return facts(rows) if rows else Html()


def _scientific(number: float | None) -> str:
    """As the page's scripts write numbers."""
    if number is None or not math.isfinite(number):
        return "not finite"
    digits, power = f"{number:.1e}".split("e")
    return f"{digits}e{int(power):+}"


def _fusions(fusions: list[FusionEntry]) -> Html:
    """A row for each pattern and fate."""
    groups: dict[tuple[str, str | None], list[Html]] = {}
    for fusion in (fusion for fusion in fusions if fusion["ops"]):
        first, last = fusion["ops"][0], fusion["ops"][-1]
        link = tag("a", f"{first} to {last}", href=f"#op={first}")
        groups.setdefault((fusion["pattern"], fusion["why"]), []).append(link)
    rows = [
        [f"{len(places):,}", pattern, f"No: {why}" if why else "Yes", listed(places)]
        for (pattern, why), places in groups.items()
    ]
    found = table(["#Times", "Pattern", "Still fused", "Ops"], rows)
    return section("fusions", "What the runtime fuses", found) if rows else Html()


def _tensors(tensors: list[Tensor]) -> str:
    def typed(tensor: Tensor) -> str:
        dims = ",".join("?" if dim < 0 else str(dim) for dim in tensor["shape"])
        return f"{tensor['name']}: {tensor['dtype']}[{dims}]"

    return listed([typed(tensor) for tensor in tensors])


def _settings(report: Report) -> Html:
    rows = [("feeds", _tensors(report["feeds"])), ("fetches", _tensors(report["fetches"]))]
    rows += [(key, json.dumps(v, ensure_ascii=False)) for key, v in report["options"].items()]
    settings = facts((label, tag("code", text)) for label, text in rows)
    return tag("details", tag("summary", "Feeds, fetches and options"), settings)
