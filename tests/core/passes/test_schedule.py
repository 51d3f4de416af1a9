import math

import numpy as np
import pytest

from ampify import core
from ampify.core.passes.schedule import parse_schedule

from support.paths import training_programs
from support.training import Run, convert_fixture, converted_run, share_apart

FORMULAS = {
    "exponential:gamma=0.5,decay_steps=2": lambda n: 0.5 ** (n // 2),
    "natural-exp:gamma=0.3,decay_steps=3": lambda n: math.exp(-0.3 * (n // 3)),
    "inverse-time:gamma=0.7,decay_steps=1": lambda n: 1 / (1 + 0.7 * n),
    "noam:d_model=16,warmup_steps=3": lambda n: min((n + 1) ** -0.5, (n + 1) * 3**-1.5) / 4,
}


@pytest.mark.parametrize("name", ["irregular", "two_optimizers"])
@pytest.mark.parametrize("schedule", FORMULAS)
def test_a_schedule_matches_its_formula(schedule, name, format, tmp_path):
    run = converted_run(name, format, tmp_path, level="O0", learning_rate=0.3, lr_schedule=schedule)
    by_hand = Run(training_programs(name, format)[0], name)
    for updates in range(7):
        for rate in by_hand.trainer.model.graph.rates:
            by_hand.set(rate.name, 0.3 * FORMULAS[schedule](updates))
        by_hand.steps(1)
        assert parse_schedule(schedule).at(updates) == pytest.approx(FORMULAS[schedule](updates))
    run.steps(7)
    assert run.number("ampify.step") == 7
    assert share_apart(run.moved(), by_hand.moved()) < 1e-5


def test_a_saved_rate_of_zero_needs_a_learning_rate(format, tmp_path):
    with pytest.raises(core.InputError, match="--learning-rate"):
        convert_fixture("noam", format, tmp_path)
    run = converted_run("noam", format, tmp_path, learning_rate=0.01)
    assert run.number("learning_rate_0") == np.float32(0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("exponental:gamma=0.5", "Did you mean exponential"),
        ("exponential", "lacks gamma"),
        ("exponential:gamma=nan", "above 0"),
        ("exponential:gamma=0.5,decay_steps=0", "above 0"),
        ("inverse-time:gamma=0.5,decay_steps=1.5", "whole number"),
        ("noam:gamma=1", "takes d_model and warmup_steps"),
        ("noam:d_model=many,warmup_steps=1", "not a number"),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(text, cause):
    with pytest.raises(core.InputError, match=cause):
        parse_schedule(text)
