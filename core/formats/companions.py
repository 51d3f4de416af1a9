"""The files beside a program that its loader needs: dictionaries, tokenizers, configs, labels."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct, field

from ..errors import listed
from ..files.inputs import unreadable
from .folders import holds_model
from .programs import looks_like_program

_FILE_BYTES = 2**27
_TOTAL_BYTES = 2**29
_MOST_FILES = 1000
_MOST_DEPTH = 2
_MOST_FOLDERS = 200
_NAMES_SHOWN = 5

# Files with these suffixes are carried whatever their names. Text files are not carried from
# beside a training program, where they are more likely its data.
_CONFIG_SUFFIXES = frozenset(
    {".yml", ".yaml", ".toml", ".ini", ".properties", ".prototxt", ".pbtxt", ".info"}
)
_TEXT_SUFFIXES = frozenset(
    {".txt", ".json", ".md", ".jinja", ".dic", ".model", ".spm", ".bpe", ".names", ".list", ".map"}
)
# A file whose path has one of these words is carried, unless it has a foreign suffix.
_WORDS = re.compile(
    r"vocab|token|lexicon|(sentence|s)piece|(?<!pre)dict|(?<![a-z])(labels?|merges|conf|configs?"
    r"|cfg|class(es)?|keys|chars?|charset|phones?|assets|mean|std|stats|cmvn|licen[cs]e|notice)"
    r"(?![a-z])"
)
_FOREIGN_SUFFIXES = re.compile(
    r"\.(pd[a-z]*|onnx|bin|safetensors|pth?|ckpt|h5|pb|tflite|nb|gguf|engine|trt|msgpack"
    r"|tar|t?gz|zip|pyc|jpe?g|png|bmp)"
)


class Companions(Struct):
    """Names are relative to the model's folder. `warnings` tell of those that should be carried."""

    carried: dict[str, Path] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_companions(folder: Path, own: Collection[Path], trains: bool = False) -> Companions:
    """`own` are the files and folders that a conversion reads or writes in some other way."""
    found, left = Companions(), _TOTAL_BYTES
    suffixes = _CONFIG_SUFFIXES if trains else _CONFIG_SUFFIXES | _TEXT_SUFFIXES
    root, taken = folder.resolve(), {_place(path) for path in own}
    missed: dict[str, list[str]] = {}
    try:
        for path in _entries(folder, taken):
            name = path.relative_to(folder).as_posix()
            problem, is_wanted = None, _is_wanted(name, suffixes)
            if not Path(os.path.realpath(path)).is_relative_to(root):
                problem = "a link out of the folder" if is_wanted else None
            elif path.is_file() and is_wanted and not _is_of_a_model(path, taken):
                size = path.stat().st_size
                if not os.access(path, os.R_OK):
                    problem = "unreadable"
                elif size > min(_FILE_BYTES, left) or len(found.carried) == _MOST_FILES:
                    problem = "past ampify's limits for such files"
                else:
                    found.carried[name], left = path, left - size
                    continue
            found.left_out.append(name)
            if problem:
                missed.setdefault(problem, []).append(name)
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from error
    for problem, names in missed.items():
        found.warnings.append(f"not copied, as {problem}: {listed(names, _NAMES_SHOWN)}")
    return found


def _place(path: Path) -> Path:
    """The absolute path, without following a link in its last part."""
    return path.absolute().parent.resolve() / path.name


def _entries(top: Path, taken: set[Path]) -> Iterator[Path]:
    """The files near `top`, and each folder that is not entered."""
    folders = [(top, 0)]
    for folder, depth in folders:
        place = folder.resolve()
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "__pycache__")) or place / path.name in taken:
                continue
            is_near = depth < _MOST_DEPTH and len(folders) < _MOST_FOLDERS
            is_open = not path.is_symlink() and path.is_dir() and os.access(path, os.R_OK | os.X_OK)
            if is_near and is_open and _may_help(path, top):
                folders.append((path, depth + 1))
            else:
                yield path


def _may_help(folder: Path, top: Path) -> bool:
    """Whether to search a folder: it holds no model, and some name there suggests a companion."""
    names = [folder.relative_to(top).as_posix(), *(path.name for path in folder.iterdir())]
    return any(_WORDS.search(name.lower()) for name in names) and not holds_model(folder)


def _is_wanted(name: str, suffixes: Collection[str]) -> bool:
    suffix = Path(name).suffix.lower()
    if _WORDS.search(name.lower()):
        return not _FOREIGN_SUFFIXES.fullmatch(suffix)
    return "/" not in name and suffix in suffixes


def _is_of_a_model(path: Path, taken: set[Path]) -> bool:
    """Whether this is another program, a weight that has a file of its own, or their notes."""
    if path.name.endswith(".pdiparams.info"):
        stems = {file.stem for file in taken}
        return path.name.removesuffix(".pdiparams.info") not in stems
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(12) == bytes(12) or looks_like_program(path)
