"""Reasons to keep an op in fp32 that show in the op alone."""

from collections.abc import Callable

from msgspec import Struct

from ..ir.dtypes import FP32, LOW
from ..ir.model import FEATURE_SCOPE, Format, Op
from ..ir.ports import category, compute_inputs, compute_outputs, has_trait
from ..targets import Target
from .plan import Reason
from .policy import Setting


class Purpose(Struct, frozen=True):
    """What a plan is being made for."""

    target: Target
    dtype: str
    format: Format
    trains: bool
    # Whether the program has no floats of any other dtype.
    is_all_fp32: bool = False


Rule = Callable[[Op, Setting, Purpose], Reason | None]


def other_dtype(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if purpose.is_all_fp32:
        return None
    values = compute_inputs(op) + compute_outputs(op)
    if not (dtypes := {str(value.dtype) for value in values if value.dtype != FP32}):
        return None
    code = "already-low" if dtypes <= LOW else "other-dtype"
    return Reason(code, f"{op.type} already runs in {min(dtypes)}")


def level_zero(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if setting.level != "O0":
        return None
    if setting.region is None:
        return Reason("level", "O0 lowers nothing")
    return Reason("region", setting.region.reason or "it lies in a region at O0")


def raw_feature(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if op.scope == FEATURE_SCOPE:
        return Reason("fp32-only", "it transforms a raw feature, whose numbers may be of any size")
    return None


def user_choice(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if setting.listed == "black":
        return Reason("user-black-list", f"{op.type} is on your black list")
    if setting.black_var is not None:
        return Reason("black-var", f"it touches the black variable {setting.black_var}")
    if setting.unguarded:
        return Reason("fp16-guard", "it was built outside every fp16_guard")
    return None


def unknown_op(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if category(op) is None:
        return Reason("unknown-op", f"ampify does not know {op.type}")
    return None


def missing_kernel(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    missing = purpose.target.missing_kernel(op, purpose.format, purpose.dtype)
    if missing is None or category(op) == "structure":
        return None
    return Reason("no-kernel", f"{op.type} has no {purpose.dtype} {missing}")


def fp32_constants(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    if op.attrs.get("fp32_values"):
        return Reason("no-kernel", f"this {op.type} can hold its constants only as float32")
    return None


def op_class(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    kind = category(op)
    if kind in ("quantize", "optimizer"):
        return Reason("fp32-only", f"{op.type} always runs in float32")
    if setting.listed == "white" or kind == "white":
        return None
    if kind == "loss":
        return Reason("loss", f"{op.type} is a loss")
    if kind == "fp32":
        return Reason("fp32-only", f"{op.type} needs the range or precision of float32")
    if kind == "unbounded":
        return Reason("unbounded", f"the result of {op.type} grows without bound")
    if setting.level == "OD":
        return Reason("level", "OD lowers only the white list")
    if setting.level == "O1" and kind == "black" and not setting.fused:
        return Reason("black-list", f"{op.type} is on the black list at O1")
    if setting.level == "O1" and purpose.trains and has_trait(op, "slow_grad"):
        return Reason("black-list", f"the gradient of {op.type} is slow in {purpose.dtype}")
    return None


RULES: tuple[Rule, ...] = (
    other_dtype,
    level_zero,
    raw_feature,
    user_choice,
    unknown_op,
    missing_kernel,
    fp32_constants,
    op_class,
)


def reason_to_keep(op: Op, setting: Setting, purpose: Purpose) -> Reason | None:
    for rule in RULES:
        if reason := rule(op, setting, purpose):
            return reason
    return None
