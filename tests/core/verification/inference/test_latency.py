from itertools import pairwise

import pytest

from ampify.core.report.verdict import no_gain
from ampify.core.verification.inference.latency import Timing, time_in_turns


@pytest.mark.parametrize(
    ("rounds", "is_faster"),
    [
        ([7, 7, 7, 70, 7], True),
        ([9.8, 9.8, 9.8, 9.8, 9.8], False),
        ([7, 12, 7, 12, 7], False),
    ],
    ids=["one hiccup", "a small gain", "an unsteady gain"],
)
def test_a_gain_is_clear_only_if_large_and_steady(rounds, is_faster):
    assert Timing(rounds).is_clearly_faster_than(Timing([10] * 5)) == is_faster


def test_one_hiccup_leaves_a_timing_steady():
    assert Timing([7] * 9 + [70]).is_steady and not Timing([7, 12] * 5).is_steady


def test_models_take_turns_on_every_feed():
    calls = []

    class Recorder:
        def __init__(self, name):
            self.name = name

        def run(self, feeds):
            calls.append((self.name, feeds))

    timings = time_in_turns([(Recorder(name), [1, 2]) for name in "ab"], seconds=0)
    changes = sum(a[0] != b[0] for a, b in pairwise(calls))
    assert changes >= len(timings[0].rounds) >= 5 and len(set(calls)) == 4


@pytest.mark.parametrize(
    ("latency", "words"),
    [
        ({"original_ms": 10, "converted_ms": 9.9}, "no faster than the original"),
        ({"original_ms": 10, "converted_ms": 5, "float32_ms": 5}, "the gain over Paddle"),
        ({"original_ms": 10, "converted_ms": 12, "float32_ms": 5}, "nor than the original"),
    ],
)
def test_no_gain_is_said_plainly(latency, words):
    assert words in no_gain(latency)
    assert no_gain(latency | {"converted_ms": 4}) is None
