"""What the folders of both runtimes share: the roles, their files, and the head of cluster.json.

That file holds no paths. Every program's file name follows from its role and its number.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError
from ..formats.files import read_bounded
from ..formats.programs import read_program
from ..ir.model import Format, Program
from ..options import MOST_ROLES, RUNTIMES

Mode = Literal["sync", "async", "geo"]

CLUSTER_NAME = "cluster.json"
SCHEMA_VERSION = 1
TRAINER = "trainer"
CONVERT_AGAIN = "Run `ampify convert --servers` again, and keep its files together."

_MOST_BYTES = 2**26
_SUFFIXES = {"desc": ".pdmodel", "pir": ".json"}


def server_role(server: int) -> str:
    return f"server-{server}"


def roles(servers: int) -> list[str]:
    return [TRAINER, *map(server_role, range(servers))]


def program_file(role: str, stem: str, format: Format) -> str:
    return f"{role}/{stem}{_SUFFIXES[format]}"


def is_split(folder: Path) -> bool:
    return os.path.lexists(folder / CLUSTER_NAME)


def is_fleet(folder: Path) -> bool:
    return is_split(folder) and read_document(folder)["runtime"] == "fleet"


def main_program(model: Path) -> Path:
    """The trainer's first main program if `model` is a split's folder, and else `model`."""
    if not is_split(model):
        return model
    is_pir = read_document(model).get("format") == "pir"
    path = model / program_file(TRAINER, "main", "pir" if is_pir else "desc")
    if not path.is_file():
        raise InputError(f"{model / CLUSTER_NAME} needs {path}, which is missing.", CONVERT_AGAIN)
    return path


def read_document(folder: Path) -> dict[str, Any]:
    """The file of either runtime, with its version and runtime checked."""
    path = folder / CLUSTER_NAME
    try:
        document = json.loads(read_bounded(path, _MOST_BYTES).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", CONVERT_AGAIN) from error
    if not isinstance(document, dict) or document.get("runtime") not in RUNTIMES:
        raise InputError(f"{path} names no runtime that ampify knows.", CONVERT_AGAIN)
    if document.get("schema_version") != SCHEMA_VERSION:
        raise InputError(
            f"{path} does not have schema_version {SCHEMA_VERSION}, which this ampify reads.",
            "Upgrade ampify, or convert the model again.",
        )
    return document


def read_programs(folder: Path, names: Iterable[str], format: Format) -> dict[str, Program]:
    programs = {}
    for name in names:
        path = folder / name
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise mismatch(folder, f"{name} is missing, or a link that leads out of the folder")
        programs[name] = read_program(path)
        if programs[name].format != format:
            raise mismatch(folder, f"{name} is in another format")
    return programs


def invalid(folder: Path, problem: ValueError) -> InputError:
    return InputError(f"{folder / CLUSTER_NAME} is not valid: {problem}.", CONVERT_AGAIN)


def mismatch(folder: Path, problem: str) -> InputError:
    cause = f"{folder / CLUSTER_NAME} does not match its programs: {problem}."
    return InputError(cause, CONVERT_AGAIN)


def check_roles(servers: int, trainers: int) -> None:
    if not (1 <= servers <= MOST_ROLES and 1 <= trainers <= MOST_ROLES):
        raise ValueError(f"it must have from 1 to {MOST_ROLES} servers, and trainers")
