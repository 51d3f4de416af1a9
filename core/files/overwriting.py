"""The one check of what a command may write: never its inputs, nor what ampify did not write."""

import glob
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatch
from itertools import permutations
from pathlib import Path

from msgspec import Struct

from ..errors import InputError
from .locks import LOCK_PREFIX
from .output import PARTIAL_PREFIX


class Output(Struct, frozen=True):
    """A file or a folder that the option `flag` names."""

    flag: str
    path: Path
    # Whether what lies there already may be written to. It is not asked of what is empty.
    is_ours: Callable[[Path], bool]
    is_folder: bool = False


def check_outputs(outputs: Sequence[Output], inputs: Iterable[Path]) -> None:
    """Refuses the outputs before any work is done. An input is a file, a folder or a glob."""
    read = list(inputs)
    for output in outputs:
        try:
            _check_apart(output, read)
            _check_place(output, [other.path.resolve() for other in outputs])
        except (OSError, RuntimeError) as error:
            raise InputError(f"{output.path} cannot be used: {error}.", _another(output)) from error
    for first, second in permutations(outputs, 2):
        outer, inner = first.path.resolve(), second.path.resolve()
        if inner == outer or (not first.is_folder and inner.is_relative_to(outer)):
            cause = f"{second.flag} would overwrite {first.path}, which {first.flag} writes."
            raise InputError(cause, _another(second))


def _check_apart(output: Output, inputs: Sequence[Path]) -> None:
    # A link may lead out of an input or into it, so either spelling may lie within one.
    spellings = {Path(os.path.abspath(output.path)), output.path.resolve()}  # noqa: PTH100
    for given in inputs:
        if output.path.resolve() == given.resolve():
            cause = f"{output.flag} would overwrite the input {given}."
            raise InputError(cause, _another(output))
        if any(_covers(given, path) for path in spellings):
            cause = f"{output.flag} would write {output.path} among the inputs in {given}."
            raise InputError(cause, "Keep outputs apart from what the command reads.")


def _covers(given: Path, path: Path) -> bool:
    """Whether reading `given` would come upon `path`."""
    spellings = {Path(os.path.abspath(given)), given.resolve()}  # noqa: PTH100
    if os.path.lexists(given) or not glob.has_magic(str(given)):
        return any(map(path.is_relative_to, spellings))
    return any(_matches(pattern.parts, path.parts) for pattern in spellings)


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether the glob finds that path, or a folder above it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(pattern[1:], parts[start:]) for start in range(len(parts) + 1))
    is_first = bool(parts) and (parts[0] == pattern[0] or fnmatch(parts[0], pattern[0]))
    return is_first and _matches(pattern[1:], parts[1:])


def _check_place(output: Output, all_outputs: Collection[Path]) -> None:
    path = output.path.resolve()
    if not output.is_folder and path.exists() and not path.is_file():
        if path.is_dir():
            raise InputError(f"{output.path} is a folder, not a file.", _another(output))
        return  # a device or a pipe, such as /dev/stdout
    folder = path if output.is_folder else path.parent
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder.", _another(output))
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is no folder that can be written to.", _another(output))
    if not path.exists():
        return
    if output.is_folder:
        is_empty = all(
            any(o.is_relative_to(entry) for o in all_outputs) for entry in _entries(path)
        )
        cause = f"{output.path} is not empty, and ampify did not write it for {output.flag}."
    else:
        is_empty = not path.stat().st_size
        cause = f"{output.flag} would replace {output.path}, which is not a file that it wrote."
    if not (is_empty or output.is_ours(path)):
        raise InputError(cause, f"Move that away, or {_another(output).lower()}")


def _another(output: Output) -> str:
    return f"Choose another {'folder' if output.is_folder else 'file'} with {output.flag}."


def _entries(folder: Path) -> list[Path]:
    """Without ampify's own scratch files, and what the root of every Linux disk has."""
    ignored = (PARTIAL_PREFIX, LOCK_PREFIX, "lost+found")
    return [path for path in folder.iterdir() if not path.name.startswith(ignored)]


def check_target(
    target: Path, force: bool, files: Collection[Path], folders: Collection[Path] = ()
) -> None:
    """For the folder of -o, which --force may replace. It may lie below the folders of the input
    `files`, but not within the input `folders`."""

    def is_forced(folder: Path) -> bool:
        if not force:
            remedy = "Add --force to replace an earlier output, or choose another folder with -o."
            raise InputError(f"{target} is not empty.", remedy)
        return True

    for path in files:
        places = (path.parent, Path(os.path.realpath(path)).parent, path)
        if os.path.realpath(target) in map(os.path.realpath, places):
            cause = f"writing to {target} would overwrite the input {path}."
            raise InputError(cause, "Choose another folder with -o.")
    check_outputs([Output("-o", target, is_forced, is_folder=True)], folders)


def check_replaceable(
    target: Path, names: Collection[str], earlier: Collection[str], inputs: Collection[Path]
) -> None:
    """Once the `names` to be written into that folder are known: refuses to replace a file that
    is not among those that the `earlier` run wrote, or one that this run reads."""
    if not target.exists():
        return
    read = {path.resolve() for path in inputs}
    for name in (*names, *earlier):
        path = target / name
        is_foreign = name not in earlier and os.path.lexists(path)
        behind_link = path.parent.resolve() != target.resolve() / Path(name).parent
        if is_foreign or behind_link or path.is_dir() or path.resolve() in read:
            raise InputError(
                f"{path} is in the way, and --force replaces only what this command wrote before.",
                "Move it away, or choose another folder with -o.",
            )
