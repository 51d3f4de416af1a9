"""The candidates of `--target auto` as a table, for the terminal and for the page."""

from .schema import CandidateEntry, Sections
from .units import share, size

CANDIDATE_COLUMNS = ("Candidate", "Latency", "Speed", "Size", "Error", "Agreement", "Outcome")


def chosen_entry(report: Sections) -> CandidateEntry:
    name = report["chosen"]["name"]
    return next(entry for entry in report["candidates"] if entry["name"] == name)


def candidate_rows(report: Sections) -> list[list[str]]:
    """Speeds are against the first, which is the original."""
    entries, chosen = report["candidates"], chosen_entry(report)
    original = entries[0]["latency_ms"]
    rows = []
    for entry in entries:
        latency, error, agreement = entry["latency_ms"], entry["error"], entry["agreement"]
        rows.append(
            [
                entry["title"] + (" (the original)" if entry is entries[0] else ""),
                f"{latency:g} ms" if latency else "-",
                f"{original / latency:.2f}x" if original and latency else "-",
                size(entry["bytes"]) if entry["bytes"] else "-",
                "-" if error is None else f"{error:.1e}",
                "-" if agreement is None else share(agreement),
                "chosen" if entry is chosen else _why_not(entry, chosen["latency_ms"] or 0),
            ]
        )
    return rows


def _why_not(entry: CandidateEntry, chosen_ms: float) -> str:
    if entry["latency_ms"] is None:
        return f"dropped: {entry['dropped']}"
    return "slower" if entry["latency_ms"] > chosen_ms else "not clearly faster"
