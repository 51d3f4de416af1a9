"""The runtimes that a conversion can be made for."""

from pathlib import Path

from ..ir.model import FEATURE_SCOPE, Program
from ..options.config_file import configured_target
from ..options.convert import PrecisionOptions
from .cpu import Cpu
from .gpu import Gpu
from .onnx import Onnx
from .openvino import OpenVino
from .target import Fusion, Target

__all__ = ["GPU", "Fusion", "Target", "target_named", "target_of"]

GPU = Gpu()
_TARGETS: dict[str, Target] = {target.name: target for target in (GPU, Cpu(), OpenVino(), Onnx())}
# A conversion for auto is one for cpu, unless the ops that it added name another target.
_TARGETS["auto"] = _TARGETS["cpu"]


def target_named(name: str) -> Target:
    """`name` is as a user may spell it."""
    return _TARGETS[PrecisionOptions(target=name).target]


def target_of(program: Program, folder: Path | None = None) -> Target:
    """What a program was converted for. If no op was added to it, only its folder can tell."""
    scopes = {op.scope for op in program.walk() if op.added} - {FEATURE_SCOPE}
    if not scopes and folder is not None:
        return target_named(configured_target(folder))
    return next((t for t in _TARGETS.values() if t is not GPU and t.scope in scopes), GPU)
