"""What the options ask of each op, once regions and the user's lists are taken into account."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import translate

from ..errors import InputError, did_you_mean
from ..ir.conventions import conventions
from ..ir.model import Op, Program
from ..ops import desc_signature, known_names, pir_signature
from ..options.convert import PrecisionOptions, Region, op_ranges

# The name scope that paddle.static.amp.fp16_guard opens.
_GUARD_SCOPE = "__use_fp16__"
_UNSAVED_GUARD = "Paddle saves no fp16_guard in a {} program; choose ops with a [[region]]"


@dataclass(frozen=True)
class Setting:
    level: str
    promote: bool
    # "white" or "black", where the user lists the op.
    listed: str | None = None
    # The reason of the region that lists it, where that gives one.
    why_listed: str | None = None
    # The region that set the level.
    region: Region | None = None
    black_var: str | None = None
    unguarded: bool = False
    # The pattern that the runtime fuses it into, whose ops are all lowered.
    fused: str | None = None


def settings(program: Program, options: PrecisionOptions) -> tuple[dict[Op, Setting], list[str]]:
    """Each op's setting, and warnings about overrides that match nothing."""
    ops = list(program.walk())
    _check_names(options, {op.type for op in ops})
    base = Setting(str(options.level), bool(options.promote))
    found = dict.fromkeys(ops, base)
    warnings = []
    _apply_lists(found, ops, options)
    numbered = list(program.numbered())
    for position, region in enumerate(options.region, 1):
        members = region_members(region, numbered)
        if not members:
            warnings.append(f"region {position} matches no op")
        for op in members:
            found[op] = _within(found[op], region)
        _apply_lists(found, members, region)
    for glob in options.black_vars:
        touched = _variable_matcher([glob])
        matches = [(op, name) for op in ops if (name := touched(op))]
        found.update((op, replace(found[op], black_var=name)) for op, name in matches)
        if not matches:
            warnings.append(f"--black-vars {glob} matches no variable")
    if options.fp16_guard:
        outside = [op for op in ops if _GUARD_SCOPE not in op.scope]
        found.update((op, replace(found[op], unguarded=True)) for op in outside)
        if len(outside) == len(ops):
            saved, why = conventions(program), "no op was built inside an fp16_guard"
            if not saved.saves_guards:
                why = _UNSAVED_GUARD.format(saved.title)
            warnings.append(f"--fp16-guard was given, but {why}")
    return found, warnings


def _check_names(options: PrecisionOptions, present: set[str]) -> None:
    lists: list[PrecisionOptions | Region] = [options, *options.region]
    for name in (name for source in lists for name in source.white_list + source.black_list):
        if name not in present and name not in known_names():
            suggestion = did_you_mean(name, present) or did_you_mean(name, known_names())
            raise InputError(
                f"{name!r}, in a white or black list, is not a Paddle op.",
                f"{suggestion}`ampify inspect --ops` lists this program's ops.",
            )


def _apply_lists(
    found: dict[Op, Setting], ops: list[Op], source: PrecisionOptions | Region
) -> None:
    why = source.reason if isinstance(source, Region) else None
    for colour, names in (("white", source.white_list), ("black", source.black_list)):
        kinds = {_kind_named(name) for name in names}
        for op in ops if names else ():
            if op.type in names or op.kind in kinds:
                found[op] = replace(found[op], listed=colour, why_listed=why or None)


def _kind_named(name: str) -> str:
    """Either format's name for an op serves for both."""
    signature = pir_signature(name) or desc_signature(name)
    return signature.kind if signature else name


def _within(setting: Setting, region: Region) -> Setting:
    if region.level is not None:
        promote = setting.promote if region.level == setting.level else region.level != "O2"
        setting = replace(setting, level=region.level, promote=promote, region=region)
    return setting if region.promote is None else replace(setting, promote=region.promote)


def region_members(region: Region, numbered: list[Op]) -> list[Op]:
    ops = numbered
    if region.ops:
        ops = [op for r in op_ranges(region.ops) for op in numbered[r.start : r.stop]]
    if region.scope:
        in_scope = re.compile(translate(f"*/{region.scope.strip('/')}/*")).match
        ops = [op for op in ops if in_scope(f"/{op.scope}/")]
    if region.vars:
        ops = list(filter(_variable_matcher(region.vars), ops))
    return ops


def _variable_matcher(globs: Iterable[str]) -> Callable[[Op], str | None]:
    """Finds a matching variable that an op reads or writes."""
    matches = re.compile("|".join(map(translate, globs))).match

    def touched(op: Op) -> str | None:
        values = () if op.blocks else (*op.operands(), *op.results())
        return next((value.name for value in values if matches(value.name)), None)

    return touched
