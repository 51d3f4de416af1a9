"""Runs a job's `StaticModel` and saves its programs. Use it only in a child process."""

import functools
import inspect
import json
import os
import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.scoring import needed_by, sample_results
from ..errors import InputError
from ..execution.session import load_paddle
from ..formats.programs import read_program
from ..ir.conventions import CONVENTIONS
from ..ir.model import Program
from .config import JobConfig, JobRecord

_MEND = "Mend the job's code, or convert it with a release of Paddle under which it builds."


@dataclass(frozen=True)
class BuiltJob:
    main: Path
    startup: Path
    record: JobRecord
    # What stands for the job's LRScheduler, which no saved program holds.
    learning_rate: float | None
    lr_schedule: str | None


class _WatchedSettings(dict[str, Any]):
    """Notes which settings the job's code reads."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - that would call itself


def build_job(
    config: JobConfig, folder: Path, learning_rate: float | None, lr_schedule: str | None
) -> BuiltJob:
    """Writes into `folder`, in the running Paddle's format. The last two are the user's flags."""
    paddle = load_paddle()
    paddle.enable_static()
    is_pir = paddle.framework.in_pir_mode()
    if is_pir:
        _return_auc_as_before(paddle)
    os.chdir(config.folder)
    config.add_import_paths()
    sys.dont_write_bytecode = True
    # Some models draw their starting weights in Python, which the startup program then lists.
    random.seed(0)
    np.random.seed(0)
    settings, returned = _WatchedSettings(config.settings), _watch_layers(paddle)
    with config.blamed(_MEND):
        model = import_module("static_model").StaticModel(settings)
        feeds = model.create_feeds()
        names = tuple(feed.name for feed in feeds)
        model.net(feeds)
        results = list(returned)
        model.create_optimizer()
    main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    if is_pir and any(op.name() == "cf.tuple_pop" for op in _all_ops(main.global_block())):
        raise InputError(
            f"the model of {config.path} has a loop or a branch with a gradient, which Paddle "
            f"{paddle.__version__} cannot save.",
            "Convert it with Paddle 2.6 installed, or unroll the loop.",
        )
    suffix = CONVENTIONS["pir" if is_pir else "desc"].suffix
    paths = folder / f"main{suffix}", folder / f"startup{suffix}"
    for program, path in zip((main, startup), paths, strict=True):
        paddle.save(program, str(path))
    if scheduler := getattr(main, "lr_scheduler", None):
        learning_rate, lr_schedule = rate_options(scheduler, learning_rate, lr_schedule)
    reads_batch_size = "runner.train_batch_size" in settings.read
    named = _saved_names(results, main, paths[0]) if is_pir else [value.name for value in results]
    served = _served(read_program(paths[0]), named, _inference_feeds(paddle, model))
    record = JobRecord(str(config.path), names, reads_batch_size, served)
    return BuiltJob(*paths, record, learning_rate, lr_schedule)


def _return_auc_as_before(paddle: Any) -> None:
    """Jobs unpack the AUC, the batch's AUC and a list of four counts. PIR returns two counts."""
    auc = paddle.static.auc

    def as_before(*args: Any, **kwargs: Any) -> tuple[Any, Any, list[Any]]:
        value, *counts = auc(*args, **kwargs)
        return value, value, [*counts, *counts]

    paddle.static.auc = as_before


def _watch_layers(paddle: Any) -> list[Any]:
    """A list that holds the tensors from the latest `forward` of the job's own layers to return.

    Once the model is built, that is the outermost one's: what the network gives to the loss.
    """
    returned: list[Any] = []
    tensor_types = (paddle.static.Variable, getattr(paddle.pir, "Value", ()))

    def watch(layer: Any, /, **_: Any) -> None:
        forward = vars(layer).get("forward")
        if not inspect.isfunction(forward) or layer.__module__.startswith("paddle."):
            return

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            results = forward(*args, **kwargs)
            returned[:] = [v for v in paddle.utils.flatten(results) if isinstance(v, tensor_types)]
            return results

        layer.forward = watched

    paddle.nn.Layer.__init_subclass__ = classmethod(watch)
    return returned


