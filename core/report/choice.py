"""The candidates of `--target auto` as a table, for the terminal and for the page."""

import math

from .schema import CandidateEntry, Sections
from .units import share, size

CANDIDATE_COLUMNS = ("Candidate", "Latency", "Speed", "Size", "Error", "Agreement", "Outcome")


def candidate_rows(report: Sections) -> list[list[str]]:
    """Speeds are against the first, which is the original."""
    entries, chosen = report["candidates"], report["chosen"]["name"]
    latencies = {entry["name"]: entry["latency_ms"] or math.inf for entry in entries}
    original = latencies[entries[0]["name"]]
    rows = []
    for entry in entries:
        latency, error, agreement = entry["latency_ms"], entry["error"], entry["agreement"]
        rows.append(
            [
                entry["title"] + (" (the original)" if entry is entries[0] else ""),
                f"{latency:g} ms" if latency else "-",
                f"{original / latency:.2f}x" if latency else "-",
                size(entry["bytes"]) if entry["bytes"] else "-",
                "-" if error is None else f"{error:.1e}",
                "-" if agreement is None else share(agreement),
                "chosen" if entry["name"] == chosen else _why_not(entry, latencies[chosen]),
            ]
        )
    return rows


def _why_not(entry: CandidateEntry, chosen_ms: float) -> str:
    if entry["latency_ms"] is None:
        return f"dropped: {entry['dropped']}"
    return "slower" if entry["latency_ms"] > chosen_ms else "not clearly faster"
