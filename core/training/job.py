"""What `train` is asked to do, and what every runtime answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..options import DEVICES

_LEAST = {
    "batch_size": 1,
    "steps": 0,
    "checkpoint_every": 1,
    "max_restarts": 0,
    "seed": 0,
    "timeout": 1,
}
_MOST = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Each field is the flag of the same name."""

    data: str
    batch_size: int = 64
    # Counted from the start of training, also on resuming. None is one pass over the data.
    steps: int | None = None
    init: Path | None = None
    save: Path | None = None
    seed: int = 0
    device: str = "cpu"

    checkpoint: Path | None = None
    checkpoint_every: int = 100
    resume: bool = False

    address: str | None = None
    max_restarts: int = 0
    launch_barrier: bool = True
    # The seconds for which one of fleet's roles waits for another.
    timeout: int = 60

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            given = getattr(self, name)
            if given is not None and not (type(given) is int and least <= given <= _MOST):
                cause = f"{given!r} is not a valid {name.replace('_', '-')}."
                raise InputError(cause, f"Give a whole number from {least} to {_MOST:,}.")
        if self.device not in DEVICES:
            raise InputError(f"{self.device!r} is not a valid device.", "Use cpu or gpu.")
        if self.checkpoint is None and (self.resume or self.max_restarts):
            flag = "--resume" if self.resume else "--max-restarts"
            raise InputError(f"{flag} needs --checkpoint.", "Name the checkpoint's folder.")
        if self.save and (self.save.suffix not in (".npz", ".pdparams") or self.save.is_dir()):
            raise InputError(f"--save cannot write {self.save}.", "Name an .npz or .pdparams file.")

    def check_resume(self, has_checkpoint: bool) -> None:
        """A checkpoint is never overwritten unasked, and a resumed run never starts afresh."""
        if has_checkpoint and not self.resume:
            remedy = "Go on from it with --resume, or name another folder."
            raise InputError(f"{self.checkpoint} holds a checkpoint already.", remedy)
        if self.resume and not has_checkpoint:
            raise InputError(f"{self.checkpoint} holds no checkpoint.", "Start without --resume.")


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    # One for each step of this run, averaged over the trainers.
    losses: list[float]
    # The step at which this run began: 0 unless it resumed.
    first_step: int = 0
    # The scale at the end, and the number of steps that overflowed in this run.
    loss_scale: float | None = None
    skipped_steps: int = 0
    # Whether low precision ran on fp32 kernels with rounding.
    emulated: bool = False
    # The time in the steps, without start-up.
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: tuple[str, ...] = ()
    # Further keys of the report, from a split's runtime.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def report(self) -> dict[str, Any]:
        """What `--json` prints."""
        own = {name: held for name, held in vars(self).items() if name != "details"}
        return {"passed": self.passed, "steps": len(self.losses), **own, **self.details}


def outcome_warnings(
    options: TrainOptions, lacking: list[str], losses: list[float], all_skipped: bool
) -> list[str]:
    """`lacking` are the parameters that --init did not give."""
    warnings = []
    if options.init and lacking:
        warnings.append(
            f"{options.init.name} lacks {len(lacking)} parameters, such as {lacking[0]}"
        )
    if losses and all_skipped:
        warnings.append("every step overflowed and was skipped; try a lower --init-loss-scaling")
    if losses and not math.isfinite(losses[-1]):
        warnings.append("the loss is not finite; check the data and the learning rate")
    if options.steps and not options.resume and len(losses) < options.steps:
        warnings.append(f"the data ended after {len(losses):,} of {options.steps:,} steps")
    return warnings


def status(loss: float, scale: float | None, skipped: int) -> str:
    """The words beside the progress bar."""
    return f"loss {loss:.4g}" + ("" if scale is None else f"  scale {scale:g}  skipped {skipped}")


def ran_out_notes(steps: Mapping[str, int]) -> list[str]:
    """`steps` are those that each trainer made, by its name."""
    return [
        f"{name} ran out of batches after {count:,} steps, and the others went on"
        for name, count in steps.items()
        if count < max(steps.values())
    ]
