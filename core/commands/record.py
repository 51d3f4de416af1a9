"""`record`: run the user's own command, and save what each of its models is fed."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, TypedDict

from ..data.recordings import Recorded, recorded_models
from ..errors import InputError
from ..files.overwriting import Output, check_outputs
from ..options import StrPath
from ..options.declaration import Options, option
from ..options.parsers import byte_size, count, path_as_given
from ..recording import startup
from ..recording.writer import PROBLEMS_NAME, SETTINGS_NAME, SKIPPED_FOLDER, Settings
from ..report.units import counted

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class RecordOptions(Options):
    heading = "Recording"

    output: Path = option(
        Path(),
        path_as_given,
        "Where to write. An earlier recording there is added to.",
        "DIR",
        short="-o",
        required=True,
    )
    max_files: int = option(100, count(1), "The most runs to save of each model.", "N")
    max_bytes: int = option(2**30, byte_size, "The most to save in all.", "SIZE", shown="1GiB")


class RecordedModel(TypedDict):
    model: str
    # The file that the command loaded, if it loaded one.
    program: str | None
    files: int
    new_files: int
    bytes: int
    # The runs that were past the bounds.
    skipped: int


class Recording(TypedDict):
    passed: bool
    failures: list[str]
    exit_code: int
    output: str
    models: list[RecordedModel]
    warnings: list[str]


@dataclass(frozen=True)
class RecordResult:
    """`report` is what `record --json` prints."""

    report: Recording

    @property
    def exit_code(self) -> int:
        """The command's own."""
        return self.report["exit_code"]


def record(
    command: Sequence[StrPath],
    output: StrPath,
    *,
    stdout: IO[str] | None = None,
    **options: Any,
) -> RecordResult:
    """Runs `command`, and adds its models' feeds to `output` as MODEL/*.npz.

    `options` are the flags of `ampify record`: `max_files` and `max_bytes`.
    """
    bounds = RecordOptions.of(output=output, **options)
    folder = bounds.output
    before = {model.folder: len(model.files) for model in _earlier_models(folder)}
    with tempfile.TemporaryDirectory(prefix="ampify-") as temporary:
        control = Path(temporary)
        _prepare(control, Settings(str(folder.resolve()), bounds.max_files, bounds.max_bytes))
        code = _run(command, control, stdout)
        models = [_entry(m, before.get(m.folder, 0), control) for m in recorded_models(folder)]
        problems = (control / PROBLEMS_NAME).read_text("utf-8").splitlines()
    report: Recording = {
        "passed": not code,
        "failures": [f"the command exited with {code}"] if code else [],
        "exit_code": code,
        "output": str(folder),
        "models": models,
        "warnings": _warnings(models, list(dict.fromkeys(problems)), bounds.max_files),
    }
    return RecordResult(report)


def _earlier_models(folder: Path) -> list[Recorded]:
    """Refuses, before the command runs, a folder that could not take the recording."""

    def is_recording(folder: Path) -> bool:
        if not any(model.identity for model in recorded_models(folder)):
            cause = f"{folder} is not empty, and holds no recording to add to."
            raise InputError(cause, "Choose another folder with -o.")
        return True

    check_outputs([Output("-o", folder, is_recording, is_folder=True)], [])
    return recorded_models(folder)


def _prepare(control: Path, settings: Settings) -> None:
    source = Path(startup.__file__)
    shutil.copytree(source.parent, control / startup.PACKAGE)
    shutil.copyfile(source, control / "sitecustomize.py")
    (control / SETTINGS_NAME).write_text(json.dumps(asdict(settings)))
    (control / PROBLEMS_NAME).touch()
    (control / SKIPPED_FOLDER).mkdir()


def _run(command: Sequence[StrPath], control: Path, stdout: IO[str] | None) -> int:
    if isinstance(command, str) or not command:
        raise InputError("there is no command to run.", "Give its words after `--`, unquoted.")
    search_path = os.pathsep.join(filter(None, (str(control), os.environ.get("PYTHONPATH"))))
    try:
        child = subprocess.Popen(
            command, env=os.environ | {"PYTHONPATH": search_path}, stdout=stdout
        )
    except OSError as error:
        cause = f"{command[0]} cannot be run: {error.strerror}."
        raise InputError(cause, "Give the command as in: -- python app.py photo.jpg") from error
    with _signals_left_to(child):
        code = child.wait()
    # As a shell tells of a signal.
    return code if code >= 0 else 128 - code


@contextmanager
def _signals_left_to(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """A server is ended by a signal, and its recording must still be told of."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def relay(number: int, frame: object) -> None:
        # A terminal sends its Ctrl-C to the command too.
        if number != signal.SIGINT or not _is_in_foreground():
            child.send_signal(number)

    before = {number: signal.signal(number, relay) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    if os.name != "posix":
        return True
    with suppress(OSError), Path(os.ctermid()).open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _entry(model: Recorded, files_before: int, control: Path) -> RecordedModel:
    tally = control / SKIPPED_FOLDER / model.folder.name
    return {
        "model": model.folder.name,
        "program": model.identity.path if model.identity else None,
        "files": len(model.files),
        "new_files": len(model.files) - files_before,
        "bytes": sum(file.stat().st_size for file in model.files),
        "skipped": tally.stat().st_size if tally.exists() else 0,
    }


def _warnings(models: list[RecordedModel], problems: list[str], max_files: int) -> list[str]:
    warnings = [f"some runs were not saved: {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
    for model in models:
        if model["skipped"]:
            flag = "--max-files" if model["files"] >= max_files else "--max-bytes"
            warnings.append(
                f"{model['model']}: {counted(model['skipped'], 'run')} past {flag} not saved"
            )
    if not warnings and not any(model["new_files"] for model in models):
        warnings.append(
            "no model was seen, so nothing was recorded. The command must run one through Paddle's "
            "Predictor, Executor or jit.load, in a Python that reads PYTHONPATH (no -I, -E or -S)"
        )
    return warnings
