"""A job's YAML config, and the record by which a converted folder finds it again."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import AmpifyError, InputError, RunError
from ..files.inputs import read_bounded

RECORD_NAME = "paddlerec.json"

_MOST_BYTES, _MOST_SETTINGS = 2**20, 10_000


class JobRecord(msgspec.Struct, frozen=True):
    """What `train` and `export` need to know of the job that a folder was converted from."""

    config: str
    # In the order of create_feeds(), which is that of the reader's samples.
    feeds: tuple[str, ...]
    # Whether the model's code read the batch size, so that it may take no other.
    reads_batch_size: bool = False
    # What `export` returns, where the program shows no single prediction.
    results: tuple[str, ...] = ()
    schema_version: int = 1


def read_record(folder: Path) -> JobRecord | None:
    path = folder / RECORD_NAME
    if not os.path.lexists(path):
        return None
    try:
        return msgspec.json.decode(read_bounded(path, _MOST_BYTES), type=JobRecord)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}.", "Convert the job again.") from None


@dataclass(frozen=True)
class JobConfig:
    """`settings` are flat, as the job's own code expects them: `runner.epochs`."""

    path: Path
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        return self.path.parent

    def count(self, key: str) -> int | None:
        given = self.settings.get(key)
        if given is not None and (type(given) is not int or given < 1):
            raise InputError(f"{self.path}: {key} is {given!r}.", "Give a whole number above 0.")
        return given

    def place(self, key: str) -> Path | None:
        """A file or folder, which is named from the config's own folder."""
        given = self.settings.get(key)
        return Path(os.path.normpath(self.folder / str(given))) if given else None

    def add_import_paths(self) -> None:
        """Lets the job's code import its neighbours and, in PaddleRec's own tree, its tools."""
        roots = [up for up in self.folder.parents if (up / "tools/static_trainer.py").is_file()]
        folders = [self.folder, *(place for up in roots[:1] for place in (up / "tools", up))]
        sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]

    @contextmanager
    def blamed(self, remedy: str) -> Iterator[None]:
        """Reports what the job's code raises as bad input, with the last line of its own."""
        try:
            yield
        except AmpifyError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.folder)]
            where = f"{own[-1].filename}, line {own[-1].lineno}," if own else "the job's code"
            said = " ".join(str(error).split())[:400].removesuffix(".")
            if isinstance(error, ModuleNotFoundError):
                remedy = f"Install {error.name} in the Python that runs ampify."
            raise InputError(f"{where} raised {type(error).__name__}: {said}.", remedy) from error


def read_job_config(path: Path) -> JobConfig:
    try:
        import yaml
    except ModuleNotFoundError:
        cause = f"reading {path} needs PyYAML, which is not installed."
        raise RunError(cause, "Install ampify's `paddle` extra, or `pip install pyyaml`.") from None

    remedy = "Give a PaddleRec config, which has the sections runner and hyper_parameters."
    try:
        document = yaml.safe_load(read_bounded(path, _MOST_BYTES))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = f"{path} is not valid YAML: {' '.join(str(error).split())}."
        raise InputError(cause, remedy) from None
    if not (isinstance(document, dict) and document.keys() & {"runner", "hyper_parameters"}):
        raise InputError(f"{path} is not the config of a PaddleRec job.", remedy)
    # Not resolved: a config that is a link belongs to the code beside the link.
    place = Path(os.path.abspath(path))  # noqa: PTH100
    located = {"yaml_path": str(place), "config_abs_dir": str(place.parent)}
    return JobConfig(place, _flattened(document, path) | located)


def _flattened(document: dict[Any, Any], path: Path) -> dict[str, Any]:
    settings, sections, seen = {}, [("", document)], 0
    for prefix, section in sections:
        seen += len(section)
        # YAML's aliases can make a small file a huge tree, or an endless one.
        if seen > _MOST_SETTINGS:
            cause = f"{path} has more than {_MOST_SETTINGS:,} settings, which is ampify's limit."
            raise InputError(cause, "Check it for a section that contains itself.")
        for key, given in section.items():
            if isinstance(given, dict):
                sections.append((f"{prefix}{key}.", given))
            else:
                settings[f"{prefix}{key}"] = given
    return settings
