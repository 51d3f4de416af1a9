"""How long models take on the same feeds, measured so that a busy machine favours none."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from ...data.feeds import Feeds
from ...execution.runtime import Runner
from ...progress import Advance
from ...report.verdict import Latency

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 60
# A clearly faster model is at least this many times as fast, and wins this share of the rounds.
_CLEAR_GAIN, _CLEAR_SHARE = 1.04, 0.75
# The middle half of the rounds lies within this share of their median.
_STEADY_SPREAD = 0.3
# A quick model is run often enough to fill a turn of this many seconds.
_SHORTEST_TURN = 0.005
_COARSEST_TICK = 1e-4

# A model, and the feeds that it runs on in each turn.
Workload = tuple[Runner, Sequence[Feeds]]


@dataclass(frozen=True)
class Timing:
    """The milliseconds of one run, in each round."""

    rounds: Sequence[float]

    @property
    def milliseconds(self) -> float:
        return float(f"{statistics.median(self.rounds):.4g}")

    @property
    def is_steady(self) -> bool:
        lower, middle, upper = statistics.quantiles(self.rounds)
        return upper - lower <= _STEADY_SPREAD * middle

    def is_clearly_faster_than(self, other: "Timing") -> bool:
        gains = [theirs / ours for ours, theirs in zip(self.rounds, other.rounds, strict=True)]
        wins = sum(gain > 1 for gain in gains)
        return statistics.median(gains) >= _CLEAR_GAIN and wins >= _CLEAR_SHARE * len(gains)


def time_in_turns(
    workloads: Sequence[Workload], seconds: float, threads: int = 1, advance: Advance | None = None
) -> list[Timing]:
    """Goes on for about `seconds`, or for as long as a few rounds take."""
    # CPU time leaves out other programs' time, but would hide what more threads gain.
    uses_cpu_time = threads == 1 and _has_fine_cpu_clock()
    for workload in workloads:
        _turn(workload, 1, uses_cpu_time)  # a runtime prepares for each shape as it first meets it
    repeats = [
        math.ceil(_SHORTEST_TURN / (_turn(workload, 1, uses_cpu_time) * len(workload[1])))
        for workload in workloads
    ]
    times: list[list[float]] = [[] for _ in workloads]
    # A model runs faster after one of the same runtime, so the order changes.
    order, shuffler = list(range(len(workloads))), random.Random(0)
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        shuffler.shuffle(order)
        for place in order:
            times[place].append(1e3 * _turn(workloads[place], repeats[place], uses_cpu_time))
        if advance:
            advance()
    return list(map(Timing, times))


def latency(*runs: tuple[Runner, Feeds]) -> Latency:
    """Of the original, the conversion, and perhaps the original in the conversion's runtime."""
    timings = time_in_turns([(runner, [feeds]) for runner, feeds in runs], seconds=1)
    before, after, *same_runtime = (timing.milliseconds for timing in timings)
    found: Latency = {"original_ms": before, "converted_ms": after}
    if same_runtime:
        found["float32_ms"] = same_runtime[0]
    return found


def _turn(workload: Workload, repeats: int, uses_cpu_time: bool) -> float:
    """The seconds of one run."""
    runner, cases = workload
    # Not counted: these refill the caches, while the last model's idle threads stop spinning.
    for _ in range(repeats):
        runner.run(cases[-1])
    clocks: list[Callable[[], float]] = [time.perf_counter]
    if uses_cpu_time:
        clocks.append(time.process_time)
    starts = [clock() for clock in clocks]
    for _ in range(repeats):
        for feeds in cases:
            runner.run(feeds)
    spent = min(clock() - start for clock, start in zip(clocks, starts, strict=True))
    return spent / (repeats * len(cases))


@cache
def _has_fine_cpu_clock() -> bool:
    """On Windows and in some sandboxes it ticks every 10 ms or so, whatever it claims."""

    def tick() -> float:
        start = time.process_time()
        while (now := time.process_time()) == start:
            pass
        return now - start

    return min(tick() for _ in range(3)) < _COARSEST_TICK
