"""Finds the main program and the startup program of a training job among the files of a folder."""

from contextlib import suppress
from pathlib import Path

from ..errors import InputError, listed
from ..formats.folders import load_program
from ..formats.programs import looks_like_program, read_program
from ..ir.model import Program
from .graph import is_training


def load_main(model: Path) -> tuple[Path, Program]:
    """As `load_program`, but among a folder's several programs it takes the one that trains."""
    files = _program_files(model)
    training = [file for file in files if _trains(file)] if len(files) > 1 else []
    return load_program(training[0] if len(training) == 1 else model)


def find_startup(path: Path, main: Program) -> tuple[Path, Program] | None:
    """The program beside `path` that is named as its startup program, or makes what it stores."""
    others = [file for file in _program_files(path.parent) if file != path]
    named = [file for file in others if "startup" in file.name.lower()]
    twins = [file for file in named if file.name == path.name.replace("main", "startup")]
    if len(twins or named) == 1:
        (file,) = twins or named
        return file, read_program(file)
    found = []
    for file in named or others:
        with suppress(InputError):
            if _starts(program := read_program(file), main):
                found.append((file, program))
    if len(found) > 1:
        names = listed([file.name for file, _ in found])
        cause = f"several programs could be the startup program of {path}: {names}."
        raise InputError(cause, "Name the right one to `ampify convert`, with --startup.")
    return found[0] if found else None


def _program_files(folder: Path) -> list[Path]:
    return [
        file for file in sorted(folder.glob("*")) if file.is_file() and looks_like_program(file)
    ]


def _trains(file: Path) -> bool:
    with suppress(InputError):
        return is_training(read_program(file))
    return False


def _starts(program: Program, main: Program) -> bool:
    if program.format != main.format or is_training(program) or program.feeds():
        return False
    made = {v.name for op in program.body.ops for v in op.results() if v.cell.persistable}
    return not made.isdisjoint(main.persistables())
