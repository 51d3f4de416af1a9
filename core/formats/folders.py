"""Finding a model's files in the folder that a user names."""

import os
import re
from pathlib import Path

from ..errors import InputError
from ..files.inputs import unreadable
from ..ir.completeness import undefined_values
from ..ir.model import Program
from .programs import looks_like_program, read_program

CLUSTER_NAME = "cluster.json"

_GENERIC_STEMS = ("inference", "__model__")
_OWN_NAME = re.compile(r".*\.(pdmodel|pdiparams)|__model__|inference\.json")
_ARCHIVE_NAME = re.compile(r"(\.*[^.].*?)\.(?:tar|tar\.gz|tgz)", re.IGNORECASE)


def is_split(folder: Path) -> bool:
    return os.path.lexists(folder / CLUSTER_NAME)


def find_program(model: Path) -> Path:
    """`model` itself, or the one main program in that folder."""
    if not os.path.isdir(model):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return model
    files = _files_in(model)
    found = [path for path in files if looks_like_program(path)]
    # Reading a file that is only named like a program tells the user what it is instead.
    found = found or [p for p in files if p.suffix == ".pdmodel" or p.stem in _GENERIC_STEMS][:1]
    found = [path for path in found if "startup" not in path.name] or found
    if not found:
        raise InputError(
            f"{model} holds no Paddle program.",
            "Give the folder that holds the .pdmodel, __model__ or .json file, or that file.",
        )
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"{model} holds several programs: {names}.", "Name the one that you mean.")
    return found[0]


def program_inputs(model: Path) -> list[Path]:
    """What a command reads of the program that `model` names, so that it writes nothing there.

    That is its whole folder, unless the user works in that folder or names one of its files.
    """
    if model.is_dir() and not Path.cwd().is_relative_to(model.resolve()):
        return [model]
    folder = model if model.is_dir() else model.parent
    programs = (
        [path for path in _files_in(folder) if looks_like_program(path)] if folder.is_dir() else []
    )
    return [*programs, *(p.with_suffix(end) for p in programs for end in (".pdparams", ".pdopt"))]


def holds_model(folder: Path) -> bool:
    """Whether a model's own files lie in `folder`, even if they are damaged."""
    return any(_OWN_NAME.fullmatch(p.name) or looks_like_program(p) for p in _files_in(folder))


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("._"))
    except OSError as error:
        raise unreadable(folder, error) from error


def archive_stem(path: Path) -> str | None:
    """The name without its suffix, if `path` is named as a tar file and is no folder."""
    match = _ARCHIVE_NAME.fullmatch(path.name)
    return match[1] if match and not os.path.isdir(path) else None  # noqa: PTH112


def load_program(model: Path) -> tuple[Path, Program]:
    """The program that `model` names, with its file."""
    path = find_program(model)
    program = read_program(path)
    if undefined := undefined_values(program):
        raise InputError(
            f"{path} reads {undefined[0].name}, which nothing feeds, stores or computes.",
            "The program is incomplete; export the model again.",
        )
    return path, program


def model_name(path: Path) -> str:
    if path.stem in _GENERIC_STEMS:
        return path.absolute().parent.resolve().name or path.stem
    return path.stem
