"""The part of the page that reads without scripts."""

import json
import math

from ...ir.dtypes import LOW
from ..grouping import KeptGroup, fp32_groups
from ..schema import DataSection, FusionEntry, Report, Tensor
from ..units import counted, share, size
from .markup import Html, facts, joined, listed, meter, section, table, tag
from .training import split_section, training_section


def heading(report: Report) -> Html:
    options = report["options"]
    how = "with no change of precision" if options["level"] == "O0" else f"to {options['dtype']}"
    lead = joined([tag("code", report["program"]), f" converted {how} at {options['level']}"])
    lead = joined([lead, f", for {report['target_runtime']}"])
    return joined([tag("h1", report["model"]), tag("p", lead, class_="muted")])


def links(report: Report) -> Html:
    """To the sections that only some reports have."""
    roles = "Servers" if "split" in report and report["split"]["servers"] else "Parties"
    titles = {"fusions": "Fusions", "training": "Training", "split": roles}
    return joined(tag("a", text, href=f"#{key}") for key, text in titles.items() if report.get(key))


def summary(report: Report) -> Html:
    messages = [("Warning", text) for text in report["warnings"]]
    messages += [("Note", text) for text in report["notes"]]
    return joined(
        [
            tag("div", *_figures(report), class_="figures"),
            _extremes(report),
            *(tag("p", tag("b", kind), " ", text, class_=kind.lower()) for kind, text in messages),
            _settings(report),
            _kept(report),
            _fusions(report.get("fusions", [])),
            training_section(report["training"]) if "training" in report else "",
            split_section(report["split"]) if "split" in report else "",
        ]
    )


def _figure(label: str, value: str, detail: str, part: float | None = None) -> Html:
    parts = [tag("span", label, class_="label"), tag("strong", value), tag("small", detail)]
    return tag("div", *parts, "" if part is None else meter(part))


def _figures(report: Report) -> list[Html]:
    totals, dtype = report["totals"], report["options"]["dtype"]
    figures = []
    before, after = totals["weight_bytes_before"], totals["weight_bytes_after"]
    if before and after:
        change = f"{size(abs(before - after))} {'more' if after > before else 'saved'}"
        detail = f"{size(before)} before: {change}"
        figures.append(_figure("Weights", size(after), detail, min(after / before, 1)))
    low, total = report["contractions"]["low"], report["contractions"]["total"]
    if total:
        detail = f"{low:,} of {total:,} convolutions and matmuls"
        figures.append(_figure("Coverage", f"{low / total:.1%}", detail, low / total))
    else:
        figures.append(_figure("Coverage", "n/a", "no convolutions or matmuls"))
    counts = totals["ops_by_precision"]
    low, total = sum(counts.get(name, 0) for name in LOW), sum(counts.values())
    detail = f"of {total:,} that handle floats"
    figures.append(_figure(f"Ops in {dtype}", f"{low:,}", detail, low / total if total else None))
    detail = f"{totals['casts_before']:,} before"
    figures.append(_figure("Casts", f"{totals['casts_after']:,}", detail))
    return [*figures, *_measured(report["data"])] if "data" in report else figures


def _measured(data: DataSection) -> list[Html]:
    detail = f"on {counted(data['files'], 'input file')}"
    if data["tolerance"]:
        detail += f", with a tolerance of {data['tolerance']:g}"
    how = f"run in {data['runtime']}" if data["runtime"] else "emulated"
    by = f"of the answers, by {', '.join(dict.fromkeys(data['metrics']))}"
    figures = [
        _figure("Error", _scientific(data["error"]), f"{detail}, {how}"),
        _figure("Agreement", share(data["agreement"]), by, data["agreement"]),
    ]
    if latency := data["latency"]:
        before, after = latency["original_ms"], latency["converted_ms"]
        detail = f"{before:g} ms before, on one thread: {before / after:.2f} times the speed"
        figures.append(_figure("Latency", f"{after:g} ms", detail))
    return figures


def _extremes(report: Report) -> Html:
    """The ops at which the data showed the largest value and the largest error."""
    measures = report["data"]["ops"] if "data" in report else []
    # A magnitude that is not finite is null once stored; an error is null where none was taken.
    values = {m["number"]: math.inf if m["largest"] is None else m["largest"] for m in measures}
    errors = {m["number"]: m["error"] for m in measures if m["error"]}
    rows = []
    for label, found in (("Largest value", values), ("Largest error", errors)):
        if found:
            number = max(found, key=found.__getitem__)
            op = tag("a", f"op {number} {report['ops'][number]['type']}", href=f"#op={number}")
            rows.append((label, joined([f"{_scientific(found[number])}, at ", op])))
    return facts(rows) if rows else Html()


def _scientific(number: float | None) -> str:
    """As the page's scripts write numbers."""
    if number is None or not math.isfinite(number):
        return "not finite"
    digits, power = f"{number:.1e}".split("e")
    return f"{digits}e{int(power):+}"


def _kept(report: Report) -> Html:
    groups = fp32_groups(report)
    if report["options"]["level"] == "O0" or not groups:
        return Html()
    ops, casts = sum(g.types.total() for g in groups), sum(g.casts for g in groups)
    total = [f"{ops:,}", "in all", "", f"{casts:,}"]
    rows = table(["#Ops", "Reason", "Types", "#Cost in casts"], map(_kept_row, groups), total)
    return section("kept", "What stayed in float32", rows)


def _kept_row(group: KeptGroup) -> list[str]:
    common = group.types.most_common()
    types = [name if count == 1 else f"{name} ({count:,})" for name, count in common]
    filters = f"precision=float32&reason={group.code}&opsFilter=&opsPage="
    return [
        f"{group.types.total():,}",
        tag("a", group.title, href=f"#to=ops&{filters}"),
        listed(types),
        f"{group.casts:,}",
    ]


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
