"""Which .onnx or .xml file is to be verified: one that the user names, or one in a folder."""

from dataclasses import dataclass
from pathlib import Path

from ...analysis.graph import is_training
from ...errors import InputError
from ...files.inputs import read_bounded, require_file
from ...ir.model import Program
from ...options.config_file import recorded_options
from ...targets import Target, target_named
from ...targets.auto import Candidate

_TARGETS = {".onnx": "onnx", ".xml": "openvino"}
_MOST_XML_BYTES = 2**28


@dataclass(frozen=True)
class ExportedFile:
    path: Path
    # Without the converted Paddle program that it was made from.
    is_alone: bool = False
    # By --target auto, for its speed against Paddle Inference.
    was_chosen: bool = False

    @property
    def target(self) -> Target:
        return target_named(_TARGETS[self.path.suffix.lower()])

    def has_bfloat16(self) -> bool:
        is_xml = self.path.suffix.lower() == ".xml"
        return is_xml and b'"bf16"' in read_bounded(self.path, _MOST_XML_BYTES)


def named_file(
    path: Path, original: tuple[Path, Program], target: str | None
) -> ExportedFile | None:
    """None if `path` is no such file. `target` is the flag."""
    if path.suffix.lower() not in _TARGETS or path.is_dir():
        return None
    require_file(path)
    found = ExportedFile(path, is_alone=True)
    if is_training(original[1]):
        cause = f"{path} is an inference model, and {original[0]} trains."
        raise InputError(cause, "Give the model that was saved for inference.")
    if target and target_named(target) is not found.target:
        raise InputError(f"{path} is verified as --target {found.target.name}.", "Leave it out.")
    return found


def file_in(folder: Path, program: Program, target: Target, is_named: bool) -> ExportedFile | None:
    """The one that `convert` wrote beside `program`. `is_named` is whether --target was given."""
    options = recorded_options(folder)
    candidate = options and options.precision.target == "auto" and options.auto.candidate
    if candidate and not is_named:
        if name := Candidate.named(candidate).exported_file:
            require_file(folder / name)
            return ExportedFile(folder / name, was_chosen=True)
        return None
    name = target.exported_file(program)
    return ExportedFile(folder / name) if name and (folder / name).is_file() else None
