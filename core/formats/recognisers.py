"""A text recogniser's dictionary and input shape, from the files that PaddleOCR keeps them in."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..files.inputs import read_bounded
from ..ir.model import Program

_MOST_BYTES = 2**24
_CONFIG_NAME = "inference.yml"
# PaddleOCR's and RapidOCR's, for a model that takes any width.
_USUAL_WIDTH = 320


@dataclass
class Recogniser:
    """`characters` are without CTC's blank, and without the space that may follow them."""

    image_shape: list[int] | None
    characters: list[str] | None = None
    source: Path | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, str]:
        """RapidOCR reads `character`."""
        entries = {"character": "\n".join(self.characters)} if self.characters else {}
        if self.image_shape:
            entries["image_shape"] = json.dumps(self.image_shape)
        return entries


def find_recogniser(program: Program, *places: Iterable[Path]) -> Recogniser | None:
    """None unless the model turns an image into a row of scores for each step.

    Each of `places` is the files of one folder, and the first with a dictionary that fits wins.
    """
    feeds = [feed.shape or () for feed in program.feeds()]
    outputs = [value.shape or () for _, value in program.fetches()]
    if [*map(len, feeds), None, *map(len, outputs)] != [4, None, 3]:
        return None
    (_, channels, height, width), classes = feeds[0], outputs[0][-1]
    if channels not in (1, 3) or classes < 3 or (0 < width <= height):
        return None
    shape = [channels, height, width if width > 0 else _USUAL_WIDTH]
    found = Recogniser(shape if height > 0 else None)
    for files in places:
        fitting = {}
        for path in files:
            characters = _characters(path, found)
            if classes - len(characters) in (1, 2):
                fitting[path] = characters
        if fitting:
            _choose(found, fitting)
            break
    return found if found.characters or found.image_shape or found.warnings else None


def _choose(found: Recogniser, fitting: dict[Path, list[str]]) -> None:
    source = next((path for path in fitting if path.name == _CONFIG_NAME), None)
    if source is None and len(set(map(tuple, fitting.values()))) > 1:
        names = " and ".join(path.name for path in fitting)
        found.warnings.append(f"{names} differ and fit alike, so the export has no dictionary")
        return
    source = source or next(iter(fitting))
    if "\n".join(fitting[source]).splitlines() != fitting[source]:
        cause = f"{source.name} has a line break among its characters"
        found.warnings.append(f"{cause}, so the export has no dictionary")
        return
    found.characters, found.source = fitting[source], source


def _characters(path: Path, found: Recogniser) -> list[str]:
    """What the file lists, if it is a dictionary. A config also gives `found` its shape."""
    if (path.name != _CONFIG_NAME and path.suffix != ".txt") or path.stat().st_size > _MOST_BYTES:
        return []
    try:
        text = read_bounded(path, _MOST_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        found.warnings.append(f"{path.name} is not UTF-8 text, so it was not read as a dictionary")
        return []
    if path.name == _CONFIG_NAME:
        return _configured(text, found)
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    # A list of labels or of files may have as many lines by chance.
    return lines if 2 * sum(len(line) == 1 for line in lines) > len(lines) else []


def _configured(text: str, found: Recogniser) -> list[str]:
    import yaml

    try:
        # This loader makes only text, lists and tables, so that 0 and ~ stay characters.
        config = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        for step in config.get("PreProcess", {}).get("transform_ops", ()):
            if "RecResizeImg" in step:
                found.image_shape = list(map(int, step["RecResizeImg"]["image_shape"]))
        characters = config.get("PostProcess", {}).get("character_dict", [])
        return [character for character in characters if isinstance(character, str)]
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
        found.warnings.append(f"{_CONFIG_NAME} is not as PaddleOCR writes it, and was not read")
        return []
