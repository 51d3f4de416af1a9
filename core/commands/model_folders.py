"""What the commands do alike with an archive, and with a folder of several models."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypedDict, TypeVar

from ..errors import AmpifyError, CheckError, InputError
from ..files.inputs import unreadable
from ..formats.folders import archive_stem, holds_model, is_split
from ..report.document import read_report

_MOST_DEPTH = 4
_MOST_FOLDERS = 2000


class Result(Protocol):
    @property
    def report(self) -> Mapping[str, object]: ...

    @property
    def failures(self) -> tuple[str, ...]: ...


R = TypeVar("R", bound=Result)


class FolderReport(TypedDict):
    passed: bool
    failures: list[str]
    warnings: list[str]
    exit_code: int
    # For each model: `model`, `passed`, `failures`, `exit_code`, and its own report if it has one.
    models: list[Mapping[str, object]]


@dataclass(frozen=True)
class FolderResult(Generic[R]):
    """Each model's result, or the error that stopped it, by its path in the folder."""

    models: Mapping[str, R | AmpifyError]
    warnings: tuple[str, ...] = ()
    # What `convert` wrote, and the files that it carried from the top of the folder.
    output: Path | None = None
    companions: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        return tuple(f"{name}: {text}" for name, m in self.models.items() for text in _failures(m))

    @property
    def exit_code(self) -> int:
        return max(map(_exit_code, self.models.values()))

    @property
    def results(self) -> dict[str, R]:
        return {name: m for name, m in self.models.items() if not isinstance(m, AmpifyError)}

    @property
    def report(self) -> FolderReport:
        warnings = list(self.warnings)
        for name, result in self.results.items():
            own = result.report["warnings"]
            assert isinstance(own, list)
            warnings += [f"{name}: {text}" for text in own]
        return {
            "passed": self.passed,
            "failures": list(self.failures),
            "warnings": warnings,
            "exit_code": self.exit_code,
            "models": [_entry(name, model) for name, model in self.models.items()],
        }


def _failures(model: Result | AmpifyError) -> tuple[str, ...]:
    return (str(model),) if isinstance(model, AmpifyError) else model.failures


def _exit_code(model: Result | AmpifyError) -> int:
    if isinstance(model, AmpifyError):
        return model.exit_code
    return CheckError.exit_code if model.failures else 0


def _entry(name: str, model: Result | AmpifyError) -> Mapping[str, object]:
    code = _exit_code(model)
    head = {"model": name, "passed": not code, "failures": [*_failures(model)], "exit_code": code}
    # `head` comes first in order, and wins.
    return {**head, **({} if isinstance(model, AmpifyError) else model.report), **head}


@contextmanager
def opened(model: Path) -> Iterator[Path]:
    """`model` itself, or for an archive a folder with its files."""
    if archive_stem(model) is None:
        yield model
        return
    from ..formats.archives import unpacked

    with unpacked(model) as folder:
        yield folder


@dataclass
class ModelFolder:
    """`models` are folders and archives, by their paths below `path` without `.tar`."""

    path: Path
    models: dict[str, Path] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, own_flags: Mapping[str, object]) -> None:
        """Refuses those of the flags that were given, since each names one model's file."""
        for flag in filter(own_flags.get, own_flags):
            cause = f"--{flag} is for one model, and {self.path} holds several."
            raise InputError(cause, "Name that model's own folder.")

    def each(self, command: Callable[[str, Path], R]) -> FolderResult[R]:
        """Gives `command` each model's name and folder. One that fails does not stop the rest."""
        results: dict[str, R | AmpifyError] = {}
        for name, model in self.models.items():
            try:
                with opened(model) as folder:
                    results[name] = command(name, folder)
            except AmpifyError as error:
                results[name] = error.with_traceback(None)
        return FolderResult(results, tuple(self.warnings))


def find_models(folder: Path, originals: bool = False) -> ModelFolder | None:
    """The models below `folder`, or None if it is one itself or holds none.

    With `originals`, what ampify wrote there is passed over, unless there is nothing else.
    """
    if not os.path.isdir(folder) or _is_model(folder):  # noqa: PTH112 - as in find_program
        return None
    try:
        found = _search(folder, originals)
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from error
    if originals and not found.models:
        return find_models(folder)
    if found.warnings and not found.models:
        raise InputError(f"{folder} holds no model: {found.warnings[0]}.", "Name the model itself.")
    return found if found.models else None


def _is_model(folder: Path) -> bool:
    return is_split(folder) or holds_model(folder)


def _search(top: Path, originals: bool) -> ModelFolder:
    found, folders = ModelFolder(top), [top]
    for folder in folders:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(top)
            if path.name.startswith("."):
                continue
            if not Path(os.path.realpath(path)).is_relative_to(top.resolve()):
                if archive_stem(path) or (path.is_dir() and _is_model(path)):
                    found.warnings.append(f"{name} was left out, as a link out of the folder")
            elif stem := archive_stem(path):
                from ..formats.archives import may_hold_a_model

                # An archive that lies beside its own contents was unpacked already.
                if not path.with_name(stem).is_dir() and may_hold_a_model(path):
                    found.models[name.with_name(stem).as_posix()] = path
            elif not path.is_dir():
                continue
            elif originals and read_report(path):
                found.warnings.append(f"{name} was left out, as the output of a conversion")
            elif _is_model(path):
                found.models[name.as_posix()] = path
            elif len(name.parts) < _MOST_DEPTH and not path.is_symlink():
                folders.append(path)
        if len(folders) > _MOST_FOLDERS:
            cause = f"{top} holds no Paddle program, and over {_MOST_FOLDERS:,} folders to look in."
            raise InputError(cause, "Give a folder that holds only models.")
    found.models = dict(sorted(found.models.items()))
    return found