def _saved_names(values: list[Any], program: Any, path: Path) -> list[str]:
    """PIR numbers its values only when it saves them, op by op."""
    saved = json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
    places = {op.id(): place for place, op in enumerate(program.global_block().ops)}
    names = []
    for value in values:
        place = places.get(value.get_defining_op().id())
        if place is not None and isinstance(results := saved[place]["O"], list):
            names.append(f"%{results[value.index()]['%']}")
    return names


def _inference_feeds(paddle: Any, model: Any) -> set[str]:
    """None of them, if the job has no form for inference."""
    scratch = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
    with suppress(Exception), scratch:
        return {feed.name for feed in model.create_feeds(is_infer=True)}
    return set()


def _served(main: Program, names: list[str], inference_feeds: set[str]) -> tuple[str, ...]:
    """Of the network's results, those that the job's feeds for inference give. Else the first."""
    candidates = {value.name: value for value in sample_results(main)}
    results = [candidates[name] for name in dict.fromkeys(names) if name in candidates]
    given = [v for v in results if inference_feeds >= {f.name for f in needed_by(main, [v])}]
    return tuple(value.name for value in given or results[:1])


def _all_ops(block: Any) -> list[Any]:
    inner = (op for owner in block.ops for nested in owner.blocks() for op in _all_ops(nested))
    return [*block.ops, *inner]


def rate_options(
    scheduler: Any, learning_rate: float | None, lr_schedule: str | None
) -> tuple[float | None, str]:
    """A --learning-rate scales the whole of the job's schedule, and --lr-schedule replaces it."""
    base = _base_rate(scheduler)
    factor = learning_rate / base if learning_rate and base else 1.0
    return learning_rate or base or None, lr_schedule or _schedule_text(scheduler, factor)


def _base_rate(scheduler: Any) -> float:
    kind = type(scheduler).__name__
    if kind == "PiecewiseDecay":
        return float(next(filter(None, scheduler.values), 0))
    if kind == "LinearWarmup":
        then = scheduler.learning_rate
        return float(then) if isinstance(then, int | float) else _base_rate(then)
    return float(scheduler.base_lr)


def _schedule_text(scheduler: Any, factor: float = 1.0) -> str:
    """The --lr-schedule that equals one of Paddle's schedulers, with its rates times `factor`."""

    def piecewise(boundaries: list[int], rates: list[float]) -> str:
        values = "/".join(str(rate * factor) for rate in rates[: len(boundaries) + 1])
        return f"piecewise:boundaries={'/'.join(map(str, boundaries))},values={values}"

    kind = type(scheduler)
    # A class of the job's own may have the name of one of Paddle's, and another formula.
    match kind.__name__ if kind.__module__.startswith("paddle.") else None:
        case "ExponentialDecay":
            return f"exponential:gamma={scheduler.gamma}"
        case "StepDecay":
            return f"exponential:gamma={scheduler.gamma},decay_steps={scheduler.step_size}"
        case "NaturalExpDecay":
            return f"natural-exp:gamma={scheduler.gamma}"
        case "InverseTimeDecay":
            return f"inverse-time:gamma={scheduler.gamma}"
        case "NoamDecay":
            return f"noam:d_model={scheduler.d_model},warmup_steps={scheduler.warmup_steps}"
        case "PiecewiseDecay":
            return piecewise(scheduler.boundaries, scheduler.values)
        case "MultiStepDecay":
            powers = range(len(scheduler.milestones) + 1)
            rates = [scheduler.base_lr * scheduler.gamma**power for power in powers]
            return piecewise(scheduler.milestones, rates)
        case "CosineAnnealingDecay":
            return f"cosine:T_max={scheduler.T_max},eta_min={scheduler.eta_min * factor}"
        case "PolynomialDecay":
            return (
                f"polynomial:decay_steps={scheduler.decay_steps},power={scheduler.power},"
                f"end_lr={scheduler.end_lr * factor},cycle={scheduler.cycle}"
            )
        case "LinearWarmup":
            then = scheduler.learning_rate
            later = "" if isinstance(then, int | float) else f"+{_schedule_text(then, factor)}"
            return (
                f"warmup:warmup_steps={scheduler.warmup_steps},"
                f"start_lr={scheduler.start_lr * factor},end_lr={scheduler.end_lr * factor}{later}"
            )
    raise InputError(
        f"the job's rate follows {kind.__name__}, which ampify cannot compute in a program.",
        "Give the nearest --lr-schedule; exponential:gamma=1 keeps the rate as it starts.",
    )
