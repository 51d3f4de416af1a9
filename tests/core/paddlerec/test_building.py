import pytest

from ampify.core.errors import InputError
from ampify.core.execution.session import load_paddle
from ampify.core.paddlerec.building import rate_options
from ampify.core.passes.schedule import parse_schedule

SCHEDULERS = [
    "ExponentialDecay(0.5, 0.9)",
    "StepDecay(0.5, 3, 0.1)",
    "NaturalExpDecay(0.5, 0.1)",
    "InverseTimeDecay(0.5, 0.1)",
    "NoamDecay(64, 4, 2.0)",
    "PiecewiseDecay([2, 5], [0.5, 1e-5, 0.01])",
    "MultiStepDecay(0.5, [2, 5], 0.3)",
    "CosineAnnealingDecay(0.5, 12, 0.01)",
    "PolynomialDecay(0.5, 4, 0.01, 2.0, True)",
    "LinearWarmup(0.5, 3, 0.0, 0.5)",
    "LinearWarmup(ExponentialDecay(0.4, 0.9), 3, 0.1, 0.5)",
]


def scheduler_of(text):
    return eval(text, dict(vars(load_paddle().optimizer.lr)))


@pytest.mark.parametrize("factor", [None, 3])
@pytest.mark.parametrize("text", SCHEDULERS)
def test_the_schedule_gives_the_rates_of_paddles_scheduler(text, factor):
    scheduler = scheduler_of(text)
    base, schedule = rate_options(scheduler, None, None)
    if factor:
        base, schedule = rate_options(scheduler, factor * base, None)
    # Paddle's Noam decay gives 0 before its first step, which ampify's leaves out.
    if "Noam" in text:
        scheduler.step()
    for updates in range(10):
        expected = scheduler() * (factor or 1)
        assert parse_schedule(schedule).rate(base, updates) == pytest.approx(expected)
        scheduler.step()


def test_another_scheduler_needs_a_flag():
    scheduler = scheduler_of("LambdaDecay(0.5, lambda step: 1)")
    with pytest.raises(InputError, match="follows LambdaDecay"):
        rate_options(scheduler, None, None)
    assert rate_options(scheduler, None, "cosine:T_max=9") == (0.5, "cosine:T_max=9")
