"""--lr-schedule: its text, and the record of it that a converted program keeps."""

import re
from collections.abc import Callable, Iterable
from inspect import signature
from pathlib import Path

from ..errors import InputError, did_you_mean
from ..ir.build import LR_SCHEDULE, Builder
from ..ir.model import ADDED_SCOPE, Program, Value
from ..options.config_file import recorded_options
from . import schedulers
from .schedulers import RateOps, Schedule

__all__ = ["COUNTER", "Schedule", "parse_schedule", "recorded_schedule", "scheduled_rate"]

# The stored count of the updates applied.
COUNTER = "ampify.step"

_SCOPE = f"{ADDED_SCOPE}lr-schedule/"
_KINDS: dict[str, Callable[..., Schedule]] = {
    "exponential": schedulers.Exponential,
    "natural-exp": schedulers.NaturalExp,
    "inverse-time": schedulers.InverseTime,
    "noam": schedulers.Noam,
    "piecewise": schedulers.Piecewise,
    "cosine": schedulers.Cosine,
    "polynomial": schedulers.Polynomial,
    "warmup": schedulers.LinearWarmup,
}
# Paddle's own names for them, less "decay" and the hyphens.
_SPELLINGS = {kind.replace("-", ""): kind for kind in _KINDS}
_SPELLINGS |= {"cosineannealing": "cosine", "linearwarmup": "warmup"}
_FORMS = (
    "Write exponential:gamma=G,decay_steps=D (likewise natural-exp and inverse-time), "
    "noam:d_model=M,warmup_steps=W, piecewise:boundaries=B1/B2,values=V0/V1/V2, cosine:T_max=T "
    "or polynomial:decay_steps=D. Put warmup:warmup_steps=W+ before any of them."
)
_WHOLE = ("decay_steps", "d_model", "warmup_steps", "t_max", "boundaries")
_RATES = ("values", "eta_min", "start_lr", "end_lr")
# ProgramDesc may hold a constant as a float32, which counts exactly this far.
_MOST = 2**24


def parse_schedule(text: str) -> Schedule:
    try:
        return _parsed(text.lower(), may_warm_up=True)
    except ValueError as error:
        why, *hint = error.args
        cause = f"{text!r} is not a valid lr-schedule: {why}."
        raise InputError(cause, "".join([*hint, _FORMS])) from None


def _parsed(text: str, may_warm_up: bool) -> Schedule:
    own, *later = re.split(r"\+(?=\s*[a-z])", text, maxsplit=1)
    name, _, rest = own.partition(":")
    kind = _SPELLINGS.get(re.sub(r"[\s_-]", "", name).removesuffix("decay"))
    if kind is None:
        raise ValueError(f"there is no schedule {name!r}", did_you_mean(name.strip(), _KINDS))
    if not may_warm_up if kind == "warmup" else later:
        raise ValueError("only one warm-up can come before a schedule")
    takes = {key: p for key, p in signature(_KINDS[kind]).parameters.items() if key != "then"}
    settings: dict[str, object] = {}
    # A comma before a digit is within a list.
    for setting in filter(str.strip, re.split(r",(?!\s*[\d.])", rest)):
        key, _, given = setting.partition("=")
        key = key.strip().replace("-", "_")
        if key not in takes or key in settings:
            raise ValueError(f"{kind} takes {' and '.join(takes)}, once each")
        settings[key] = _setting(key, given.strip())
    if lacking := [key for key, p in takes.items() if p.default is p.empty and key not in settings]:
        raise ValueError(f"it lacks {lacking[0]}")
    if kind == "warmup":
        settings["then"] = _parsed(later[0], False) if later else schedulers.Constant()
    return _KINDS[kind](**settings)


def _setting(key: str, given: str) -> bool | float | list[float]:
    if key in ("boundaries", "values"):
        return [_number(key, item) for item in re.split(r"[\s,/;:]+", given.strip("[]() "))]
    if key != "cycle":
        return _number(key, given)
    if given not in ("true", "false", "1", "0"):
        raise ValueError("cycle must be true or false")
    return given in ("true", "1")


def _number(key: str, given: str) -> float:
    try:
        number = float(given)
    except ValueError:
        raise ValueError(f"{key} is not a number") from None
    is_within = 0 < number <= _MOST or (number == 0 and key in _RATES)
    if not is_within or (key in _WHOLE and not number.is_integer()):
        kind = "whole number" if key in _WHOLE else "number"
        least = "of 0 or more" if key in _RATES else "above 0"
        raise ValueError(f"{key} must be a {kind} {least}, and at most {_MOST:,}")
    return int(number) if key in _WHOLE else number


def scheduled_rate(builder: Builder, text: str, base: Value, updates: Value) -> Value:
    """Appends the schedule's ops. Their name scope holds `text`, for `recorded_schedule`."""
    outer, builder.scope = builder.scope, f"{_SCOPE}{text}/"
    with builder.in_role(LR_SCHEDULE):
        rate = parse_schedule(text).emit(RateOps(builder, base), updates)
    builder.scope = outer
    return rate


def recorded_schedule(programs: Iterable[Program], folder: Path) -> Schedule | None:
    """What convert added to these programs. The first release wrote that only in ampify.toml."""
    has_counter = False
    for program in programs:
        has_counter |= COUNTER in program.persistables()
        if scope := next((op.scope for op in program.walk() if op.scope.startswith(_SCOPE)), None):
            return parse_schedule(scope[len(_SCOPE) : -1])
    options = recorded_options(folder) if has_counter else None
    text = options and options.update.lr_schedule
    return parse_schedule(text) if text else None
