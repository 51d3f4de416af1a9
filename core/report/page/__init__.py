"""report.html: one file, which loads nothing."""

from pathlib import Path
from string import Template

from ...amp.hazards.forward_pass import largest_safe
from ...ir.dtypes import LARGEST, SMALLEST, SMALLEST_NORMAL
from ..document import json_line
from ..grouping import reason_titles
from ..schema import Report
from .decisions import Decisions
from .markup import Html, joined
from .summary import heading, links, summary

PAGE_NAME = "report.html"

# In the order in which they build on each other.
_SCRIPTS = [
    "elements",
    "graph",
    "address",
    "drawing",
    "search",
    "list",
    "tables",
    "diff",
    "selection",
    "picture",
    "charts",
]


def render_page(report: Report, diff: str) -> str:
    """The summary is plain HTML. Scripts draw all that grows with the program, from its JSON."""
    dtype = report["options"]["dtype"]
    limits = {"largest": LARGEST, "normal": SMALLEST_NORMAL, "smallest": SMALLEST}
    decisions = Decisions(report)
    extras = {
        "diff": diff,
        "limits": {name: by_dtype[dtype] for name, by_dtype in limits.items()}
        | {"safe": largest_safe(dtype)},
        "titles": reason_titles(),
        "remedies": decisions.remedies(),
        "remedyPlaces": decisions.places,
    }
    # Not Jinja2: importing it takes longer than converting a small model.
    return Template(_asset("page.html")).substitute(
        model=joined([report["model"]]),
        dtype=joined([dtype]),
        heading=heading(report),
        links=links(report),
        summary=summary(report, decisions),
        report=_embedded(report),
        extras=_embedded(extras),
        style=_asset("page.css"),
        script="\n".join(_asset(f"scripts/{name}.js") for name in _SCRIPTS),
    )


def _asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def _embedded(document: object) -> Html:
    """Only `<` can end a script element early, or keep it from ending."""
    return Html(json_line(document, is_spaced=False).replace("<", "\\u003c"))
