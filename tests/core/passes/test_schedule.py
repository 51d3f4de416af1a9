import math

import numpy as np
import pytest

from ampify import core
from ampify.core.errors import InputError
from ampify.core.execution.session import load_paddle
from ampify.core.formats.programs import read_program
from ampify.core.partition.split_folder import read_split
from ampify.core.passes.schedule import parse_schedule, recorded_schedule

from support.paths import SUFFIX, training_programs
from support.splitting import INIT, split, train_here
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
        assert parse_schedule(schedule).rate(1, updates) == pytest.approx(
            FORMULAS[schedule](updates)
        )
    run.steps(7)
    assert run.number("ampify.step") == 7
    assert share_apart(run.moved(), by_hand.moved()) < 1e-5


PADDLES = {
    "piecewise:boundaries=2/5,values=0.1/0.3/0.02": lambda lr: lr.PiecewiseDecay(
        [2, 5], [0.1, 0.3, 0.02]
    ),
    "cosine:T_max=4,eta_min=0.01": lambda lr: lr.CosineAnnealingDecay(0.3, 4, 0.01),
    "polynomial:decay_steps=6,power=2": lambda lr: lr.PolynomialDecay(0.3, 6, power=2),
    "polynomial:decay_steps=3,end_lr=0.05,power=0.5,cycle=true": lambda lr: lr.PolynomialDecay(
        0.3, 3, 0.05, 0.5, True
    ),
    "warmup:warmup_steps=4": lambda lr: lr.LinearWarmup(0.3, 4, 0, 0.3),
    "warmup:warmup_steps=3,start_lr=1e-2,end_lr=0.2e+0+cosine:T_max=5": lambda lr: lr.LinearWarmup(
        lr.CosineAnnealingDecay(0.3, 5), 3, 0.01, 0.2
    ),
    "LinearWarmup:warmup_steps=2 + ExponentialDecay:gamma=0.5": lambda lr: lr.LinearWarmup(
        lr.ExponentialDecay(0.3, 0.5), 2, 0, 0.3
    ),
}


def paddles_rates(schedule, count):
    scheduler, rates = PADDLES[schedule](load_paddle().optimizer.lr), []
    for _ in range(count):
        rates.append(scheduler())
        scheduler.step()
    return rates


@pytest.mark.parametrize("schedule", PADDLES)
def test_a_schedule_equals_paddles_scheduler_split_or_not(schedule, format, tmp_path):
    """One weight of this model has a rate of its own, and one is frozen."""
    name, rates = "irregular", paddles_rates(schedule, 11)
    assert [parse_schedule(schedule).rate(0.3, n) for n in range(11)] == pytest.approx(rates)
    by_hand = Run(training_programs(name, format)[0], name)
    for rate in rates:
        by_hand.set(by_hand.trainer.model.graph.rates[0].name, rate)
        by_hand.steps(1)
    base = 0.3 if parse_schedule(schedule).needs_base else None
    options = {"level": "O0", "learning_rate": base, "lr_schedule": schedule}
    run = converted_run(name, format, tmp_path / "whole", **options)
    run.steps(11)
    assert share_apart(run.moved(), by_hand.moved()) < 1e-5
    split(name, format, tmp_path / "split", **options)
    _, saved = train_here(tmp_path / "split", init=INIT, steps=11)
    assert share_apart({n: saved[n] - a for n, a in run.start.items()}, by_hand.moved()) < 1e-4


def test_a_list_may_be_written_as_in_python():
    listed = parse_schedule("piecewise:boundaries=[2, 5],values=[0.1,.3,2e-2]")
    assert listed == parse_schedule("piecewise:boundaries=2/5,values=0.1/0.3/0.02")


def test_the_programs_alone_tell_their_schedule(format, tmp_path):
    text, nowhere = "warmup:warmup_steps=2+piecewise:boundaries=3,values=0.1/0.2", tmp_path / "no"
    convert_fixture("noam", format, tmp_path / "whole", lr_schedule=text)
    split("noam", format, tmp_path / "split", lr_schedule=text)
    whole = [read_program(tmp_path / "whole" / f"main{SUFFIX[format]}")]
    for programs in (whole, read_split(tmp_path / "split").programs.values()):
        assert recorded_schedule(programs, nowhere) == parse_schedule(text)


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
        ("piecewise:boundaries=3/2,values=1/2/3", "must rise"),
        ("piecewise:boundaries=3,values=1", "one value more"),
        ("polynomial:decay_steps=3,cycle=maybe", "true or false"),
        ("cosine:T_max=3+warmup:warmup_steps=2", "only one warm-up can come before"),
        ("warmup:warmup_steps=2+warmup:warmup_steps=2", "only one warm-up"),
        ("warmup:warmup_steps=2,start_lr=1,end_lr=0.5", "end_lr must be above"),
        ("noam:gamma=1", "takes d_model and warmup_steps"),
        ("noam:d_model=many,warmup_steps=1", "not a number"),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(text, cause):
    with pytest.raises(core.InputError, match=cause):
        parse_schedule(text)


def test_a_second_schedule_is_refused_unless_it_is_the_same(format, tmp_path):
    options = {"level": "O0", "lr_schedule": "warmup:warmup_steps=5"}
    convert_fixture("adam", format, tmp_path / "first", **options)
    assert core.convert(tmp_path / "first", tmp_path / "same", **options).output
    with pytest.raises(InputError, match="has another schedule already"):
        core.convert(tmp_path / "first", tmp_path / "other", lr_schedule="cosine:T_max=9")
