"""How long a model and its conversion take in one runtime."""

import statistics
import time

from ...data.feeds import Feeds
from ...execution.runtime import Runner
from ...report.verdict import Latency

_SECONDS = 1.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 50


def median_milliseconds(runs: list[tuple[Runner, Feeds]], seconds: float = _SECONDS) -> list[float]:
    """They take turns, so that a busy machine slows all alike. The first round is not counted."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) <= _LEAST_ROUNDS or (
        time.perf_counter() < deadline and len(rounds) <= _MOST_ROUNDS
    ):
        rounds.append([_milliseconds(*run) for run in runs])
    return [float(f"{statistics.median(times):.4g}") for times in zip(*rounds[1:], strict=True)]


def latency(original: tuple[Runner, Feeds], converted: tuple[Runner, Feeds]) -> Latency:
    before, after = median_milliseconds([original, converted])
    return {"original_ms": before, "converted_ms": after}


def _milliseconds(runner: Runner, feeds: Feeds) -> float:
    start = time.perf_counter()
    runner.run(feeds)
    return (time.perf_counter() - start) * 1e3
