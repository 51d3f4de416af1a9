"""Reads a split's folder, for any runtime, and checks that its files belong together."""

import json
from pathlib import Path

import msgspec

from ..errors import InputError
from ..files.inputs import read_bounded
from ..formats.folders import CLUSTER_NAME, is_split
from ..formats.programs import read_program
from ..options.transforms import read_transforms
from .fleet.fleet_split import FleetSplit
from .modes import StoredForm, form_of
from .plan import SplitPlan
from .split import Split

_AGAIN = "Run `ampify convert --servers` again, and keep its files together."
_MOST_BYTES = 2**26


def main_program(model: Path) -> Path:
    """The trainer's first main program if `model` is a split's folder, and else `model`."""
    return main_programs(model)[0] if is_split(model) else model


def main_programs(folder: Path) -> list[Path]:
    """The first main program of each role that is no server."""
    plan = read_plan(folder)
    paths = [folder / plan.file(role.name, "main") for role in plan.roles if role.kind != "server"]
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"{folder / CLUSTER_NAME} needs {missing[0]}, which is missing.", _AGAIN)
    return paths


def read_plan(folder: Path) -> SplitPlan:
    return _read_plan(folder)[1]


def _read_plan(folder: Path) -> tuple[StoredForm, SplitPlan]:
    path = folder / CLUSTER_NAME
    try:
        document = json.loads(read_bounded(path, _MOST_BYTES).decode("utf-8-sig"))
        is_known = isinstance(document, dict) and document.get("schema_version") == 1
        if is_known and (form := form_of(document)):
            return form, msgspec.convert(document, form.plan).checked()
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is not valid: {error}.", _AGAIN) from None
    raise InputError(
        f"{path} has no schema_version and runtime that this ampify reads.",
        "Upgrade ampify, or convert the model again.",
    )


def read_split(folder: Path) -> Split:
    def mismatch(problem: str) -> InputError:
        cause = f"{folder / CLUSTER_NAME} does not match its programs: {problem}."
        return InputError(cause, _AGAIN)

    form, plan = _read_plan(folder)
    programs = {}
    for name in (name for role in plan.roles for name in plan.files(role.name)):
        path = folder / name
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise mismatch(f"{name} is missing, or a link that leads out of the folder")
        programs[name] = read_program(path)
        if programs[name].format != plan.format:
            raise mismatch(f"{name} is in another format")
    split = form.split(plan, programs, transforms=read_transforms(folder))
    if problem := next(split.mismatches(), None):
        raise mismatch(problem)
    # Paddle runs the commands that a table config may name, so only a generated one is used.
    for name, text in split.configs().items():
        if read_bounded(folder / name, _MOST_BYTES).split() != text.encode().split():
            raise InputError(f"{folder / name} does not match {CLUSTER_NAME}.", _AGAIN)
    return split


def read_fleet_split(folder: Path) -> FleetSplit:
    split = read_split(folder)
    assert isinstance(split, FleetSplit)
    return split
